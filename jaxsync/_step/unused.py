"""Finds the parameters that a loss uses, in the sense of torch's autograd.

A parameter is used if some chain of floating-point values leads from it to the loss, with no
`stop_gradient` in it. The gradient itself cannot tell: `0 * w` and `round(w)` use `w`.
"""

from collections.abc import Collection, Iterable

import jax.numpy as jnp

from jaxsync._partition import JaxprGraph, Op, scan_counts


def inputs_behind(graph: JaxprGraph, outputs: Collection[int]) -> set[int]:
    """The positions of the inputs that the outputs at these positions use."""
    used = {graph.outputs[position] for position in outputs}
    for op in reversed(graph.ops):
        wanted = {i for i, value in enumerate(op.outputs) if value in used}
        if wanted := {i for i in wanted if _is_float(op.outputs[i].aval)}:
            used.update(op.inputs[i] for i in _operands_behind(op, wanted))
    return {position for position, value in enumerate(graph.inputs) if value in used}


def _operands_behind(op: Op, wanted: set[int]) -> Iterable[int]:
    if op.name == "stop_gradient":
        return ()
    if op.name == "cond":
        return {1 + i for branch in op.bodies for i in inputs_behind(branch, wanted)}
    if op.name == "scan":
        return _behind_loop(op.bodies[0], wanted, *scan_counts(op)[:2])
    if op.name == "remat2":
        return inputs_behind(op.bodies[0], wanted)
    if op.name in ("psum", "optimization_barrier"):  # which pair each operand with one result
        return wanted
    return range(len(op.inputs))


def _behind_loop(body: JaxprGraph, wanted: set[int], constants: int, carried: int) -> set[int]:
    while True:
        used = inputs_behind(body, wanted)
        carries = {i - constants for i in used if constants <= i < constants + carried}
        if carries <= wanted:
            return used | {constants + i for i in wanted if i < carried}
        wanted = wanted | carries


def _is_float(aval: object) -> bool:
    return jnp.issubdtype(getattr(aval, "dtype", bool), jnp.inexact)
