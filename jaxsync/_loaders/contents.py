"""Checksums of what batches and examples hold, which are the same in every process."""

import hashlib
import os
import zlib
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from jaxsync._core import Array, is_array, is_tensor, tensor_to_numpy

SCALARS = (type(None), bool, int, float, str)

_SAMPLED_VALUES = 251  # a prime, so that the stride seldom falls in step with the rows
_MAX_DEPTH = 8


def sample_checksum(tree: object) -> int:
    """A CRC of evenly spaced values of each array. It takes no longer for large arrays."""
    checksum = 0
    for part in _parts(tree, is_sampled=True):
        checksum = zlib.crc32(part, checksum)
    return checksum


def digest(example: object) -> bytes:
    """Tells examples apart by all that they hold. Raises `TypeError` if some of it is hidden."""
    hashed = hashlib.blake2b(digest_size=16)
    for part in _parts(example, is_sampled=False):
        hashed.update(part + b",")
    return hashed.digest()


def is_on_host(array: Array) -> bool:
    return not isinstance(array, jax.Array) and (not is_tensor(array) or _is_plain_tensor(array))


def to_numpy(array: Array) -> np.ndarray:
    if is_key(array):
        array = jax.random.key_data(array)
    return tensor_to_numpy(array) if is_tensor(array) else np.asarray(array)


def is_key(value: object) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _is_plain_tensor(tensor: object) -> bool:
    return getattr(tensor, "is_cpu", False) and str(getattr(tensor, "layout", "")).endswith(
        "strided"
    )


def _parts(value: object, is_sampled: bool, depth: int = 0) -> Iterator[bytes]:
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        value = value.flat[:_SAMPLED_VALUES].tolist() if is_sampled else value.tolist()
    if isinstance(value, (*SCALARS, bytes, os.PathLike)):
        # Names may differ where the rows do not, as under another mount point.
        yield b"" if is_sampled and not isinstance(value, int | float) else repr(value).encode()
    elif isinstance(value, np.ndarray | np.generic) or is_array(value):
        yield from _array_parts(value, is_sampled)  # type: ignore[arg-type]
    elif depth < _MAX_DEPTH and (children := _children(value)) is not None:
        for child in children:
            yield from _parts(child, is_sampled, depth + 1)
        yield b")"
    elif not is_sampled:
        raise TypeError(f"A {type(value).__name__} does not show what it holds.")


def _array_parts(array: Array, is_sampled: bool) -> Iterator[bytes]:
    yield repr(tuple(array.shape)).encode()
    if not is_sampled:
        yield to_numpy(array).tobytes()
    elif is_on_host(array) and (values := to_numpy(array)).size:  # never wait for a device
        spaced = np.linspace(0, values.size - 1, min(values.size, _SAMPLED_VALUES), dtype=np.int64)
        yield values.flat[spaced].tobytes()


def _children(value: object) -> list[object] | None:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return [value[key] for key in sorted(value, key=str)]
    return _children(vars(value)) if getattr(value, "__dict__", None) else None
