"""Max pooling and unpooling.

In torch the first maximum of a window, in row-major order, takes the whole gradient. Pooling one
axis at a time, from the last to the first, finds that same element.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from torch_bridge._base import register_op
from torch_bridge.ops._promotion import result_shape
from torch_bridge.ops._windows import (
    MAX_UNROLLED_TAPS,
    Sizes,
    Windows,
    adaptive_windows,
    laid_along,
    per_axis,
    sliding_windows,
    split_axis,
    take,
    to_channels_first,
    to_channels_last,
)
from torch_bridge.ops.reductions import argmax

ValuesAndIndices = tuple[jax.Array, jax.Array]


def _running_max(x: jax.Array, axis: int, windows: Windows) -> jax.Array:
    """A chain of selects, whose gradient is much cheaper on CPU than XLA's select-and-scatter."""
    lowest = -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
    first_inside = windows.inside.argmax(axis=1)
    best, *rest = windows.taps(x, axis, lowest)
    for tap, value in enumerate(rest, 1):
        wins = (value > best) | jnp.isnan(value)
        if tap in first_inside:  # even -inf beats the padding before it
            wins |= laid_along(first_inside == tap, axis, x.ndim)
        best = jnp.where(wins, value, best)
    return best


def _positions_inside(windows: Windows) -> np.ndarray:
    """Each window's positions, with the padding replaced by repeats of its nearest real tap."""
    positions, inside = windows.positions, windows.inside
    first = np.where(inside, positions, windows.length - 1).min(axis=1, keepdims=True)
    last = np.where(inside, positions, 0).max(axis=1, keepdims=True)
    return np.clip(positions, first, last)


def _gather_windows(x: jax.Array, axis: int, positions: Any) -> jax.Array:
    """Replaces `axis` with `(window, tap)`. Traced positions may differ between leading axes."""
    if isinstance(positions, np.ndarray):
        tiled = np.array_equal(positions.ravel(), np.arange(x.shape[axis]))
        return split_axis(x, axis, *positions.shape) if tiled else take(x, axis, positions)
    *leading, count, size = positions.shape
    shape = [*leading, *[1] * (x.ndim - len(leading))]
    shape[axis] = count * size
    return split_axis(jnp.take_along_axis(x, positions.reshape(shape), axis), axis, count, size)


def _max_of_windows(x: jax.Array, positions: Sequence[Any]) -> ValuesAndIndices:
    """The maxima over the trailing axes, given each one's windows, and their flat indices."""
    plane = x.shape[-len(positions) :]
    indices = jnp.broadcast_to(jnp.arange(math.prod(plane)).reshape(plane), x.shape)
    for axis, table in reversed(list(enumerate(positions, x.ndim - len(plane)))):
        x, indices = _gather_windows(x, axis, table), _gather_windows(indices, axis, table)
        winner = argmax(x, axis + 1, keepdim=True)
        x = jnp.take_along_axis(x, winner, axis + 1).squeeze(axis + 1)
        indices = jnp.take_along_axis(indices, winner, axis + 1).squeeze(axis + 1)
    return x, indices


def _windows(
    rank: int,
    x: jax.Array,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> list[Windows]:
    counts = result_shape()[-rank:]  # torch has applied ceil_mode to these
    return sliding_windows(x.shape[-rank:], counts, kernel_size, stride, padding, dilation)


def max_pool(rank: int, x: jax.Array, *geometry: Any) -> jax.Array:
    axes = _windows(rank, x, *geometry)
    if any(windows.size > MAX_UNROLLED_TAPS for windows in axes):
        return max_pool_with_indices(rank, x, *geometry)[0]
    x = to_channels_last(x, rank)
    for axis, windows in reversed(list(enumerate(axes, x.ndim - rank - 1))):
        x = _running_max(x, axis, windows)
    return to_channels_first(x, rank)


def max_pool_with_indices(rank: int, x: jax.Array, *geometry: Any) -> ValuesAndIndices:
    return _max_of_windows(x, list(map(_positions_inside, _windows(rank, x, *geometry))))


for _rank in (1, 2, 3):
    register_op(f"aten.max_pool{_rank}d")(functools.partial(max_pool, _rank))
    register_op(f"aten.max_pool{_rank}d_with_indices")(
        functools.partial(max_pool_with_indices, _rank)
    )


@register_op("aten.adaptive_max_pool2d", "aten.adaptive_max_pool3d")
def adaptive_max_pool(x: jax.Array, output_size: Sequence[int]) -> ValuesAndIndices:
    sizes = zip(x.shape[-len(output_size) :], output_size, strict=True)
    return _max_of_windows(x, [adaptive_windows(length, count)[0] for length, count in sizes])


@register_op("aten.fractional_max_pool2d", "aten.fractional_max_pool3d")
def fractional_max_pool(
    x: jax.Array, kernel_size: Sizes, output_size: Sequence[int], random_samples: jax.Array
) -> ValuesAndIndices:
    rank = len(output_size)
    samples = random_samples[: len(x)] if x.ndim == rank + 2 else random_samples[0]
    if rank == 2:  # torch reads (width, height) here, but (depth, height, width) in 3d
        samples = samples[..., ::-1]
    positions = []
    for axis, (size, count) in enumerate(
        zip(per_axis(kernel_size, rank), output_size, strict=True)
    ):
        last = x.shape[axis - rank] - size
        sample, pace = samples[..., axis, None], last / max(count - 1, 1)
        index = jnp.arange(count)
        starts = ((index + sample) * pace).astype(int) - (sample * pace).astype(int)
        starts = jnp.where(index == count - 1, last, starts)
        positions.append(starts[..., None] + jnp.arange(size))
    return _max_of_windows(x, positions)


@register_op("aten.max_unpool2d", "aten.max_unpool3d")
def max_unpool(
    x: jax.Array, indices: jax.Array, output_size: Sequence[int], *pool_geometry: Sizes
) -> jax.Array:
    leading, plane = x.shape[: -len(output_size)], x.shape[-len(output_size) :]

    @functools.partial(jnp.vectorize, signature="(n),(n)->(m)")
    def unpool(values: jax.Array, places: jax.Array) -> jax.Array:
        # Overlapping windows can share a maximum. Torch writes it once, yet gives every one of
        # them the gradient, as if they had been added.
        zeros, fixed = jnp.zeros(math.prod(output_size), x.dtype), jax.lax.stop_gradient(values)
        carrier = jnp.where(jnp.isfinite(fixed), values - fixed, 0)
        return zeros.at[places].set(fixed).at[places].add(carrier)

    flat = (*leading, math.prod(plane))
    return unpool(x.reshape(flat), indices.reshape(flat)).reshape(*leading, *output_size)
