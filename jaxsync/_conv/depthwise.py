"""Depthwise convolutions as sums of elementwise products, vectorized along the channels."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsync._conv.problem import Problem, in_chunks, mirrored, padded, rewrite
from jaxsync._core import unfused

# Unrolled sums stay in registers, but compile time grows with their length.
MAX_UNROLLED_TAPS = 49
MAX_UNROLLED_POSITIONS = 16
# The kernel gradient reads each input once per tap, so a chunk of it should stay in the cache.
CHUNK_ELEMENTS = 1 << 18


def shifted(p: Problem) -> jax.Array:
    """Solve a problem whose groups have one input channel each."""
    if p.group_outputs > 1:
        copies = p.group_outputs
        return rewrite(shifted, p, x=lambda x: jnp.repeat(x, copies, -1), groups=p.w.shape[-1])
    if p.unknown == "y":
        return _forward(p)
    if p.unknown == "w":
        return in_chunks(_kernel_gradient, p, CHUNK_ELEMENTS // math.prod(p.x.shape[1:]))
    return mirrored(_forward, p)


def _view(
    array: jax.Array, starts: Sequence[int | jax.Array], counts: Sequence[int], steps: Sequence[int]
) -> jax.Array:
    """Along each spatial axis, `count` entries from `start` on, `step` apart."""
    extents = [(count - 1) * step + 1 for count, step in zip(counts, steps, strict=True)]
    shape = (array.shape[0], *extents, array.shape[-1])
    corner = [jnp.int32(start) for start in (0, *starts, 0)]
    block = lax.dynamic_slice(array, corner, shape, allow_negative_indices=False)
    return lax.slice(block, (0,) * array.ndim, shape, (1, *steps, 1))


def _forward(p: Problem) -> jax.Array:
    """Add up the input as each tap sees it, times that tap's weights."""
    offsets = list(itertools.product(*(range(0, a.span, a.dilation) for a in p.axes)))

    def sum_taps(p: Problem) -> jax.Array:
        def add(total: jax.Array, tap: Any) -> tuple[jax.Array, None]:
            offset, weights = tap
            seen = _view(p.x, offset, [a.out for a in p.axes], [a.stride for a in p.axes])
            return total + seen * weights, None

        total, weights = jnp.zeros(p.y.shape, p.y.dtype), p.w.reshape(p.taps, -1)
        if p.taps > MAX_UNROLLED_TAPS:
            return lax.scan(add, total, (jnp.array(offsets), weights), unroll=8)[0]
        for tap in zip(offsets, weights, strict=True):
            total, _ = add(total, tap)
        return total

    # Fused, whatever made `x` would be computed again for every tap.
    return unfused(lambda x, w: padded(sum_taps, p.replace(x=x, w=w)), p.x, p.w)


def _kernel_gradient(p: Problem) -> jax.Array:
    """Add up each window times its output, a short run of neighbouring windows at a time.

    One reduction for each tap would stream both arrays through memory as often.
    """
    *outer, last = p.axes
    runs = -(-last.out // MAX_UNROLLED_POSITIONS)
    length = -(-last.out // runs)
    if spare := runs * length - last.out:
        edges = [(0, 0)] * len(p.axes) + [(0, spare), (0, 0)]
        axes = (*outer, last._replace(out=runs * length))
        return _kernel_gradient(p.replace(y=jnp.pad(p.y, edges), axes=axes))
    extents = [*(a.span for a in outer), (length - 1) * last.stride + last.span]
    rows = [slice(None, None, a.dilation) for a in outer]
    ones = [1] * len(p.axes)

    def add_windows(total: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        for i in range(length):
            columns = slice(i * last.stride, i * last.stride + last.span, last.dilation)
            total += x[:, *rows, columns] * y[..., i : i + 1, :]
        return total

    def sum_runs(p: Problem) -> jax.Array:
        def add_run(total: jax.Array, position: jax.Array) -> tuple[jax.Array, None]:
            starts = [i * a.stride for i, a in zip(position, p.axes, strict=True)]
            x = _view(p.x, starts, extents, ones)
            y = _view(p.y, list(position), [*ones[1:], length], ones)
            return unfused(add_windows, total, x, y), None

        positions = itertools.product(*(range(a.out) for a in outer), range(0, last.out, length))
        total = jnp.zeros((len(p.x), *p.w.shape[:-2], p.groups), p.w.dtype)
        return lax.scan(add_run, total, jnp.array(list(positions)))[0].sum(0).reshape(p.w.shape)

    return padded(sum_runs, p)
