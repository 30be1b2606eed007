"""Takes the padding out of a plain `.mean()` or `.sum()` that ends a program."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

from jaxsync._row_kinds import Kind, Layout, RowCount, Total


def without_padding(
    function: Callable[[], Any],
    totals: Sequence[Total | None],
    mask_of: Callable[[Layout, int], jax.Array],
    padded_over_real: jax.Array,
) -> Any:
    """Calls `function`, and computes again those of its results that are totals over rows.

    Args:
        function: Returns a pair, whose first part is a list of arrays.
        totals: What the survey found each of these arrays to be.
        mask_of: The real entries of an array, given its layout and its rank.
        padded_over_real: This device's rows over its real rows, which corrects a mean's divisor.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    jaxpr = traced.jaxpr
    makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
    steps: dict[Any, tuple[Total, Sequence[Kind]]] = {}  # operands before their results

    def trace_back(var: Any, total: Total) -> None:
        name, kinds = total.origin or ("", ())
        if isinstance(var, Literal) or var not in makers or makers[var].primitive.name != name:
            raise ValueError(
                f"{total.where} is computed differently for different numbers of rows, so padding "
                "cannot be taken out of it. Return one value per row, or use `jaxsync.batch_mean`."
            )
        for operand, kind in zip(makers[var].invars, kinds, strict=True):
            if isinstance(kind, Total) and (isinstance(operand, Literal) or operand not in steps):
                trace_back(operand, kind)
        steps[var] = total, kinds

    for var, total in zip(jaxpr.outvars, totals, strict=False):
        if total is not None:
            trace_back(var, total)

    operands = [a for var in steps for a in makers[var].invars if not isinstance(a, Literal)]
    outvars = [*jaxpr.outvars, *operands]
    results = jaxpr_as_fun(ClosedJaxpr(jaxpr.replace(outvars=outvars), traced.consts))()
    values = dict(zip(operands, results[len(jaxpr.outvars) :], strict=True))
    for var, (total, kinds) in steps.items():
        eqn = makers[var]
        args = [atom.val if isinstance(atom, Literal) else values[atom] for atom in eqn.invars]
        if total.summed is not None:
            args[0] = jnp.where(mask_of(total.summed, args[0].ndim), args[0], 0)
        values[var] = eqn.primitive.bind(*args, **eqn.params)
        if isinstance(kinds[-1], RowCount):
            values[var] = (values[var] * padded_over_real).astype(values[var].dtype)

    for position, total in enumerate(totals):
        if total is not None:
            results[position] = values[jaxpr.outvars[position]]
    return jax.tree.structure(shapes).unflatten(results[: len(jaxpr.outvars)])
