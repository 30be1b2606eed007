"""Sliding windows and weighted resampling, one spatial axis at a time."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

Sizes = int | Sequence[int]

#: Wider windows are not unrolled into one slice per tap, which would be slow to compile.
MAX_UNROLLED_TAPS = 16


def per_axis(value: Sizes, rank: int) -> tuple[int, ...]:
    """Torch lets one number stand for every spatial axis."""
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * rank if len(values) == 1 else values


def laid_along(vector: Any, axis: int, ndim: int) -> Any:
    """Shapes a vector to broadcast along `axis` of an array with `ndim` axes."""
    return vector.reshape(-1, *[1] * (ndim - axis % ndim - 1))


def split_axis(x: jax.Array, axis: int, outer: int, inner: int) -> jax.Array:
    return x.reshape(*x.shape[:axis], outer, inner, *x.shape[axis + 1 :])


def pad_axis(x: jax.Array, axis: int, before: int, after: int, fill: ArrayLike = 0) -> jax.Array:
    """Pads one axis; negative amounts crop it."""
    if before == after == 0:
        return x
    widths = [(before, after, 0) if index == axis else (0, 0, 0) for index in range(x.ndim)]
    return lax.pad(x, np.array(fill, x.dtype), widths)


@dataclass(frozen=True)
class Windows:
    """`count` evenly spaced windows over an axis of `length` values."""

    length: int
    count: int
    size: int
    stride: int
    padding: int
    dilation: int

    @property
    def positions(self) -> np.ndarray:
        """Where each tap of each window falls, `(count, size)`; outside the axis for padding."""
        starts = np.arange(self.count) * self.stride - self.padding
        return starts[:, None] + np.arange(self.size) * self.dilation

    @property
    def inside(self) -> np.ndarray:
        return (self.positions >= 0) & (self.positions < self.length)

    def taps(self, x: jax.Array, axis: int, fill: ArrayLike = 0) -> list[jax.Array]:
        """For each tap, its value in every window.

        The axis is dealt into `stride` phases first. The gradient of a strided slice is a dilation,
        which is slow on CPU; that of these slices is a shift and an interleave.
        """
        steps = self.count + (self.size - 1) * self.dilation // self.stride
        x = pad_axis(x, axis, self.padding, steps * self.stride - self.padding - self.length, fill)
        phases = jnp.unstack(split_axis(x, axis, steps, self.stride), axis=axis + 1)
        places = (divmod(tap * self.dilation, self.stride) for tap in range(self.size))
        return [
            lax.slice_in_dim(phases[phase], shift, shift + self.count, axis=axis)
            for shift, phase in places
        ]


def sliding_windows(
    lengths: Sequence[int],
    counts: Sequence[int],
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes = 1,
) -> list[Windows]:
    """The windows of each spatial axis. No stride means windows that touch."""
    options = (kernel_size, stride or kernel_size, padding, dilation)
    columns = (per_axis(option, len(lengths)) for option in options)
    return [Windows(*row) for row in zip(lengths, counts, *columns, strict=True)]


def adaptive_windows(length: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions in each adaptive window, and which count: short ones repeat their last."""
    index = np.arange(count)[:, None]
    starts, stops = index * length // count, -(-(index + 1) * length // count)
    positions = starts + np.arange((stops - starts).max())
    return np.minimum(positions, stops - 1), positions < stops


def take(x: jax.Array, axis: int, positions: np.ndarray) -> jax.Array:
    """Replaces `axis` with the axes of `positions`, which are all in range."""
    return jnp.take(x, positions.astype(np.int32), axis=axis, mode="clip")


def resample(x: jax.Array, axis: int, positions: np.ndarray, weights: np.ndarray) -> jax.Array:
    """Output `i` along `axis` is the sum over `k` of `weights[i, k] * x[positions[i, k]]`."""
    weights = weights.astype(x.dtype)
    if positions.shape[1] > MAX_UNROLLED_TAPS:
        weights = weights.reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
        return (take(x, axis, positions) * weights).sum(axis + 1)
    # Tap by tap, XLA fuses the gathers into the sum, and never stores them.
    taps = zip(positions.T, weights.T, strict=True)
    return functools.reduce(
        jnp.add, (take(x, axis, p) * laid_along(w, axis, x.ndim) for p, w in taps)
    )


def to_channels_last(x: jax.Array, rank: int) -> jax.Array:
    """Convolutions run channels-last. Doing so between them lets XLA cancel the transposes."""
    return jnp.moveaxis(x, -rank - 1, -1)


def to_channels_first(x: jax.Array, rank: int) -> jax.Array:
    return jnp.moveaxis(x, -1, -rank - 1)
