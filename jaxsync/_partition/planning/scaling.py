"""Finds what grows with the batch, by comparing traces of one function at two batch sizes.

What is found makes programs faster, and lets batches of different sizes share a compilation. A
graph without these notes, or with wrong ones, still gives the whole batch's result.
"""

import math
from collections.abc import Iterator

import jax
import numpy as np

from jaxsync._partition.planning.graph import JaxprGraph, Op, SymbolicArray


def note_scaling(graph: JaxprGraph, doubled: JaxprGraph) -> bool:
    """Notes on `graph` how it differs from the trace at twice the batch size, if they match."""
    pairs = _pair_ops(graph, doubled)
    if len(graph.outputs) == len(doubled.outputs):
        ends = ([*each.inputs, *each.outputs] for each in (graph, doubled))
        for value, other in zip(*ends, strict=True):
            value.growing_axes = _doubling_axes(value, other)
    if pairs is None:
        return False
    for value, other in _pair_values(graph, doubled, pairs):
        value.growing_axes = _doubling_axes(value, other)
    for op, twin in pairs:
        if _is_number(op):
            own, doubled_number = (np.asarray(each.params["value"]) for each in (op, twin))
            if own.tobytes() != doubled_number.tobytes():
                op.uses_batch_size = True
                op.is_proportional = bool(doubled_number == own * 2)
    _number(graph, {op for op, _ in pairs if op.uses_batch_size})
    return True


def copy_scaling(graph: JaxprGraph, noted: JaxprGraph) -> bool:
    """Takes over the notes of a trace at another batch size, if it matches."""
    if (pairs := _pair_ops(graph, noted)) is None:
        return False
    for value, other in _pair_values(graph, noted, pairs):
        value.growing_axes = other.growing_axes
    for op, twin in pairs:
        op.uses_batch_size, op.is_proportional = twin.uses_batch_size, twin.is_proportional
    _number(graph, {op for op, twin in pairs if twin.number is not None and _has_array(op)})
    return True


def note_changes(graph: JaxprGraph, earlier: JaxprGraph) -> bool:
    """Makes data of the constants that were others in an earlier trace, if that matches.

    A weight that the user keeps changing, or a closed-over array, then costs no more compilations.
    """
    if (pairs := _pair_ops(graph, earlier)) is None:
        return False
    _number(
        graph,
        {op for op, twin in pairs if _has_array(op) and _has_array(twin) and _is_data(op, twin)},
    )
    return True


def _is_data(op: Op, twin: Op) -> bool:
    return op.number is not None or twin.number is not None or not is_same_constant(op, twin)


def is_same_constant(op: Op, twin: Op) -> bool:
    """An array on a device is not fetched: another one is taken to have other values."""
    new, old = op.params["value"], twin.params["value"]
    if isinstance(new, jax.Array) or isinstance(old, jax.Array):
        return new is old
    return new is old or np.asarray(new).tobytes() == np.asarray(old).tobytes()


def _number(graph: JaxprGraph, chosen: set[Op]) -> None:
    for number, op in enumerate(op for op in graph.all_ops() if op in chosen):
        op.number = number


def numbers_in(graph: JaxprGraph) -> list[np.ndarray | jax.Array]:
    """The constants that reach the devices as data."""
    return [number_of(op) for op in graph.all_ops() if op.number is not None]


def number_of(constant: Op) -> np.ndarray | jax.Array:
    value = constant.params["value"]
    is_ready = isinstance(value, jax.Array) and not value.weak_type
    return value if is_ready else np.asarray(value, constant.outputs[0].aval.dtype)


def _pair_ops(graph: JaxprGraph, other: JaxprGraph) -> list[tuple[Op, Op]] | None:
    def outline(op: Op) -> object:
        types = [(getattr(value.aval, "dtype", None), value.ndim) for value in op.outputs]
        return op.primitive, len(op.inputs), len(op.bodies), types, _is_number(op)

    ours, theirs = list(graph.all_ops()), list(other.all_ops())
    if list(map(outline, ours)) != list(map(outline, theirs)):
        return None
    return list(zip(ours, theirs, strict=True))


def _pair_values(
    graph: JaxprGraph, other: JaxprGraph, pairs: list[tuple[Op, Op]]
) -> Iterator[tuple[SymbolicArray, SymbolicArray]]:
    yield from zip(graph.inputs, other.inputs, strict=False)
    for op, twin in pairs:
        yield from zip(op.outputs, twin.outputs, strict=True)
        inner = ((*each.bodies, *each.rules.values()) for each in (op, twin))
        for body, twin_body in zip(*inner, strict=False):
            yield from zip(body.inputs, twin_body.inputs, strict=False)


def _doubling_axes(value: SymbolicArray, doubled: SymbolicArray) -> tuple[int, ...]:
    if value.ndim != doubled.ndim or 0 in value.shape:
        return ()
    return tuple(axis for axis, size in enumerate(value.shape) if doubled.shape[axis] == 2 * size)


def _has_array(op: Op) -> bool:
    if op.name != "constant" or isinstance(op.params["value"], jax.core.Tracer):
        return False
    return isinstance(op.outputs[0].aval.dtype, np.dtype)


def _is_number(op: Op) -> bool:
    return _has_array(op) and math.prod(op.outputs[0].shape) == 1
