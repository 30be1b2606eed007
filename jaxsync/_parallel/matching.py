"""Tells whether a new trace is an earlier one with other numbers, without planning it.

Say a loss is `weight * model(x).mean()`, and its weight is 0.1, 0.2 and 0.3 in three steps:

    step 1   mul(0.1, ...)   is planned and compiled as it is
    step 2   mul(0.2, ...)   is no match, since 0.1 was compiled in; now it becomes number 0
    step 3   mul(0.3, ...)   matches step 2 op by op, so its program runs with the numbers [0.3]
"""

import re
import types
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr

from jaxsync._core import Tracing, is_file_of, is_library_file
from jaxsync._parallel.kept_calls import KEPT_CALL
from jaxsync._partition import CUSTOM_RULES, JaxprGraph, Op, is_same_constant, number_of


class Earlier(NamedTuple):
    """A trace that has been planned."""

    #: As it was traced, where a kept call is one op, and as it was planned.
    graph: JaxprGraph
    whole_graph: JaxprGraph
    #: The constants that the plan reads. A teacher has weights that a loss does not use.
    used: set[Op]
    numbers: list[Any]


def numbers_if_same(graph: JaxprGraph, earlier: Earlier) -> list[Any] | None:
    """The numbers with which the earlier plan computes `graph`, if there are any.

    The earlier graph must have no derivative rule of the user's, since no graph shows those.
    """
    constants: list[tuple[Op, Op]] = []
    if not _match(graph, earlier.graph, constants):
        return None
    numbers = list(earlier.numbers)
    for op, twin in constants:
        if twin.number is not None and not isinstance(op.params["value"], jax.core.Tracer):
            numbers[twin.number] = number_of(op)
        elif twin in earlier.used and not is_same_constant(op, twin):
            return None
    return numbers


def constants_of(graph: JaxprGraph, tracing: Tracing) -> dict[str, list[int | None]]:
    """For another process: under the graph's outline, each constant's checksum, or None for data.

    XLA folds what is compiled in, and so rounds otherwise than with data. A resumed run has no
    earlier trace to tell it which constants change, and learns it from this.
    """
    checksums = [_checksum(op) if op.number is None else None for op in _constants(graph)]
    return {_outline(graph, tracing): checksums}


def note_inherited(
    graph: JaxprGraph, tracing: Tracing, saved: Mapping[str, list[int | None]]
) -> None:
    """Makes data of the constants that were data, or were others, in the saved `constants_of`."""
    pairs = zip(_constants(graph), saved.get(_outline(graph, tracing), ()), strict=False)
    data = [op for op, was in pairs if was is None or op.number is not None or was != _checksum(op)]
    for number, op in enumerate(data):
        op.number = number


def _constants(graph: JaxprGraph) -> list[Op]:
    return [op for op in graph.all_ops() if op.name == "constant"]


def _outline(graph: JaxprGraph, tracing: Tracing) -> str:
    return f"{tuple(tracing)} {zlib.crc32(' '.join(op.name for op in graph.all_ops()).encode())}"


def _checksum(constant: Op) -> int:
    """Of an array on a device, such as a teacher's weight, only the start is fetched."""
    value = constant.params["value"]
    return zlib.crc32(
        np.asarray(value.ravel()[:64] if isinstance(value, jax.Array) else value).tobytes()
    )


def is_users_rule(op: Op) -> bool:
    """Whether differentiating `op` may run Python code of the user's."""
    if op.name not in CUSTOM_RULES:
        return False
    files = [source.partition(" at ")[2] for source in _sources(op)]
    if op.name == "custom_vjp_call":  # JAX and Flax wrap such rules in functions of their own
        return not is_file_of(files[-1], ["jaxsync", "torch_bridge"])
    return not all(map(is_library_file, files))


def _sources(op: Op) -> list[str]:
    """Where the function and its rule are defined."""
    rule = op.params["bwd" if op.name == "custom_vjp_call" else "jvp_jaxpr_fun"]
    parts = op.params["call_jaxpr"].jaxpr, rule
    return [str(part.debug_info.func_src_info) for part in parts]


def _match(graph: JaxprGraph, earlier: JaxprGraph, constants: list[tuple[Op, Op]]) -> bool:
    twins = dict(zip(graph.inputs, earlier.inputs, strict=False))
    if (len(graph.ops), len(graph.inputs)) != (len(earlier.ops), len(earlier.inputs)):
        return False
    for op, twin in zip(graph.ops, earlier.ops, strict=True):
        if op.primitive is not twin.primitive or [twins[x] for x in op.inputs] != twin.inputs:
            return False
        is_typed_alike = [x.aval for x in op.outputs] == [x.aval for x in twin.outputs]
        if not is_typed_alike or len(op.bodies) != len(twin.bodies):
            return False
        if op.name == "constant":
            constants.append((op, twin))
        elif not _is_same(op, twin):
            return False
        if not all(_match(*pair, constants) for pair in zip(op.bodies, twin.bodies, strict=True)):
            return False
        twins.update(zip(op.outputs, twin.outputs, strict=True))
    return [twins[x] for x in graph.outputs] == earlier.outputs


def _is_same(op: Op, twin: Op) -> bool:
    """But for their bodies."""
    if op.primitive is KEPT_CALL:
        return op.params["jaxpr"] is twin.params["jaxpr"]
    if op.name in CUSTOM_RULES:
        return op.name == "custom_jvp_call" and _sources(op) == _sources(twin)
    names = (name for name in op.params if not (op.bodies and re.search("jaxpr|branches", name)))
    return all(_are_equal(op.params[name], twin.params.get(name)) for name in names)


def _are_equal(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    if isinstance(first, Jaxpr | ClosedJaxpr):
        constants = (tuple(getattr(jaxpr, "consts", ())) for jaxpr in (first, second))
        return str(first) == str(second) and _are_equal(*constants)
    if isinstance(first, types.FunctionType):  # a callback, which is made anew in each run
        return first.__code__ is second.__code__ and _are_equal(_held(first), _held(second))
    # A list that a callback fills is another list, even if both are empty.
    is_container = isinstance(first, list | set | np.ndarray | jax.Array)
    return not is_container and (first == second) is True


def _held(function: types.FunctionType) -> tuple[object, ...]:
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    return *cells, function.__defaults__, function.__kwdefaults__
