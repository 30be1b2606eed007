"""Adds behaviour to an object that exists already, in a way that survives copying and pickling."""

import functools
from collections.abc import Callable

#: Given the object's class, returns the bases and the methods of its new one.
Recipe = Callable[[type], tuple[tuple[type, ...], dict[str, object]]]


def extend(instance: object, recipe: Recipe) -> None:
    """Gives `instance` a subclass of its class, under the same name."""
    original: type = type(instance)
    object.__setattr__(instance, "__class__", _subclass(original, recipe))


@functools.cache
def _subclass(original: type, recipe: Recipe) -> type:
    bases, methods = recipe(original)
    if not methods and issubclass(bases[-1], original):
        return bases[-1]

    def reduce(self: object) -> tuple[object, ...]:  # pickle cannot find this class by its name
        return _blank, (original, recipe), self.__getstate__()

    return type(original.__name__, bases, {"__module__": __name__, "__reduce__": reduce, **methods})


def _blank(original: type, recipe: Recipe) -> object:
    return object.__new__(_subclass(original, recipe))
