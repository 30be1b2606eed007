"""A hashable key for any Python value, which is equal for values with equal contents."""

import types
from collections.abc import Callable, Hashable
from typing import Any

from jaxsync._watch.parts import ATOMS, parts_of


class _Identity:
    """Keeps the object alive, so that no other gets its id."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._value is other._value

    def __hash__(self) -> int:
        return id(self._value)


def fingerprint(value: object, substitute: Callable[[Any], object] | None = None) -> Hashable:
    """Covers all that a `Snapshot` would, at any size, and which objects are shared.

    Classes, modules, and objects that cannot be opened count by their identity.

    Args:
        substitute: Is given each object once, in a fixed order, but for numbers, strings and
            tuples. What it returns, unless None, is taken in the object's place.

    Examples:
        >>> fingerprint({"a": [1.0]}) == fingerprint({"a": [1.0]}) != fingerprint({"a": [1]})
        True
    """
    tokens: list[object] = []
    seen: dict[int, tuple[int, object]] = {}
    pending: list[Any] = [value]
    while pending:
        kind = type(value := pending.pop())
        if kind in ATOMS:
            tokens += kind, repr(value) if kind in (float, complex) else value
        elif kind is tuple:
            tokens += kind, len(value)
            pending += value[::-1]
        elif id(value) in seen:
            tokens += "again", seen[id(value)][0]
        elif substitute and (other := substitute(value)) is not None:
            seen[id(value)] = len(seen), value
            tokens.append(kind)
            pending.append(other)
        elif issubclass(kind, type | types.ModuleType) or not (parts := parts_of(value)):
            tokens += kind, value if isinstance(value, Hashable) else _Identity(value)
        else:
            seen[id(value)] = len(seen), value
            tokens += kind, repr(value) if issubclass(kind, int | float | str) else None
            for part in reversed(parts):
                held = part.read()
                pending.append((*held, *held.values()) if type(held) is dict else tuple(held))
    return tuple(tokens)
