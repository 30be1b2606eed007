"""Winograd's minimal filtering F(4x4, 3x3), after Lavin and Gray (2016).

A tile of 4 x 4 outputs reads 6 x 6 inputs. Taken as polynomials, tile and kernel are evaluated at
6 points along each axis. There the convolution is 36 matrix products over the channels, where the
direct form needs 144. In float32 it loses about one digit.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial.polynomial import polyvander

from jaxsync._conv.forms import windows
from jaxsync._conv.problem import Axis, Form, Problem, in_chunks, mirrored, pad, rewrite
from jaxsync._core import unfused

TILE, TAPS = 4, 3
#: The sixth point is infinity. These round less than the usual 0, ±1 and ±2.
_POINTS = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])
# The transformed tiles of one chunk of the batch should stay in the cache.
CHUNK_ELEMENTS = 1 << 21


def tiles_along(axis: Axis) -> int:
    """The outputs that are a dilation apart form tiles of their own."""
    return -(-axis.out // (TILE * axis.dilation)) * axis.dilation


def winograd(p: Problem) -> jax.Array:
    """Solve a problem with 3 x 3 taps, and neither strides nor groups."""
    if p.unknown == "x":  # Gathering tiles is cheaper than adding them back where they overlap.
        return mirrored(winograd, p)
    if any(a.dilation > 1 for a in p.axes):
        return _undilated(winograd, p)
    of_x, of_w, of_y = (np.kron(m, m).astype(p.x.dtype) for m in _transforms())
    rows, columns = map(tiles_along, p.axes)
    reading = tuple(Axis(a.size, TILE + TAPS - 1, tiles_along(a), a.low, TILE) for a in p.axes)
    writing = tuple(Axis(a.out, TILE, tiles_along(a), 0, TILE) for a in p.axes)
    inputs, outputs = p.w.shape[2:]

    def x_tiles(x: jax.Array) -> jax.Array:
        return windows(x[None], reading, taps_first=True)

    def y_tiles(y: jax.Array) -> jax.Array:
        y = pad(y, writing).reshape(len(y), rows, TILE, columns, TILE, outputs)
        return y.transpose(2, 4, 0, 1, 3, 5)

    def at_points(chunk: Problem) -> jax.Array:
        """Over the points `p`, the tiles `t`, and the channels `i` and `o`."""
        x = _transformed(of_x, unfused(x_tiles, pad(chunk.x, reading)), inputs)
        if p.unknown == "w":
            y = _transformed(of_y, unfused(y_tiles, chunk.y), outputs)
            return jnp.einsum("pto,pti->poi", y, x)
        y = _transformed(of_y.T, jnp.einsum("pti,poi->pto", x, chunk.w), outputs)
        untiled = jax.linear_transpose(y_tiles, chunk.y)
        return untiled(y.reshape(TILE, TILE, -1, rows, columns, outputs))[0]

    # Every chunk reads the transformed kernel, so a much smaller chunk would save nothing.
    limit = max(CHUNK_ELEMENTS, 8 * p.w.size) // (len(of_x) * rows * columns * max(inputs, outputs))
    if p.unknown == "y":
        kernel = _transformed(of_w, p.w.swapaxes(2, 3), inputs)
        return in_chunks(at_points, p.replace(w=kernel), limit)
    kernel_type = jax.ShapeDtypeStruct((len(of_w), outputs, inputs), p.w.dtype)
    kernel = _transformed(of_w.T, in_chunks(at_points, p.replace(w=kernel_type), limit), inputs)
    return kernel.reshape(TAPS, TAPS, outputs, inputs).swapaxes(2, 3)


def _transformed(matrix: np.ndarray, tiles: jax.Array, channels: int) -> jax.Array:
    """The first axes of `tiles` run over a tile, and the last over channels."""
    return (matrix @ tiles.reshape(matrix.shape[1], -1)).reshape(len(matrix), -1, channels)


@functools.cache
def _transforms() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The matrices that take the inputs, the taps and the outputs along one axis to the points."""

    def values(terms: int) -> np.ndarray:
        return np.vstack([polyvander(_POINTS, terms - 1), np.eye(terms)[-1]])

    return np.linalg.inv(values(TILE + TAPS - 1)).T, values(TAPS), values(TILE)


def _undilated(form: Form, p: Problem) -> jax.Array:
    """The positions that are a dilation apart are a map of their own, so make each a sample."""
    down, across = (a.dilation for a in p.axes)
    outs = [-(-a.out // a.dilation) for a in p.axes]
    whole = [a._replace(out=out * a.dilation) for a, out in zip(p.axes, outs, strict=True)]
    reading = tuple(whole)
    writing = tuple(Axis(size=a.out, out=b.out) for a, b in zip(p.axes, whole, strict=True))

    def interleaved(axes: tuple[Axis, ...], array: jax.Array) -> jax.Array:
        array = pad(array, axes)
        batch, height, width, channels = array.shape
        array = array.reshape(batch, height // down, down, width // across, across, channels)
        return array.transpose(0, 2, 4, 1, 3, 5).reshape(-1, *array.shape[1::2])

    x, y = (functools.partial(interleaved, axes) for axes in (reading, writing))
    axes = tuple(Axis(size=out + TAPS - 1, taps=TAPS, out=out) for out in outs)
    return rewrite(form, p, x=x, y=y, axes=axes, fuse=False)
