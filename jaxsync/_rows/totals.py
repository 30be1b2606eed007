"""Makes a plain `.mean()`, `.sum()` or `.max()` that ends a program cover the right rows.

As traced it covers one device's rows with their padding. The equations from it to the program's
result are computed again, over the real rows of that device or of all.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jaxsync._core import AXIS, evaluate
from jaxsync._rows.kinds import Layout, RowCount, Total


@dataclass(frozen=True, eq=False)
class Coverage:
    """The rows that a total should cover."""

    rows: int  # as traced
    real_rows: jax.Array
    mask_for: Callable[[Layout, int], jax.Array]  # takes an array's layout and rank
    all_devices: bool


Wanted = Mapping[int, tuple[Total, Coverage]]


def with_corrected_totals(function: Callable[[], Any], wanted: Wanted) -> Any:
    """Calls `function`, and corrects the leaves of its result that are `wanted`, by position."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), _corrected(traced, [], wanted))


def _corrected(traced: Any, arguments: Sequence[Any], wanted: Wanted) -> list[Any]:
    jaxpr = traced.jaxpr
    makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
    given = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *arguments], strict=True))
    steps: dict[tuple[Any, Coverage], Total] = {}  # operands before their results

    def trace_back(var: Any, total: Total, coverage: Coverage) -> None:
        if not isinstance(var, Literal) and (var in given or (var, coverage) in steps):
            return
        eqn = None if isinstance(var, Literal) else makers.get(var)
        if eqn is not None and total.inner is not None:
            # A jitted function takes the masks that it closes over as extra first operands.
            extra = (None,) * (len(eqn.invars) - len(total.operands))
            total = replace(total, operands=(*extra, *total.operands)[-len(eqn.invars) :])
        expected = total.primitive, len(total.operands)
        if eqn is None or (eqn.primitive.name, len(eqn.invars)) != expected:
            raise ValueError(
                f"{total.where} is computed differently for different numbers of rows, so it "
                "cannot be split. Return one value per row, or use `jaxsync.batch_mean`."
            )
        for operand, kind in zip(eqn.invars, total.operands, strict=True):
            if isinstance(kind, Total):
                trace_back(operand, kind, coverage)
        steps[var, coverage] = total

    for position, (total, coverage) in wanted.items():
        trace_back(jaxpr.outvars[position], total, coverage)
    atoms = [*jaxpr.outvars, *(atom for var, _ in steps for atom in makers[var].invars)]
    as_traced = dict(zip(map(id, atoms), evaluate(jaxpr, jaxpr.eqns, given, atoms), strict=True))
    corrected: dict[tuple[int, Coverage], Any] = {}

    def read(atom: Any, coverage: Coverage) -> Any:
        return corrected.get((id(atom), coverage), as_traced[id(atom)])

    for (var, coverage), total in steps.items():
        eqn = makers[var]
        operands = [read(atom, coverage) for atom in eqn.invars]
        corrected[id(var), coverage] = _again(
            eqn, eqn.outvars.index(var), operands, total, coverage
        )
    return [
        read(atom, wanted[position][1]) if position in wanted else as_traced[id(atom)]
        for position, atom in enumerate(jaxpr.outvars)
    ]


def _again(
    eqn: JaxprEqn, result: int, operands: list[Any], total: Total, coverage: Coverage
) -> Any:
    if total.inner is not None:
        return _corrected(eqn.params["jaxpr"], operands, {result: (total.inner, coverage)})[result]
    if total.reduced is not None:
        return _reduce(total.primitive, operands[0], eqn.params["axes"], total.reduced, coverage)
    for position, kind in enumerate(total.operands):
        if isinstance(kind, RowCount):
            count = jnp.asarray(operands[position], eqn.invars[position].aval.dtype)  # type: ignore[attr-defined]
            operands[position] = count // coverage.rows * coverage.real_rows.astype(count.dtype)
    results = eqn.primitive.bind(*operands, **eqn.params)
    return results[result] if eqn.primitive.multiple_results else results


def _reduce(
    name: str, x: jax.Array, axes: Sequence[int], layout: Layout, coverage: Coverage
) -> Any:
    real = coverage.mask_for(layout, x.ndim)
    if name == "reduce_sum":
        own = lax.reduce_sum(jnp.where(real, x, jnp.zeros((), x.dtype)), axes)
        return lax.psum(own, AXIS) if coverage.all_devices else own
    reduce = getattr(lax, name)
    identity = reduce(jnp.zeros(0, x.dtype), (0,)) if x.dtype == bool else _extreme(name, x.dtype)
    own = reduce(jnp.where(real, x, identity), axes)
    return reduce(lax.all_gather(own, AXIS), (0,)) if coverage.all_devices else own


def _extreme(name: str, dtype: Any) -> jax.Array:
    is_float = jnp.issubdtype(dtype, jnp.floating)
    lowest, highest = (
        (-jnp.inf, jnp.inf) if is_float else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    )
    return jnp.array(lowest if name == "reduce_max" else highest, dtype)
