"""Sums the gradients that every device needs whole."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxsync._core import AXIS, unfused

#: Larger arrays take longer to copy into a buffer than a collective of their own takes to start.
_LARGEST_PACKED = 2**14

_Gradients = dict[int, jax.Array]


def sum_whole(own: _Gradients) -> _Gradients:
    """`lax.psum`. For an accelerator XLA combines small arrays, but CPU devices meet for each."""
    if lax.axis_size(AXIS) == 1:
        return own
    return lax.platform_dependent(own, cpu=_packed, default=lambda own: lax.psum(own, AXIS))


def _packed(own: _Gradients) -> _Gradients:
    sums = lax.psum({i: array for i, array in own.items() if array.size > _LARGEST_PACKED}, AXIS)
    small = {i: array for i, array in own.items() if i not in sums}
    for dtype in dict.fromkeys(array.dtype for array in small.values()):
        members = {i: array for i, array in small.items() if array.dtype == dtype}
        flat = lax.psum(jnp.concatenate([a.ravel() for a in members.values()]), AXIS)
        start: ArrayLike = 0
        for i, array in members.items():
            piece, start = unfused(_cutter(array.size), flat, start)
            sums[i] = piece.reshape(array.shape)
    return sums


@functools.cache
def _cutter(size: int) -> Callable[[jax.Array, ArrayLike], tuple[jax.Array, ArrayLike]]:
    """With the start passed on as data, all arrays of one size share their compiled kernels."""
    return lambda flat, start: (
        lax.dynamic_slice_in_dim(flat, start, size, allow_negative_indices=False),
        start + size,
    )
