"""Convolutions that mix channels. Each form solves for whichever array is unknown."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxsync._conv_problem import ROLES, Axis, Problem, in_chunks, padded, rewrite, unfused

# The patches of one chunk of the batch should still be in the cache when they are multiplied.
CHUNK_ELEMENTS = 1 << 19


def direct(p: Problem) -> jax.Array:
    """XLA's own convolution."""
    spatial = range(1, len(p.axes) + 1)
    activations = (0, len(p.axes) + 1, *spatial)
    kernel = (len(p.axes) + 1, len(p.axes), *range(len(p.axes)))
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=[a.stride for a in p.axes],
        padding=[(a.low, a.high) for a in p.axes],
        lhs_dilation=[a.input_dilation for a in p.axes],
        rhs_dilation=[a.dilation for a in p.axes],
        dimension_numbers=lax.ConvDimensionNumbers(activations, kernel, activations),
        feature_group_count=p.groups,
    )
    if p.unknown == "x":
        return jax.linear_transpose(lambda x: convolve(x, p.w), p.x)(p.y)[0]
    if p.unknown == "w":
        return jax.linear_transpose(lambda w: convolve(p.x, w), p.w)(p.y)[0]
    return convolve(p.x, p.w)


def patches(p: Problem) -> jax.Array:
    """Copy each window into a row, then take one matrix product per group."""
    groups, taps, inputs, outputs = p.groups, p.taps, p.group_inputs, p.group_outputs
    # A row and the kernel must list taps and channels in one order. Reorder the smaller of them.
    channels_first = p.taps_last and (p.rows < outputs or taps == 1 or inputs == 1)

    def kernel_matrices(w: jax.Array) -> jax.Array:
        if not p.taps_last:
            return by_group(w).reshape(groups, -1, outputs)
        # Transpose before reshaping: only then does XLA cancel it against the caller's transpose.
        w = jnp.moveaxis(w, (-1, -2), (0, 1)) if channels_first else jnp.moveaxis(w, -1, 0)
        return w.reshape(groups, outputs, -1)

    def rows(x: jax.Array) -> jax.Array:
        x = x.reshape(groups, -1, taps, inputs)
        return (x.swapaxes(2, 3) if channels_first else x).reshape(groups, -1, taps * inputs)

    def by_group(array: jax.Array) -> jax.Array:
        return jnp.moveaxis(array.reshape(*array.shape[:-1], groups, -1), -2, 0)

    def multiply(p: Problem) -> jax.Array:
        return rewrite(_product, p, x=rows, y=lambda y: y.reshape(groups, -1, outputs))

    def unfold(p: Problem) -> jax.Array:
        if taps == 1:
            strides = (1, 1, *(a.stride for a in p.axes), 1)
            return rewrite(multiply, p, x=lambda x: lax.slice(x, (0,) * x.ndim, x.shape, strides))
        return rewrite(multiply, p, fuse=False, x=functools.partial(_windows, axes=p.axes))

    def chunk(p: Problem) -> jax.Array:
        return padded(lambda p: rewrite(unfold, p, x=by_group, y=by_group), p)

    # Every chunk reads the whole kernel, so a chunk smaller than the kernel would save nothing.
    sample_elements = p.rows // p.x.shape[0] * taps * inputs * groups
    limit = max(CHUNK_ELEMENTS, 2 * p.w.size) // sample_elements if taps > 1 else p.x.shape[0]
    return rewrite(lambda p: in_chunks(chunk, p, limit), p, w=kernel_matrices)


def _windows(x: jax.Array, axes: tuple[Axis, ...]) -> jax.Array:
    """The windows of `x` (groups, batch, *sizes, channels), one after another.

    One gather of contiguous runs compiles and copies faster than a slice for each tap.
    """
    channels = x.shape[-1]
    steps = [math.prod(x.shape[i + 3 :]) for i in range(len(axes))]
    loops = [(x.shape[0] * x.shape[1], math.prod(x.shape[2:]))]
    loops += [(a.out, a.stride * step) for a, step in zip(axes, steps, strict=True)]
    loops += [(a.taps, a.dilation * step) for a, step in zip(axes, steps, strict=True)]
    run = channels * loops.pop()[0] if axes[-1].dilation == 1 else channels
    starts = jnp.zeros((), jnp.int32)
    for count, step in loops:
        starts = starts[..., None] + lax.iota(jnp.int32, count) * step
    numbers = lax.GatherDimensionNumbers((1,), (), (0,))
    return lax.gather(x.ravel(), starts.reshape(-1, 1), numbers, (run,), mode="promise_in_bounds")


def _product(p: Problem) -> jax.Array:
    """A matrix product for each group `g`, with rows `m`, window entries `k` and outputs `o`."""
    specs = {"x": "gmk", "w": "gok" if p.taps_last else "gko", "y": "gmo"}
    first, second = (role for role in ROLES if role != p.unknown)
    if p.unknown == "y" and p.taps_last and p.y.shape[1] < p.y.shape[2]:
        # The right operand is repacked on every call: let that be the smaller one.
        return unfused(functools.partial(jnp.einsum, "gok,gmk->gom"), p.w, p.x).swapaxes(1, 2)
    formula = f"{specs[first]},{specs[second]}->{specs[p.unknown]}"
    return jnp.einsum(formula, getattr(p, first), getattr(p, second))
