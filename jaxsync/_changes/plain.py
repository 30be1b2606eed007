"""Plain data as JSON and NumPy arrays, and back. Reading a checkpoint never runs code from it."""

import copy
import enum
import pathlib
import sys
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxsync._core import flatten, is_array, is_tensor, tensor_to_numpy
from jaxsync._model import key_data, like_keys
from jaxsync._watch import generator_state, set_generator_state

#: The name of a form, and a value in that form: `["tuple", [["scalar", 1], ["scalar", 2.5]]]`.
Stored: TypeAlias = list[Any]

#: A larger array is not copied or stored.
MAX_SIZE = 2**22

SCALARS = frozenset({type(None), bool, int, float, str})
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "deque": deque}


def refuse(value: object) -> Any:
    raise TypeError(f"A {type(value).__name__} is no plain data.")


def encode(value: Any, other: Callable[[Any], Stored] = refuse) -> Stored:
    """A copy. `other` encodes what is no plain data, or raises `TypeError`."""
    if type(value) in SCALARS:
        return ["scalar", value]
    if has_values(value) and np.prod(value.shape) <= MAX_SIZE:
        form = "torch" if is_tensor(value) else "jax" if isinstance(value, jax.Array) else "numpy"
        form = "number" if isinstance(value, np.generic) else "key" if _is_key(value) else form
        return [form, np.array(to_numpy(value))]
    if isinstance(value, enum.Enum):
        return ["enum", value.name]
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, pathlib.Path):
        return ["path", str(value)]
    if type(value) is list and SCALARS.issuperset(map(type, value)):
        return ["indices", list(value)]
    if isinstance(value, dict):
        return ["dict", [[encode(part, other) for part in item] for item in value.items()]]
    for form, kind in _CONTAINERS.items():
        if isinstance(value, kind):
            return [form, [encode(item, other) for item in value]]
    return other(value)


def decode(stored: Stored, like: Any = None, other: Callable[[Stored], Any] = refuse) -> Any:
    """Undoes `encode`. `like` is the value that it replaces, and gives its class or its device."""
    form, value, *_ = stored
    match form:
        case "scalar":
            return value
        case "indices":
            return [list(x) if isinstance(x, list) else x for x in value]
        case "number":
            return value[()]
        case "numpy":
            return value.copy()
        case "jax" | "key" if _is_key(like):
            return like_keys(value, like)
        case "jax":
            return jax.numpy.array(value)
        case "key":
            return jax.random.wrap_key_data(value)
        case "torch":
            return _tensor(value, like)
        case "bytes":
            return bytes.fromhex(value)
        case "path":
            return pathlib.Path(value)
        case "enum" if isinstance(like, enum.Enum):
            return type(like)[value]
        case "dict":
            made = copy.copy(like) if isinstance(like, dict) else {}  # which keeps a subclass
            old = dict(made)
            made.clear()
            for key, item in ((decode(key, None, other), item) for key, item in value):
                made[key] = decode(item, old.get(key), other)
            return made
        case "tuple" if hasattr(like, "_make"):
            return like._make(decode(*pair, other) for pair in zip(value, like, strict=True))
        case "list" | "tuple" | "set" | "deque":
            items = (decode(item, None, other) for item in value)
            limit = [getattr(like, "maxlen", None)] if form == "deque" else []
            return _CONTAINERS[form](items, *limit)
    return other(stored)


def generator_states(generators: Mapping[str, object]) -> dict[str, Any]:
    return {path: generator_state(generator) for path, generator in generators.items()}


def set_generator_states(generators: Mapping[str, object], states: Mapping[str, Any]) -> None:
    for path in generators.keys() & states.keys():
        set_generator_state(generators[path], states[path])


def are_equal(first: Any, second: Any) -> bool:
    """Compares JSON with arrays in it. JSON has no tuples, so a tuple equals a list."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(are_equal(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(are_equal, first, second))
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return np.asarray(first).tobytes() == np.asarray(second).tobytes()
    return first is second or first == second


def checksum(batch: object) -> int:
    """A CRC of a batch's numbers. Its strings may differ, as paths do under another mount point."""
    crc = 0
    for leaf in flatten(batch, "batch", objects=True).leaves:
        if has_values(leaf):
            crc = zlib.crc32(to_numpy(leaf).tobytes(), crc)
    return crc


def has_values(array: Any) -> bool:
    """Whether this is a dense array of numbers that can be read."""
    if isinstance(array, jax.Array):
        return not (isinstance(array, jax.core.Tracer) or array.is_deleted())
    if is_tensor(array):
        is_dense = str(array.layout) == "torch.strided" and not array.is_nested
        return is_dense and not (array.is_meta or array.is_quantized)
    return is_array(array)


def to_numpy(array: Any) -> np.ndarray:
    if isinstance(array, jax.Array):
        return np.asarray(key_data(array))
    return tensor_to_numpy(array) if is_tensor(array) else np.asarray(array)


def _is_key(value: object) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _tensor(array: np.ndarray, like: Any) -> object:
    torch = sys.modules["torch"]
    readable = array.astype(np.float32) if array.dtype.kind == "V" else array  # bfloat16
    device = like.device if is_tensor(like) else None
    return torch.tensor(readable, dtype=getattr(torch, array.dtype.name), device=device)
