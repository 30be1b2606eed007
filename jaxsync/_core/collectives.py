"""Reductions over the whole batch, for losses and metrics."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxsync._core.scope import AXIS, AxisName, Reducer, current_scope, reduce_rows


def batch_mean(
    values: ArrayLike, weights: ArrayLike | None = None, *, axis_name: AxisName = AXIS
) -> jax.Array:
    """The weighted mean of all entries of `values`, over the real rows of all devices.

    Entries of weight zero are left out, even when they are NaN, and with no weight at all the mean
    is 0. Outside a parallel call this is the plain weighted mean. The result is at least float32.

    Args:
        values: Of any shape, with the rows along any axis.
        weights: Numbers or booleans that broadcast against `values`, or one weight per row.

    Examples:
        >>> float(batch_mean(jnp.array([1.0, 3.0, 100.0]), jnp.array([True, True, False])))
        2.0
    """
    total, weight = _batch_totals(values, weights, axis_name, "batch_mean")
    return divide_or_zero(total, weight)


def batch_sum(values: ArrayLike, *, axis_name: AxisName = AXIS) -> jax.Array:
    """The sum of all entries of `values` over the real rows of all devices, in at least float32."""
    return _batch_totals(values, None, axis_name, "batch_sum")[0]


def batch_mask() -> jax.Array:
    """Which of this device's rows are real, as booleans of shape `(rows,)`.

    Batch norm, `batch_mean` and the trainer apply it themselves. It is for code that calls
    collectives of its own.
    """
    scope = current_scope.get()
    if scope is None:
        raise RuntimeError(
            "`batch_mask()` was called outside a parallel call. Call it from a `loss_fn` or a "
            "model that runs under `Trainer`, `DataParallel` or `MultiDevicesTrainStep`."
        )
    return scope.row_mask()


def weigh(values: ArrayLike, weights: ArrayLike | None) -> tuple[jax.Array, jax.Array]:
    """`values * weights` and the weights, in one shape and in at least float32."""
    values = jnp.asarray(values)
    values = values.astype(at_least_float32(values.dtype))
    if weights is None:
        return values, jnp.ones_like(values)
    weights = jnp.asarray(weights).astype(values.dtype)
    if weights.ndim < values.ndim and weights.shape == values.shape[: weights.ndim]:
        weights = jnp.expand_dims(weights, range(weights.ndim, values.ndim))
    try:
        values, weights = jnp.broadcast_arrays(values, weights)
    except ValueError:
        raise ValueError(
            f"Weights of shape {weights.shape} do not fit values of shape {values.shape}. "
            "Give one weight per entry, or one per row."
        ) from None
    return jnp.where((weights != 0) | jnp.isfinite(values), values, 0) * weights, weights


def divide_or_zero(total: jax.Array, weight: jax.Array) -> jax.Array:
    return total / (weight + (weight == 0))


def at_least_float32(dtype: Any) -> jnp.dtype:
    if jnp.issubdtype(dtype, jnp.inexact):
        return jnp.promote_types(dtype, jnp.float32)
    return jnp.result_type(float)


def _batch_totals(
    values: ArrayLike, weights: ArrayLike | None, axis_name: AxisName, name: str
) -> tuple[jax.Array, jax.Array]:
    terms = weigh(values, weights)

    def totals(real: jax.Array | None, axis_name: AxisName) -> tuple[jax.Array, jax.Array]:
        sums = jnp.stack([jnp.sum(term, where=real) for term in terms])
        if axis_name is not None:
            sums = lax.psum(sums, axis_name)
        return sums[0], sums[1]

    return reduce_rows(totals, terms[0], axis_name, Reducer(name))
