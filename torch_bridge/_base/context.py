"""What a lowering may need beyond its operator's arguments."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax


@dataclass(frozen=True)
class OpContext:
    #: The shape and JAX dtype that torch gives the result: a `jax.ShapeDtypeStruct`, or a tuple.
    result: Any
    #: Returns a fresh random key, different on each device.
    next_key: Callable[[], jax.Array]
    #: The axis that batch statistics and losses are reduced over.
    axis_name: str | None
    #: The torch path of the module that called the operator.
    module_path: str
    #: The strides and storage offset of the first argument in torch, if it is a tensor.
    strides: tuple[tuple[int, ...], int] | None = None


current_op: ContextVar[OpContext] = ContextVar("current_op")
