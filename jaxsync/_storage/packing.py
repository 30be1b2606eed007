"""Many arrays as one buffer of bytes. That is one copy, one write, and one way to fail."""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxsync._core import Array
from jaxsync._parallel import ShardedArray

Types: TypeAlias = Mapping[str, jax.ShapeDtypeStruct]

#: Each array starts at a multiple of this many bytes.
ALIGNMENT = 64


class Packed(NamedTuple):
    types: Types
    buffer: np.ndarray

    def arrays(self) -> dict[str, np.ndarray]:
        """Views of the buffer."""
        return {
            name: self.buffer[start:stop].view(kind.dtype).reshape(kind.shape)
            for (name, kind), (start, stop) in zip(
                self.types.items(), _spans(self.types), strict=True
            )
        }


def pack(arrays: Mapping[str, Array | ShardedArray], spare: Packed | None = None) -> Packed:
    """Copies the arrays to the host, so that the next step may overwrite them.

    `spare` is overwritten if it fits, since fresh pages can take ten times as long as the copy.
    """
    types = {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in arrays.items()}
    size = max((stop for _, stop in _spans(types)), default=0)
    if spare and list(spare.types.items()) == list(types.items()):
        packed = spare
    else:
        packed = Packed(types, np.zeros(size or 1, np.uint8))  # Orbax refuses an empty array
    for array in arrays.values():
        if isinstance(array, jax.Array):
            array.copy_to_host_async()
    for name, view in packed.arrays().items():
        if isinstance(array := arrays[name], ShardedArray):
            array.copy_into(view)
        else:
            view[...] = np.asarray(array)
    return packed


def types_of(table: Mapping[str, list]) -> Types:
    """Reads a manifest's table of arrays."""
    return {
        name: jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))
        for name, (dtype, shape, _) in table.items()
    }


def checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def _spans(types: Types) -> Iterator[tuple[int, int]]:
    start = 0
    for kind in types.values():
        stop = start + math.prod(kind.shape) * kind.dtype.itemsize
        yield start, stop
        start = stop + -stop % ALIGNMENT
