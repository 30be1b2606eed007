"""Adds behaviour to an object that exists already, in a way that survives copying and pickling."""

import functools
from typing import Any


def mix_in(instance: Any, *bases: type) -> None:
    """Makes `instance` one of a class with these bases, and with the name that its own has."""
    object.__setattr__(instance, "__class__", _combined(bases, type(instance).__name__))


@functools.cache
def _combined(bases: tuple[type, ...], name: str) -> type:
    for base in bases:
        if all(issubclass(base, other) for other in bases):
            return base

    def reduce(self: Any) -> tuple[Any, ...]:  # pickle cannot find this class by its name
        return _blank, (bases, name), self.__getstate__()

    return type(name, bases, {"__module__": __name__, "__reduce__": reduce})


def _blank(bases: tuple[type, ...], name: str) -> Any:
    return object.__new__(_combined(bases, name))
