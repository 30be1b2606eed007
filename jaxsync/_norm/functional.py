"""The mathematics of batch norm, which every layer and the bridge share."""

import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

from jaxsync._core import (
    ALL_DEVICES,
    AXIS,
    AxisName,
    Peers,
    at_least_float32,
    bound_axis,
    in_parallel_call,
)
from jaxsync._norm.statistics import Groups, Moments, moments, peers_along
from jaxsync._norm.whole_batch import moments_p, statistics_by_entry

EpsMode = Literal["plus", "clamp"]


def batch_norm(
    x: ArrayLike,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    statistics: tuple[jax.Array, jax.Array] | None = None,
    feature_axes: int | Sequence[int] = -1,
    mask: ArrayLike | None = None,
    epsilon: float = 1e-5,
    eps_mode: EpsMode = "plus",
    axis_name: AxisName = AXIS,
    axis_index_groups: Groups = None,
    min_count: int = 0,
    name: str = "batch norm",
) -> tuple[jax.Array, Moments | None]:
    """Normalizes `x` by the statistics of the whole batch, on all devices.

        y = (x - mean) / sqrt(var + epsilon) * scale + bias

    `mean` and the biased `var` are taken over every axis but `feature_axes`. Each device counts
    by its number of real values. Statistics are computed in at least float32, and cost one
    collective forward and one backward on up to 8 devices (two and one on more).

    Args:
        x: This device's part of the batch.
        scale: Multiplies the normalized values, one entry per feature.
        bias: Is added to them, one entry per feature.
        statistics: A mean and a variance to use in place of the batch's, as in eval mode.
        feature_axes: The axes that keep statistics of their own. All others are reduced.
        mask: Broadcasts to `x`. Where it is false a value is not counted, and may be NaN.
        epsilon: Keeps the variance away from zero.
        eps_mode: `"plus"` uses `var + epsilon`, `"clamp"` uses `max(var, epsilon)`.
        axis_name: The mapped axis to synchronize over, or None for this device's own statistics.
            Outside any map this is plain batch norm; in a map that lacks the axis, an error.
        axis_index_groups: Positions along that axis which share statistics.
        min_count: Raise if the batch has fewer values per feature than this, `mask` aside.
        name: What errors call this layer.

    Returns:
        The result, in the shape and floating dtype of `x`, and the batch's `Moments`, or None if
        `statistics` were given.

    Examples:
        >>> y, moments = batch_norm(jnp.array([[0.0], [2.0]]), epsilon=0)
        >>> y.tolist(), moments.mean.tolist(), moments.var.tolist()
        ([[-1.0], [1.0]], [1.0], [1.0])
    """
    check_eps_mode(eps_mode)
    x = jnp.asarray(x)
    feature_axes = tuple(sorted(normalize_axis_tuple(feature_axes, x.ndim, f"{name}'s axis")))
    _check_features(x, feature_axes, [scale, bias, *(statistics or ())], name)
    wide = x.astype(at_least_float32(x.dtype))
    if mask is not None:
        mask = _fit_mask(mask, x, name)
        # Zero times NaN is NaN, so a masked NaN would still reach the gradients.
        wide = jnp.where(mask | jnp.isfinite(wide), wide, 0)

    batch = None
    if statistics is None:
        axes = tuple(axis for axis in range(x.ndim) if axis not in feature_axes)
        peers = peers_along(bound_axis(axis_name, name), axis_index_groups)
        batch = _batch_moments(wide, mask, axes, peers, (name, min_count))
        statistics = batch.mean, batch.var

    def per_feature(values: jax.Array) -> jax.Array:
        shape = [size if axis in feature_axes else 1 for axis, size in enumerate(x.shape)]
        return jnp.reshape(values, shape).astype(jnp.promote_types(values.dtype, wide.real.dtype))

    mean, var = map(per_feature, statistics)
    if batch is not None and _is_traced_whole(peers) and peers != ALL_DEVICES:
        mean, var = statistics_by_entry(wide, mask, axes, peers)
    factor = lax.rsqrt(var + epsilon if eps_mode == "plus" else jnp.maximum(var, epsilon))
    if scale is not None:
        factor = factor * per_feature(scale)
    shift = jnp.zeros_like(factor) if bias is None else per_feature(bias)
    y = _normalize(wide, mean, factor, shift)
    return y.astype(x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else wide.dtype), batch


def _batch_moments(
    x: jax.Array,
    mask: jax.Array | None,
    axes: tuple[int, ...],
    peers: Peers,
    minimum: tuple[str, int],
) -> Moments:
    if jnp.iscomplexobj(x):
        real, imag = (_batch_moments(part, mask, axes, peers, minimum) for part in (x.real, x.imag))
        return Moments(real.count, lax.complex(real.mean, imag.mean), real.var + imag.var)
    if _is_traced_whole(peers):
        operands = [x] if mask is None else [x, mask]
        return Moments(*moments_p.bind(*operands, axes=axes, peers=peers, minimum=minimum))
    devices = 1 if peers.axis_name is None else lax.axis_size(peers.axis_name)
    check_count(devices * math.prod(x.shape[axis] for axis in axes), *minimum)
    return moments(x, mask, axes, peers)


def _is_traced_whole(peers: Peers) -> bool:
    return in_parallel_call() and peers.axis_name in (AXIS, None)


@jax.custom_jvp
def _normalize(x: jax.Array, mean: jax.Array, factor: jax.Array, shift: jax.Array) -> jax.Array:
    return (x - mean) * factor + shift


@_normalize.defjvp
def _normalize_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """With this form the backward pass takes two sums over the cotangent, and not three."""
    x, mean, factor, _ = primals
    dx, dmean, dfactor, dshift = tangents
    # Not `x - mean`: XLA on CPU would share that with the forward pass, and write it out.
    return _normalize(*primals), dx * factor + (x + -mean) * dfactor + (dshift - dmean * factor)


def check_count(count: int, name: str, least: int) -> None:
    if count < least:
        raise ValueError(
            f"Expected more than {least - 1} value per channel when training {name}, but the whole "
            f"batch, on all devices together, has {count}. Use a larger batch (`drop_last=True` "
            "drops a short last one), or eval mode."
        )


def check_eps_mode(eps_mode: str) -> None:
    if eps_mode not in ("plus", "clamp"):
        raise ValueError(f"`eps_mode` must be 'plus' or 'clamp', but is {eps_mode!r}.")


def _check_features(
    x: jax.Array, feature_axes: tuple[int, ...], arrays: list[jax.Array | None], name: str
) -> None:
    features = tuple(x.shape[axis] for axis in feature_axes)
    for array in arrays:
        if array is not None and array.shape != features:
            raise ValueError(
                f"{name} has features of shape {array.shape}, but its input of shape {x.shape} has "
                f"{features} along the feature axes {feature_axes}. Check the number of features, "
                "and whether the input has its channels first or last."
            )


def _fit_mask(mask: ArrayLike, x: jax.Array, name: str) -> jax.Array:
    mask = jnp.asarray(mask, bool)
    shape = (1,) * (x.ndim - mask.ndim) + mask.shape
    if mask.ndim > x.ndim or any(m not in (1, n) for m, n in zip(shape, x.shape, strict=True)):
        raise ValueError(
            f"The mask of {name} has shape {mask.shape}, which does not broadcast to the input's "
            f"{x.shape}. Give it an axis of size 1 for each that it leaves out, as in "
            "`mask[:, None]`."
        )
    return mask.reshape(shape)
