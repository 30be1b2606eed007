"""Python values in the arguments of a compiled program."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np


class Fixed:
    """A value that a program is compiled for. Hashable, whatever the value is."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = _comparable(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed) and self._key == other._key

    def __hash__(self) -> int:
        is_plain = type(self.value) in (bool, int, str)
        return hash(self.value if is_plain else type(self.value))

    def __repr__(self) -> str:
        return repr(self.value)


def _comparable(value: object) -> object:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return type(value), [_comparable(item) for item in value]
    if isinstance(value, float | complex):  # NaN is itself, and -0.0 is not 0.0
        return type(value), repr(value)
    return type(value), value.copy() if isinstance(value, set | bytearray) else value


class StandIn:
    """Stands in for a value while a program is traced, and notes whether the program looks at it.

    A program that never does, as with the file names in a batch, serves for any other such value.
    """

    __slots__ = ("_jaxsync_index", "_jaxsync_read", "_jaxsync_value")
    watched_attributes = ()

    def __init__(self, value: object, index: int, read: set[int]) -> None:
        self._jaxsync_value, self._jaxsync_index, self._jaxsync_read = value, index, read

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._jaxsync_value)  # the type is part of what a program is compiled for

    def _jaxsync_look(self) -> object:
        self._jaxsync_read.add(self._jaxsync_index)
        return self._jaxsync_value

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self._jaxsync_value, name):
            raise AttributeError(name)
        return getattr(self._jaxsync_look(), name)


def is_stand_in(value: object) -> bool:
    """Whether a parallel call is watching this leaf of its batch, such as a list of file names.

    Copying, hashing or opening it counts as a use, and then each new value is traced anew.
    """
    return type(value) is StandIn


def _forward(operation: Callable[..., object]) -> Callable[..., object]:
    return lambda self, *args: operation(self._jaxsync_look(), *args)


# Python looks these up on the type, past `__getattr__`. Other operators raise, and the
# trace is then repeated with the value itself.
for _operation in (bool, format, hash, iter, len, repr, str):
    setattr(StandIn, f"__{_operation.__name__}__", _forward(_operation))
for _name in ("add", "contains", "eq", "getitem", "ne"):
    setattr(StandIn, f"__{_name}__", _forward(getattr(operator, _name)))
