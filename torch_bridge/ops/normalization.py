"""Norms whose statistics stay within one row, and so need no synchronization."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from torch_bridge._base import register_op
from torch_bridge.ops._promotion import widen
from torch_bridge.ops._windows import laid_along

#: The output, the mean and the reciprocal of the standard deviation.
Normalized = tuple[jax.Array, jax.Array, jax.Array]


def _standardize(x: jax.Array, axes: Sequence[int], eps: float) -> Normalized:
    """Centres before squaring, which stays accurate when the mean dwarfs the spread."""
    x = widen(x)
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    rstd = lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + eps)
    return centred * rstd, mean, rstd


@register_op("aten.native_layer_norm")
def layer_norm(
    x: jax.Array,
    normalized_shape: Sequence[int],
    weight: jax.Array | None,
    bias: jax.Array | None,
    eps: float,
) -> Normalized:
    y, mean, rstd = _standardize(x, range(-len(normalized_shape), 0), eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, lax.stop_gradient(mean), lax.stop_gradient(rstd)


@register_op("aten.native_group_norm")
def group_norm(
    x: jax.Array,
    weight: jax.Array | None,
    bias: jax.Array | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> Normalized:
    grouped = x.reshape(batch, groups, math.prod(x.shape[1:]) // groups)
    y, mean, rstd = _standardize(grouped, [2], eps)
    y = y.reshape(x.shape)
    y = y if weight is None else y * laid_along(weight, 1, x.ndim)
    return y if bias is None else y + laid_along(bias, 1, x.ndim), mean[..., 0], rstd[..., 0]
