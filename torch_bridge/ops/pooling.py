"""Average pooling, over sliding and adaptive windows."""

import functools
import operator
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from torch_bridge._base import current_op, register_op
from torch_bridge.ops._promotion import widen
from torch_bridge.ops._windows import (
    MAX_UNROLLED_TAPS,
    Sizes,
    Windows,
    adaptive_windows,
    pad_axis,
    resample,
    sliding_windows,
    split_axis,
    to_channels_first,
    to_channels_last,
)


def _sum_windows(x: jax.Array, axis: int, windows: Windows) -> jax.Array:
    count, size, stride = windows.count, windows.size, windows.stride
    touching = size == stride or count == 1
    if not touching and size <= MAX_UNROLLED_TAPS:
        return functools.reduce(operator.add, windows.taps(x, axis))
    span = (count - 1) * stride + size
    x = pad_axis(x, axis, windows.padding, span - windows.padding - windows.length)
    if touching:
        return split_axis(x, axis, count, size).sum(axis + 1)
    sizes, strides = [1] * x.ndim, [1] * x.ndim
    sizes[axis], strides[axis] = size, stride
    return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, sizes, strides, "VALID")


def _divisors(windows: Windows, count_include_pad: bool) -> np.ndarray:
    """How many values each window averages. What `ceil_mode` adds past the padding never counts."""
    padded = windows.positions < windows.length + windows.padding
    return (padded if count_include_pad else windows.inside).sum(axis=1)


def avg_pool(
    rank: int,
    x: jax.Array,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> jax.Array:
    counts = current_op.get().result.shape[-rank:]  # torch has applied ceil_mode to these
    axes = sliding_windows(x.shape[-rank:], counts, kernel_size, stride, padding)
    total = to_channels_last(widen(x), rank)
    for axis, windows in enumerate(axes, x.ndim - rank - 1):
        total = _sum_windows(total, axis, windows)
    if divisor_override:
        return to_channels_first(total / divisor_override, rank)
    divisors = np.ix_(*(_divisors(windows, count_include_pad) for windows in axes))
    divisor = functools.reduce(operator.mul, (d.astype(total.dtype) for d in divisors))
    return to_channels_first(total / divisor[..., None], rank)


@register_op(
    "aten.adaptive_avg_pool1d",
    "aten.adaptive_avg_pool2d",
    "aten.adaptive_avg_pool3d",
    "aten._adaptive_avg_pool2d",
    "aten._adaptive_avg_pool3d",
)
def adaptive_avg_pool(x: jax.Array, output_size: Sequence[int]) -> jax.Array:
    rank = len(output_size)
    if 0 in output_size:
        return lax.full_like(x, 0, shape=(*x.shape[:-rank], *output_size))
    x = to_channels_last(widen(x), rank)
    if all(count == 1 for count in output_size):
        return to_channels_first(x.mean(range(-rank - 1, -1), keepdims=True), rank)
    for axis, count in enumerate(output_size, x.ndim - rank - 1):
        length = x.shape[axis]
        if length % count == 0:
            x = split_axis(x, axis, count, length // count).mean(axis + 1)
        else:
            positions, counted = adaptive_windows(length, count)
            x = resample(x, axis, positions, counted / counted.sum(axis=1, keepdims=True))
    return to_channels_first(x, rank)


for _rank in (1, 2, 3):
    register_op(f"aten.avg_pool{_rank}d")(functools.partial(avg_pool, _rank))
