"""Steers how XLA on CPU cuts a program into kernels."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import TypeVar

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.typing import ArrayLike

T = TypeVar("T")


def unfused(f: Callable[..., T], *arrays: ArrayLike) -> T:
    """Return `f(*arrays)`, and keep XLA from fusing `f` with its neighbours.

    XLA loops over a fusion's result, so a reshape fused after a copy puts a division into the
    innermost loop and ends its vectorization. `lax.optimization_barrier` does not prevent that on
    CPU, where it is dropped before fusion.
    """
    return set_xla_metadata(jax.jit(f)(*arrays), inlineable="false")


def taken_apart(flat: jax.Array, shapes: Iterable[tuple[int, ...]]) -> list[jax.Array]:
    """The arrays of these shapes that lie one after another in `flat`.

    XLA would compile a slice's start into each kernel that reads the slice, and so share none of
    them. Here each start is data, which the cut before it hands on.
    """
    arrays, start = [], 0
    for shape in shapes:
        piece, start = unfused(_cutter(math.prod(shape)), flat, start)
        arrays.append(piece.reshape(shape))
    return arrays


@functools.cache
def _cutter(size: int) -> Callable[[jax.Array, int], tuple[jax.Array, int]]:
    return lambda flat, start: (
        lax.dynamic_slice_in_dim(flat, start, size, allow_negative_indices=False),
        start + size,
    )
