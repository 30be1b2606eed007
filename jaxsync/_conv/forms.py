"""Convolutions that mix channels. Each form solves for whichever array is unknown."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsync._conv.problem import (
    ROLES,
    Axis,
    Form,
    Problem,
    in_chunks,
    mirrored,
    pad,
    rewrite,
)
from jaxsync._core import unfused

# The patches of one chunk of the batch should still be in the cache when they are multiplied.
CHUNK_ELEMENTS = 1 << 19


def direct(p: Problem) -> jax.Array:
    """XLA's own convolution."""
    if p.unknown == "x":  # JAX's transpose has a layout that XLA's fast kernels do not take.
        return mirrored(direct, p)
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
    return _solved(convolve, p)


def by_taps(p: Problem) -> jax.Array:
    """One product for each tap, which XLA can split over a mesh.

    For a grouped convolution of its own it gathers the rows. And where those are sharded over one
    axis of a mesh and copied along another, its kernel gradient adds the copies up too.
    """
    product = functools.partial(jnp.einsum, precision=None if p.may_lose_digits else "highest")

    def convolve(x: jax.Array, w: jax.Array) -> jax.Array:
        x, w, terms = _by_group(pad(x, p.axes), p.groups), _by_group(w, p.groups), []
        for taps in itertools.product(*(range(a.taps) for a in p.axes)):
            starts = [tap * a.dilation for tap, a in zip(taps, p.axes, strict=True)]
            window = [slice(i, i + a.reach, a.stride) for i, a in zip(starts, p.axes, strict=True)]
            terms.append(product("g...i,gio->...go", x[:, :, *window], w[:, *taps]))
        return functools.reduce(jnp.add, terms).reshape(p.y.shape)

    return _solved(convolve, p)


def _solved(convolve: Callable[[jax.Array, jax.Array], jax.Array], p: Problem) -> jax.Array:
    if p.unknown == "y":
        return convolve(p.x, p.w)
    linear = (lambda x: convolve(x, p.w)) if p.unknown == "x" else (lambda w: convolve(p.x, w))
    return jax.linear_transpose(linear, getattr(p, p.unknown))(p.y)[0]


def patches(p: Problem) -> jax.Array:
    """Copy each window of `x` into a row, then take one matrix product per group."""
    groups, taps, inputs, outputs = p.groups, p.taps, p.group_inputs, p.group_outputs
    # A row and the kernel must list taps and channels in one order. Reorder the smaller of them.
    channels_first = p.taps_last and (p.rows < outputs or taps == 1 or inputs == 1)

    def kernel_matrices(w: jax.Array) -> jax.Array:
        if not p.taps_last:
            return _by_group(w, groups).reshape(groups, -1, outputs)
        # Transpose before reshaping: only then does XLA cancel it against the caller's transpose.
        w = jnp.moveaxis(w, (-1, -2), (0, 1)) if channels_first else jnp.moveaxis(w, -1, 0)
        return w.reshape(groups, outputs, -1)

    def reordered(x: jax.Array) -> jax.Array:
        return x.reshape(groups, -1, taps, inputs).swapaxes(2, 3).reshape(x.shape)

    multiply = functools.partial(rewrite, _product, x=reordered) if channels_first else _product
    points = tuple(Axis(size=a.out, out=a.out) for a in p.axes)
    return rewrite(functools.partial(_on_rows, multiply, p.axes, points), p, w=kernel_matrices)


def split_patches(p: Problem) -> jax.Array:
    """Windows of `y` along the first axis, whose stride must be 1, and of `x` along the others.

    A k by k kernel then copies each array k times, not one of them k * k times, and its matrix
    product is k times wider.
    """
    first, *others = p.axes
    x_axes = (Axis(size=first.size, out=first.size), *others)
    y_axes = (first.mirrored(), *(Axis(size=a.out, out=a.out) for a in others))

    def kernel_matrices(w: jax.Array) -> jax.Array:
        w = jnp.flip(w, 0).reshape(first.taps, -1, p.groups, p.group_outputs)
        return w.transpose(2, 1, 0, 3).reshape(p.groups, -1, first.taps * p.group_outputs)

    form = functools.partial(_on_rows, _product, x_axes, y_axes)
    return rewrite(form, p, w=kernel_matrices, taps_last=False)


def _on_rows(
    multiply: Form, x_axes: tuple[Axis, ...], y_axes: tuple[Axis, ...], p: Problem
) -> jax.Array:
    """Run `multiply` on the windows of `x` and `y`, a chunk of the batch at a time."""
    x_taps, y_taps = (math.prod(a.taps for a in axes) for axes in (x_axes, y_axes))
    form = functools.partial(_unfolded, multiply, "x", x_axes)
    form = functools.partial(_unfolded, form, "y", y_axes)
    if x_taps == y_taps == 1:
        return form(p)
    row = max(x_taps * p.x.shape[-1], y_taps * p.y.shape[-1])
    # Every chunk reads the whole kernel, so a chunk smaller than the kernel would save nothing.
    rows = max(CHUNK_ELEMENTS, 2 * p.w.size) // row
    return in_chunks(form, p, rows // math.prod(a.out for a in x_axes))


def _unfolded(form: Form, role: str, axes: tuple[Axis, ...], p: Problem) -> jax.Array:
    """Hand `form` the windows of `x` or `y`, as an array (groups, windows, taps * channels)."""
    taps = math.prod(a.taps for a in axes)
    width = taps * getattr(p, role).shape[-1] // p.groups

    def spread(array: jax.Array) -> jax.Array:
        return _by_group(pad(array, axes), p.groups)

    def points(array: jax.Array) -> jax.Array:
        return lax.slice(
            array, (0,) * array.ndim, array.shape, (1, 1, *(a.stride for a in axes), 1)
        )

    def rows(array: jax.Array) -> jax.Array:
        return array.reshape(p.groups, -1, width)

    gather = points if taps == 1 else functools.partial(windows, axes=axes)
    for step, fuse in [(rows, True), (gather, taps == 1), (spread, True)]:
        maps: dict[str, Any] = {role: step}
        form = functools.partial(rewrite, form, fuse=fuse, **maps)
    return form(p)


def _by_group(array: jax.Array, groups: int) -> jax.Array:
    return jnp.moveaxis(array.reshape(*array.shape[:-1], groups, -1), -2, 0)


def windows(x: jax.Array, axes: tuple[Axis, ...], taps_first: bool = False) -> jax.Array:
    """The windows of `x` (groups, batch, *sizes, channels), one after another, or tap by tap.

    One gather of contiguous runs compiles and copies faster than a slice for each tap.
    """
    channels = x.shape[-1]
    steps = [math.prod(x.shape[i + 3 :]) for i in range(len(axes))]
    loops = [(x.shape[0] * x.shape[1], math.prod(x.shape[2:]))]
    loops += [(a.out, a.stride * step) for a, step in zip(axes, steps, strict=True)]
    taps = [(a.taps, a.dilation * step) for a, step in zip(axes, steps, strict=True)]
    loops = taps + loops if taps_first else loops + taps
    run = channels * loops.pop()[0] if axes[-1].dilation == 1 and not taps_first else channels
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
