"""Sums the gradients that every device needs whole."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsync._core import AXIS, taken_apart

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
        shapes = [array.shape for array in members.values()]
        sums.update(zip(members, taken_apart(flat, shapes), strict=True))
    return sums
