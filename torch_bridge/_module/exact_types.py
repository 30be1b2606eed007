"""Refuses `type(layer)` where it would quietly match no torch class.

`isinstance` asks an object for its `__class__`, but `type` asks nothing. So on a converted model

    for layer in model.modules():
        if type(layer) is nn.Linear:
            ...

would do nothing. A comparison with `==` or `in` reaches the class, which raises. `is` reaches no
one, so the bytecode of a loop over layers is searched for `type(layer)`.
"""

import dis
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from flax import nnx
from torch import nn

from jaxsync.extend import is_library, unwatched

_MESSAGE = (
    "`type(layer)` of a converted layer is `TorchModule`, and never its torch class. Write "
    "`isinstance(layer, ...)` or `layer.__class__`, or use `model.apply(fn)`, which gives `fn` "
    "the torch layers."
)


class NoTorchClass(nnx.module.ModuleMeta):
    """The class of `TorchModule`."""

    def __eq__(cls, other: object) -> bool:
        if isinstance(other, type) and issubclass(other, nn.Module):
            raise TypeError(_MESSAGE)
        return cls is other

    __hash__ = type.__hash__


def layers_for_a_loop(layers: Iterable[Any]) -> Iterator[Any]:
    """`layers`, unless the `for` that goes through them takes the `type` of one."""
    layers = iter(layers)
    yield from itertools.islice(layers, 1)  # now the loop's variables show which is the layer
    with unwatched():
        if not is_library((frame := sys._getframe(1)).f_globals.get("__name__")):
            _check_loop(frame)
    yield from layers


def _check_loop(frame: types.FrameType) -> None:
    code = list(dis.get_instructions(frame.f_code))
    code = code[sum(x.offset <= frame.f_lasti for x in code) - 1 :]  # from the one that runs
    loop = next((x for x in code if x.opname == "FOR_ITER"), None)
    if loop and loop.positions and (loop.positions.lineno or 0) <= frame.f_lineno:
        body = [x for x in code if loop.offset < x.offset < loop.argval]
        header = itertools.takewhile(lambda x: x.opname.startswith(("STORE", "UNPACK")), body)
        names = [name for step in header for name in _names(step)]
        held = {name for name in names if isinstance(frame.f_locals.get(name), nnx.Module)}
        # Not yet in `for name, layer in list(...)`, and Python 3.12 hides a comprehension's own.
        shows_variables = loop is code[0] and all(name in frame.f_locals for name in names)
        _check_code(body, held if shows_variables else set(names[-1:]), frame.f_globals, depth=2)


def _check_code(
    code: Iterable[dis.Instruction], layers: set[str], namespace: dict[str, Any], depth: int
) -> None:
    """Looks for `f(layer`, where `f` is `type`, or a function of the user's that has the same."""
    steps = [x for x in code if x.opname not in ("PUSH_NULL", "EXTENDED_ARG")]
    for callee, argument, after in zip(steps, steps[1:], steps[2:], strict=False):
        is_global = callee.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        if is_global and layers.intersection(_names(argument)[:1]) and "ATTR" not in after.opname:
            if callee.argval == "type" and "CALL" in after.opname:
                raise TypeError(_MESSAGE)
            f = namespace.get(callee.argval)
            if depth and isinstance(f, types.FunctionType) and not is_library(f.__module__):
                first = set(f.__code__.co_varnames[:1])
                _check_code(dis.get_instructions(f), first, f.__globals__, depth - 1)


def _names(step: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one instruction may name two variables."""
    names = step.argval if type(step.argval) is tuple else (step.argval,)
    return names if step.opname.endswith(("FAST", "BORROW", "NAME", "DEREF", "GLOBAL")) else ()
