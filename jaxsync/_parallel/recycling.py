"""Buffers that a program on CPU is given at each call, and gives back for the next.

XLA allocates results and temporaries anew at every call, and each fresh page faults, which takes up
to a third of a step. But it writes a result into a donated buffer of the same size, and it puts
temporaries into donated buffers that the program does not read. So a caller donates blanks to the
first call, and to each later one the results that nobody reads any more.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

# Smaller needs are served from memory that the allocator keeps by itself.
_LEAST_BYTES, _LEAST_TOTAL_BYTES = 128 << 10, 4 << 20


def worth_recycling(sizes: Sequence[int]) -> list[int]:
    """The positions of the buffers to keep, from their sizes in bytes."""
    large = [position for position, size in enumerate(sizes) if size >= _LEAST_BYTES]
    return large if sum(sizes[position] for position in large) >= _LEAST_TOTAL_BYTES else []


def spare(like: jax.Array | jax.ShapeDtypeStruct, last: jax.Array) -> jax.Array:
    """A result that only keeps its buffer. XLA may use that until the scalar `last` is known."""
    return jnp.full(like.shape, last, like.dtype)
