"""Resizing, as one weighted resampling for each axis.

Positions and weights depend on shapes alone, so NumPy computes them. It does so in the precision
that torch uses, because rounding decides which pixel a coordinate falls in.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from torch_bridge._base import register_op
from torch_bridge.ops._promotion import result_shape
from torch_bridge.ops._windows import resample, take, to_channels_first, to_channels_last

#: The input positions that each output reads, and their weights: both `(outputs, taps)`.
Taps = tuple[np.ndarray, np.ndarray]
#: Takes the input length, the output length, the distance between outputs and `align_corners`.
Method = Callable[[int, int, np.floating, bool], Taps]


def cubic_kernel(distance: Any, a: float = -0.75) -> Any:
    """Keys' cubic convolution kernel at distances of zero or more, for NumPy or JAX arrays."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return near * (distance <= 1) + far * ((distance > 1) & (distance <= 2))


def _coordinates(count: int, step: np.floating, align_corners: bool) -> np.ndarray:
    index = np.arange(count, dtype=step.dtype)
    return step * index if align_corners else step * (index + 0.5) - 0.5


def _linear(length: int, count: int, step: np.floating, align_corners: bool) -> Taps:
    if count == length:  # whatever the scale factor was
        return np.arange(count)[:, None], np.ones((count, 1))
    source = np.maximum(_coordinates(count, step, align_corners), 0)
    left = np.minimum(np.floor(source), length - 1)
    fraction = np.clip(source - left, 0, 1)
    return left[:, None] + np.arange(2), np.stack([1 - fraction, fraction], axis=1)


def _cubic(length: int, count: int, step: np.floating, align_corners: bool) -> Taps:
    source = _coordinates(count, step, align_corners)[:, None]
    positions = np.floor(source) + np.arange(-1, 3)
    return positions, cubic_kernel(np.abs(positions - source))


def _antialiased(kernel: Callable[[np.ndarray], np.ndarray], radius: int) -> Method:
    """When shrinking, stretches the kernel so that every input pixel is read."""

    def taps(length: int, count: int, step: np.floating, align_corners: bool) -> Taps:
        if count == length:
            return np.arange(count)[:, None], np.ones((count, 1))
        stretch = max(float(step), 1.0)
        centres = step * (np.arange(count, dtype=step.dtype)[:, None] + 0.5)
        starts = np.maximum(np.trunc(centres - radius * stretch + 0.5), 0)
        stops = np.minimum(np.trunc(centres + radius * stretch + 0.5), length)
        positions = starts + np.arange((stops - starts).max())
        weights = kernel(np.abs(positions - centres + 0.5) / stretch) * (positions < stops)
        total = weights.sum(axis=1, keepdims=True)
        return np.minimum(positions, stops - 1), weights / np.where(total == 0, 1, total)

    return taps


def _sizes_and_scales(x: jax.Array, scales: Sequence[Any]) -> list[tuple[int, int, float | None]]:
    """Input length, output length and scale factor of each spatial axis.

    The `vec` overloads pass the scale factors as one list, and the others one by one.
    """
    if scales and isinstance(scales[0], Sequence):
        scales = scales[0]
    scales = [*scales, *[None] * x.ndim]
    return list(zip(x.shape[2:], result_shape()[2:], scales, strict=False))


def resize(
    method: Method, x: jax.Array, output_size: Any, align_corners: bool, *scales: Any
) -> jax.Array:
    rank = x.ndim - 2
    y = to_channels_last(x.astype(jnp.promote_types(x.dtype, jnp.float32)), rank)
    real = np.dtype(y.dtype).type
    for axis, (length, count, scale) in reversed(list(enumerate(_sizes_and_scales(x, scales), 1))):
        if align_corners:
            step = real(length - 1) / real(count - 1) if count > 1 else real(0)
        else:
            step = real(1 / scale) if scale else real(length) / real(count)
        positions, weights = method(length, count, step, align_corners)
        y = resample(y, axis, np.clip(positions, 0, length - 1), weights)
        if x.dtype == jnp.uint8:  # torch rounds images after each axis
            y = jnp.clip(jnp.floor(y + 0.5), 0, 255)
    return to_channels_first(y, rank)


def _nearest_positions(
    length: int, count: int, scale: float | None, exact: bool, real: Any, small: bool
) -> np.ndarray:
    """Torch has a second kernel for `small` images, which rounds in its own way."""
    real = np.float32 if small else real
    if small and not exact and count in (length, 2 * length):
        scale = None
    step = real(1 / scale) if scale else real(length) / real(count)
    source = float(step) * (np.arange(count) + exact / 2)
    if exact and not small:  # torch rounds the distance from the first pixel's centre
        source = (source - 0.5).astype(real) + 0.5
    return np.minimum(source.astype(np.float32).astype(int), length - 1)


def nearest(exact: bool, x: jax.Array, output_size: Any, *scales: Any) -> jax.Array:
    rank = x.ndim - 2
    y = to_channels_last(x, rank)
    real = np.float64 if x.dtype == np.float64 else np.float32
    small = rank == 2 and sum(result_shape()[2:]) <= 128
    for axis, (length, count, scale) in enumerate(_sizes_and_scales(x, scales), 1):
        positions = _nearest_positions(length, count, scale, exact, real, small)
        if np.array_equal(positions, np.arange(length).repeat(count // length)):
            y = jnp.repeat(y, count // length, axis)  # a broadcast, whose gradient is a plain sum
        else:
            y = take(y, axis, positions)
    return to_channels_first(y, rank)


_METHODS: dict[str, Method] = {
    "aten.upsample_linear1d": _linear,
    "aten.upsample_bilinear2d": _linear,
    "aten.upsample_trilinear3d": _linear,
    "aten.upsample_bicubic2d": _cubic,
    "aten._upsample_bilinear2d_aa": _antialiased(lambda d: np.maximum(1 - d, 0), radius=1),
    "aten._upsample_bicubic2d_aa": _antialiased(lambda d: cubic_kernel(d, -0.5), radius=2),
    "aten._upsample_lanczos2d_aa": _antialiased(
        lambda d: np.sinc(d) * np.sinc(d / 3) * (d < 3), radius=3
    ),
}

for _name, _method in _METHODS.items():
    register_op(_name)(functools.partial(resize, _method))

for _rank in (1, 2, 3):
    register_op(f"aten.upsample_nearest{_rank}d")(functools.partial(nearest, False))
    register_op(f"aten._upsample_nearest_exact{_rank}d")(functools.partial(nearest, True))
