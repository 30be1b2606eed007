"""Cumulative sums, products and extremes."""

from collections.abc import Callable

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_bridge._base import register_op
from torch_bridge.ops._axes import axis_of
from torch_bridge.ops._promotion import as_result, widen
from torch_bridge.ops.reductions import selected


@register_op("aten.cumsum")
def cumsum(x: Array, dim: int, *, dtype: torch.dtype | None = None) -> Array:
    return jnp.cumsum(as_result(x), dim) if x.ndim else as_result(x)


@register_op("aten.cumprod")
def cumprod(x: Array, dim: int, *, dtype: torch.dtype | None = None) -> Array:
    return jnp.cumprod(as_result(x), dim) if x.ndim else as_result(x)


@register_op("aten.logcumsumexp", "aten._logcumsumexp")
def logcumsumexp(x: Array, dim: int) -> Array:
    if jnp.iscomplexobj(x):
        raise NotImplementedError("complex input, for which JAX takes another branch of the log")
    return lax.cumlogsumexp(widen(x), axis_of(x, dim)) if x.ndim else x


@register_op("aten.cummax")
def cummax(x: Array, dim: int) -> tuple[Array, Array]:
    return _running_extreme(jnp.atleast_1d(x), axis_of(x, dim), lax.cummax)


@register_op("aten.cummin")
def cummin(x: Array, dim: int) -> tuple[Array, Array]:
    return _running_extreme(jnp.atleast_1d(x), axis_of(x, dim), lax.cummin)


def _running_extreme(x: Array, axis: int, scan: Callable[..., Array]) -> tuple[Array, Array]:
    keys = lax.stop_gradient(x.astype(jnp.uint8) if x.dtype == jnp.bool_ else x)
    # Of equal values, and of NaNs, torch reports the latest.
    is_record = (keys == scan(keys, axis)) | jnp.isnan(keys)
    positions = lax.broadcasted_iota(jnp.int32, x.shape, axis)
    return selected(x, axis, lax.cummax(jnp.where(is_record, positions, 0), axis))
