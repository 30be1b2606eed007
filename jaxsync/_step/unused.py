"""Finds the parameters that a loss uses, in the sense of torch's autograd.

A parameter is used if some chain of floating-point values leads from it to the loss, with no
`stop_gradient` in it. The gradient itself cannot tell: `0 * w` and `round(w)` use `w`.
"""

from collections.abc import Collection, Iterable, Sequence

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var


def inputs_behind(jaxpr: Jaxpr, outputs: Collection[int]) -> set[int]:
    """The positions of the inputs that the outputs at these positions use."""
    used = set(_differentiable(jaxpr.outvars[position] for position in outputs))
    for eqn in reversed(jaxpr.eqns):
        if wanted := {i for i, var in enumerate(eqn.outvars) if var in used}:
            used.update(_differentiable(eqn.invars[i] for i in _operands_behind(eqn, wanted)))
    return {position for position, var in enumerate(jaxpr.invars) if var in used}


def _operands_behind(eqn: JaxprEqn, wanted: set[int]) -> Iterable[int]:
    name, params = eqn.primitive.name, eqn.params
    if name == "stop_gradient":
        return ()
    if name == "cond":
        branches = [branch.jaxpr for branch in params["branches"]]
        return {1 + i for branch in branches for i in inputs_behind(branch, wanted)}
    if name == "scan" and "num_consts" in params:
        return _behind_loop(
            params["jaxpr"].jaxpr, wanted, params["num_consts"], params["num_carry"]
        )
    if name in ("jit", "closed_call", "remat2", "checkpoint", "shard_map"):
        inner = params.get("jaxpr") or params["call_jaxpr"]
        return inputs_behind(getattr(inner, "jaxpr", inner), wanted)
    if name in ("psum", "optimization_barrier"):  # which pair each operand with one result
        return wanted
    return range(len(eqn.invars))


def _behind_loop(body: Jaxpr, wanted: set[int], constants: int, carried: int) -> set[int]:
    while True:
        used = inputs_behind(body, wanted)
        carries = {i - constants for i in used if constants <= i < constants + carried}
        if carries <= wanted:
            return used | {constants + i for i in wanted if i < carried}
        wanted = wanted | carries


def _differentiable(atoms: Iterable[Var | Literal]) -> Sequence[Var]:
    variables = (atom for atom in atoms if not isinstance(atom, Literal))
    return [v for v in variables if jnp.issubdtype(getattr(v.aval, "dtype", bool), jnp.inexact)]
