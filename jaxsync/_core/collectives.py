"""Reductions over the whole batch, for losses and metrics."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike, DTypeLike

from jaxsync._core.scope import AXIS, AxisName, bound_axis, current_tracing, in_parallel_call
from jaxsync._core.sums import Peers, row_sum, weights_lead_p, with_rows_of

#: The name that `batch_mask()` has in a trace.
MASK_NAME = "jaxsync batch mask"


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
    terms = weigh(values, weights)
    if weights is None and _sees_all_rows(axis_name):  # the count needs no collective
        return _batch_totals(terms[:1], axis_name, "batch_mean")[0] / max(terms[0].size, 1)
    return divide_or_zero(*_batch_totals(terms, axis_name, "batch_mean"))


def batch_sum(values: ArrayLike, *, axis_name: AxisName = AXIS) -> jax.Array:
    """The sum of all entries of `values` over the real rows of all devices, in at least float32."""
    return _batch_totals(weigh(values, None)[:1], axis_name, "batch_sum")[0]


def batch_mask() -> jax.Array:
    """Which of this device's rows are real, as booleans of shape `(rows,)`.

    It is for code that addresses devices, as `ppermute` does, and so sees one device's padded
    rows. Any other code sees the whole batch, in which every row is real.
    """
    if not in_parallel_call():
        raise RuntimeError(
            "`batch_mask()` was called outside a parallel call. Call it from a `loss_fn` or a "
            "model that runs under `Trainer`, `DataParallel` or `MultiDevicesTrainStep`."
        )
    return checkpoint_name(jnp.ones(current_tracing().rows, bool), MASK_NAME)


def weigh(values: ArrayLike, weights: ArrayLike | None) -> tuple[jax.Array, jax.Array]:
    """`values * weights` and the weights, in one shape and in at least float32."""
    values = jnp.asarray(values)
    values = values.astype(at_least_float32(values.dtype))
    if weights is None:
        return values, jnp.ones_like(values)
    weights = jnp.asarray(weights).astype(values.dtype)
    if weights.ndim < values.ndim and weights.shape == values.shape[: weights.ndim]:
        weights = _along_first_axes(values, weights)
    try:
        values, weights = jnp.broadcast_arrays(values, weights)
    except ValueError:
        raise ValueError(
            f"Weights of shape {weights.shape} do not fit values of shape {values.shape}. "
            "Give one weight per entry, or one per row."
        ) from None
    return jnp.where((weights != 0) | jnp.isfinite(values), values, 0) * weights, weights


def _along_first_axes(values: jax.Array, weights: jax.Array) -> jax.Array:
    """Weights that fit the first axes of `values` are one per row, unless they fit the last too.

    With as many rows as classes, the shape cannot tell row weights from class weights. The planner
    can, since it knows which arrays have rows.
    """
    leading = jnp.expand_dims(weights, range(weights.ndim, values.ndim))
    if in_parallel_call() and weights.size > 1 and weights.shape == values.shape[-weights.ndim :]:
        leads = weights_lead_p.bind(*lax.stop_gradient((values, weights)))
        return jnp.where(leads, leading, jnp.broadcast_to(weights, values.shape))
    return leading


def divide_or_zero(total: jax.Array, weight: jax.Array) -> jax.Array:
    return total / (weight + (weight == 0))


def at_least_float32(dtype: DTypeLike) -> jnp.dtype:
    if jnp.issubdtype(dtype, jnp.inexact):
        return jnp.promote_types(dtype, jnp.float32)
    return jnp.result_type(float)


def _sees_all_rows(axis_name: AxisName) -> bool:
    return in_parallel_call() and axis_name == AXIS and lax.axis_size(AXIS) == 1


def _batch_totals(terms: tuple[jax.Array, ...], axis_name: AxisName, user: str) -> list[jax.Array]:
    axis_name = bound_axis(axis_name, user)
    if in_parallel_call() and axis_name in (AXIS, None):
        if not _sees_all_rows(axis_name):
            terms = terms[0], *(with_rows_of(terms[0], term) for term in terms[1:])
        return [row_sum(term, tuple(range(term.ndim)), Peers(axis_name)) for term in terms]
    sums = jnp.stack([term.sum() for term in terms])
    return list(sums if axis_name is None else lax.psum(sums, axis_name))
