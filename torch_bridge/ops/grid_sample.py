"""Sampling an image or a volume at computed coordinates."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from torch_bridge._base import register_op
from torch_bridge.ops._promotion import widen
from torch_bridge.ops.activations import hardtanh
from torch_bridge.ops.interpolation import cubic_kernel

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _reflect(position: jax.Array, low: float, high: float) -> jax.Array:
    if low == high:
        return jnp.zeros_like(position)
    distance = jnp.where(position < low, low - position, position - low)
    flips, rest = jnp.divmod(distance, high - low)
    return jnp.where(flips % 2 == 0, low + rest, high - rest)


def _bring_inside(
    position: jax.Array, length: int, padding_mode: int, align_corners: bool
) -> jax.Array:
    if padding_mode == _ZEROS:
        return position
    if padding_mode == _REFLECTION:
        margin = 0 if align_corners else 0.5
        position = _reflect(position, -margin, length - 1 + margin)
    return hardtanh(position, 0, length - 1)


def _taps(
    coordinate: jax.Array, length: int, mode: int, padding_mode: int, align_corners: bool
) -> list[tuple[jax.Array, Any]]:
    """The pixel positions that a coordinate in [-1, 1] reads along one axis, with their weights."""
    if align_corners:
        position = (coordinate + 1) * ((length - 1) / 2)
    else:
        position = (coordinate + 1) * (length / 2) - 0.5
    inside = functools.partial(
        _bring_inside, length=length, padding_mode=padding_mode, align_corners=align_corners
    )
    if mode == _NEAREST:
        return [(jnp.round(inside(position)), 1)]
    if mode == _BILINEAR:
        position = inside(position)
    left = jnp.floor(position)
    fraction = position - left
    if mode == _BILINEAR:
        return [(left, 1 - fraction), (left + 1, fraction)]
    distances = (1 + fraction, fraction, 1 - fraction, 2 - fraction)
    return [(inside(left + tap), cubic_kernel(d)) for tap, d in enumerate(distances, -1)]


@register_op("aten.grid_sampler", "aten.grid_sampler_2d", "aten.grid_sampler_3d")
def grid_sample(
    x: jax.Array, grid: jax.Array, mode: int, padding_mode: int, align_corners: bool
) -> jax.Array:
    batch, channels, *lengths = x.shape
    pixels = widen(x).reshape(batch, channels, math.prod(lengths)).mT
    points = widen(grid).reshape(batch, math.prod(grid.shape[1:-1]), len(lengths))
    axes = [
        _taps(points[..., -1 - axis, None], length, mode, padding_mode, align_corners)
        for axis, length in enumerate(lengths)  # the grid lists the last axis first
    ]

    def read(corner: Sequence[tuple[jax.Array, Any]]) -> jax.Array:
        index: Any = 0
        inside: Any = True
        for (position, _), length in zip(corner, lengths, strict=True):
            inside &= (position >= 0) & (position < length)
            index = index * length + jnp.clip(position, 0, length - 1).astype(jnp.int32)
        values = jnp.take_along_axis(pixels, index, axis=1, mode="clip")
        return jnp.where(inside, values, 0) * math.prod(weight for _, weight in corner)

    samples = functools.reduce(jnp.add, map(read, itertools.product(*axes)))
    return samples.mT.reshape(batch, channels, *grid.shape[1:-1])
