"""The order of a shuffled list or array, stored without its contents.

Sorting by content gives an order that every process agrees on. Each item's rank in that order is
stored, so it does not matter how the items lie when they are put back:

    saved run    ["c", "a", "b"]  ->  ranks [2, 0, 1]
    resumed run  ["b", "c", "a"]  ->  sorted ["a", "b", "c"]  ->  ["c", "a", "b"]
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxsync._changes.plain import SCALARS, Stored, has_values, refuse, to_numpy

_MAX_DEPTH = 8


def order_of(items: Any) -> Stored:
    """The ranks, and a checksum of the contents. Raises `TypeError` if those cannot be read."""
    positions, checksum = _sorted(items)
    return ["order", [np.argsort(positions), checksum]]


def in_order(items: Any, ranks: np.ndarray, checksum: str) -> Any:
    """A copy in the stored order. Raises `TypeError` if these are other items."""
    positions, own = _sorted(items)
    if own != checksum:
        raise TypeError("These are not the items whose order was stored.")
    sources = np.asarray(positions, int)[ranks]
    return [items[i] for i in sources] if isinstance(items, list) else items[sources]


def is_reordering(first: Any, second: Any) -> bool:
    if isinstance(first, list) and isinstance(second, list) and not _are_integers(first):
        return sorted(map(id, first)) == sorted(map(id, second))
    are_rows = all(_are_integers(x) or (has_values(x) and x.ndim) for x in (first, second))
    return are_rows and len(first) == len(second) and _sorted(first)[1] == _sorted(second)[1]


def _sorted(items: Any) -> tuple[Any, str]:
    if _are_integers(items) or (has_values(items) and items.ndim and 0 not in items.shape):
        rows = np.ascontiguousarray(to_numpy(items)).reshape(len(items), -1)
        keys = rows.view(f"V{rows[0].nbytes}")[:, 0]
        positions = np.argsort(rows[:, 0] if rows.size == len(rows) else keys, kind="stable")
        return positions, _hash(keys[positions].tobytes()).hex()
    digests = [
        _hash(b"".join(part + b"," for part in _parts(item, 0)))
        for item in (items if isinstance(items, list) else refuse(items))
    ]
    order = sorted(range(len(digests)), key=digests.__getitem__)
    return order, _hash(b"".join(sorted(digests))).hex()


def _are_integers(items: object) -> bool:
    return type(items) is list and set(map(type, items)) == {int}


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


def _parts(value: Any, depth: int) -> Iterator[bytes]:
    """All that an example holds."""
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        value = value.tolist()
    if isinstance(value, (*SCALARS, bytes, os.PathLike)):
        yield repr(value).encode()
    elif isinstance(value, np.ndarray | np.generic) or has_values(value):
        yield from (repr(tuple(value.shape)).encode(), to_numpy(value).tobytes())
    else:
        held = value if isinstance(value, list | tuple | Mapping) else vars(value) or refuse(value)
        if isinstance(held, Mapping):
            held = [held[key] for key in sorted(held, key=str)]
        for child in held if depth < _MAX_DEPTH else refuse(value):
            yield from _parts(child, depth + 1)
        yield b")"
