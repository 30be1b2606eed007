"""Checks of simple arguments."""

import operator
from typing import Any

import jax


def require_int(value: Any, name: str, *, least: int | None = None, most: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        static = ", and static under `jax.jit`" if isinstance(value, jax.core.Tracer) else ""
        raise TypeError(f"`{name}` must be an integer{static}, but is {value!r}.") from None
    if least is not None and number < least:
        raise ValueError(f"`{name}` must be at least {least}, but is {number}.")
    if most is not None and number > most:
        raise ValueError(f"`{name}` must be at most {most}, but is {number}.")
    return number
