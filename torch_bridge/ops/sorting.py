"""Sorting, order statistics and searching."""

import jax.numpy as jnp
from jax import Array, lax

from torch_bridge._base import register_op
from torch_bridge.ops._axes import axis_of
from torch_bridge.ops._promotion import (
    Operand,
    cast,
    common_dtype,
    is_inexact,
    promote,
    result_shape,
    widen,
)
from torch_bridge.ops.arithmetic import div
from torch_bridge.ops.reductions import argmax, selected


def _order(x: Array, dim: int, descending: bool = False) -> Array:
    return jnp.argsort(lax.stop_gradient(jnp.atleast_1d(x)), dim, descending=descending)


@register_op("aten.sort.default", "aten.sort.stable")
def sort(
    x: Array, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Array, Array]:
    return selected(x, dim, _order(x, dim, descending))


@register_op("aten.topk")
def topk(
    x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Array, Array]:
    keys = lax.stop_gradient(jnp.atleast_1d(x))
    if is_inexact(x):
        # top_k orders NaNs by their sign bit; to torch they are all largest.
        keys = jnp.where(jnp.isnan(keys), jnp.abs(keys), keys)
    if not largest:
        keys = -keys if is_inexact(x) else ~keys
    return selected(x, dim, jnp.moveaxis(lax.top_k(jnp.moveaxis(keys, dim, -1), k)[1], -1, dim))


@register_op("aten.kthvalue")
def kthvalue(x: Array, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Array, Array]:
    return selected(x, dim, lax.index_in_dim(_order(x, dim), k - 1, axis_of(x, dim)))


def _median_index(x: Array, dim: int, *, skip_nan: bool) -> Array:
    x = jnp.atleast_1d(x)
    numbers = jnp.sum(~jnp.isnan(x), dim, keepdims=True)
    rank = jnp.maximum(numbers - 1, 0) // 2
    if not skip_nan:
        rank = jnp.where(numbers < x.shape[dim], numbers, rank)  # NaNs sort last.
    return jnp.take_along_axis(_order(x, dim), rank, dim)


@register_op("aten.median.dim")
def median(x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    return selected(x, dim, _median_index(x, dim, skip_nan=False))


@register_op("aten.nanmedian.dim")
def nanmedian(x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    return selected(x, dim, _median_index(x, dim, skip_nan=True))


@register_op("aten.median.default")
def median_of_all(x: Array, *, skip_nan: bool = False) -> Array:
    if x.size == 0:
        return jnp.array(jnp.nan)
    x = x.ravel()
    value = lax.stop_gradient(x[_median_index(x, 0, skip_nan=skip_nan)[0]])
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return value
    # Equal values share the gradient.
    ties = (x == value) & jnp.isfinite(x)
    return value + jnp.sum(jnp.where(ties, x - value, 0)) / jnp.maximum(ties.sum(), 1)


@register_op("aten.nanmedian.default")
def nanmedian_of_all(x: Array) -> Array:
    return median_of_all(x, skip_nan=True)


@register_op("aten.mode.default")
def mode(x: Array, dim: int = -1, keepdim: bool = False) -> tuple[Array, Array]:
    """The smallest of the most frequent values, at its last position."""
    axis, order = axis_of(x, dim), _order(x, dim)
    values = jnp.take_along_axis(lax.stop_gradient(jnp.atleast_1d(x)), order, axis)
    positions = lax.broadcasted_iota(jnp.int32, values.shape, axis)
    run_starts = lax.cummax(jnp.where(values != jnp.roll(values, 1, axis), positions, 0), axis)
    longest = argmax(positions - run_starts, axis, keepdim=True)
    return selected(x, dim, jnp.take_along_axis(order, longest, axis))


@register_op("aten.histc")
def histc(x: Array, bins: int = 100, min: float = 0, max: float = 0) -> Array:
    x = lax.stop_gradient(widen(x)).ravel()
    low, high = (x.min(), x.max()) if min == max and x.size else promote(min, max)
    low, high = low - (low == high), high + (low == high)
    position = div((x - low) * bins, high - low).astype(jnp.int32).clip(0, bins - 1)
    return jnp.zeros(bins, jnp.int32).at[position].add((low <= x) & (x <= high))


@register_op("aten.searchsorted")
def searchsorted(
    boundaries: Array,
    values: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    dtype = common_dtype(boundaries, values)
    boundaries, values = lax.stop_gradient((cast(boundaries, dtype), cast(values, dtype)))
    if sorter is not None:
        boundaries = jnp.take_along_axis(boundaries, sorter, -1)
    side = side or ("right" if right else "left")
    # With few boundaries one fused comparison beats a binary search.
    method = "compare_all" if boundaries.shape[-1] <= 64 else "scan_unrolled"

    def search(boundaries: Array, values: Array) -> Array:
        return jnp.searchsorted(boundaries, values, side, method=method)

    if boundaries.ndim > 1:
        search = jnp.vectorize(search, signature="(n),(m)->(m)")
    return search(boundaries, values).reshape(result_shape())


@register_op("aten.bucketize")
def bucketize(
    values: Operand, boundaries: Array, *, out_int32: bool = False, right: bool = False
) -> Array:
    return searchsorted(boundaries, values, right=right)
