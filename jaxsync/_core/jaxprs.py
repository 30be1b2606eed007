"""Runs a part of a jaxpr."""

from collections.abc import Mapping, Sequence

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxpr_as_fun


def evaluate(
    jaxpr: Jaxpr, eqns: Sequence[JaxprEqn], inputs: Mapping[Var, jax.Array], outputs: Sequence[Var]
) -> list[jax.Array]:
    """The values of `outputs`, after running these of the jaxpr's equations on `inputs`."""
    part = jaxpr.replace(
        constvars=[],
        invars=list(inputs),
        outvars=list(outputs),
        eqns=list(eqns),
        effects=set().union(*(eqn.effects for eqn in eqns)),
        debug_info=jaxpr.debug_info._replace(arg_names=None, result_paths=None),
    )
    return jaxpr_as_fun(ClosedJaxpr(part, ()))(*inputs.values())
