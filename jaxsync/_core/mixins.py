"""Adds behaviour to an object that exists already, in a way that survives copying and pickling."""

import functools
from collections.abc import Callable
from typing import Any

#: Given the object's class, returns the bases and the methods of its new one.
Recipe = Callable[[type], tuple[tuple[type, ...], dict[str, Any]]]


def extend(instance: Any, recipe: Recipe) -> None:
    """Gives `instance` a subclass of its class, under the same name."""
    original: type = type(instance)
    object.__setattr__(instance, "__class__", _subclass(original, recipe))


@functools.cache
def _subclass(original: type, recipe: Recipe) -> type:
    bases, methods = recipe(original)
    if not methods and issubclass(bases[-1], original):
        return bases[-1]

    def reduce(self: Any) -> tuple[Any, ...]:  # pickle cannot find this class by its name
        return _blank, (original, recipe), self.__getstate__()

    return type(original.__name__, bases, {"__module__": __name__, "__reduce__": reduce, **methods})


def _blank(original: type, recipe: Recipe) -> Any:
    return object.__new__(_subclass(original, recipe))
