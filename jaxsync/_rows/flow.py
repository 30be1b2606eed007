"""Follows the rows of a batch through a jaxpr."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxsync._core import AXIS
from jaxsync._rows.kinds import (
    Gathered,
    Global,
    Kind,
    Mixed,
    Never,
    RowCount,
    RowIndex,
    Rows,
    Total,
    row_axes,
)
from jaxsync._rows.rules import Step, common_run, result_kind, shape_of

#: Names given by `checkpoint_name` to what enters and leaves one of our own reductions over rows.
ENTERS = "jaxsync enters "
LEAVES = "jaxsync leaves "

_CALLS = {"checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat", "remat2"}


class RowFlow:
    """Finds the `Kind` of every result of a program that was traced with a prime number of rows.

    Args:
        rows: That prime.
        may_count_rows: Whether the program may use its device's number of rows as a number.
    """

    def __init__(self, rows: int, may_count_rows: bool) -> None:
        self.rows = rows
        self.may_count_rows = may_count_rows
        #: Every constant that is a single float.
        self.floats: set[str] = set()
        #: For each of our reductions, the kind and the shape of what entered it.
        self.entered: dict[int, tuple[Kind, tuple[int, ...]]] = {}

    def follow(self, program: Any, inputs: Sequence[Kind]) -> list[Kind]:
        jaxpr = getattr(program, "jaxpr", program)
        kinds = dict(zip(jaxpr.invars, inputs, strict=True))
        constants = map(self._constant, getattr(program, "consts", ()))
        kinds.update(zip(jaxpr.constvars, constants, strict=False))

        def read(atom: Any) -> Kind:
            return self._constant(atom.val) if isinstance(atom, Literal) else kinds.get(atom)

        for eqn in jaxpr.eqns:
            results = self._step(Step(eqn, [read(atom) for atom in eqn.invars], self.rows))
            kinds.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, value: Any) -> Kind:
        axes = row_axes(np.shape(value), self.rows)
        if isinstance(value, jax.core.Tracer) or (np.ndim(value) and not axes):
            return Mixed("an array from outside the batch has a row axis") if axes else None
        if jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.extended):
            return Rows(None) if axes else None
        array = np.asarray(value)
        if not axes:
            is_real = array.dtype.kind not in "bc"
            is_size = is_real and 0 < float(array) < 2**31
            if jnp.issubdtype(array.dtype, jnp.floating):
                self.floats.add(repr(float(array)))
            return RowCount() if is_size and float(array) % self.rows == 0 else None
        by_row = np.moveaxis(array, axes[0], -1)
        if len(axes) == 1 and (by_row == by_row[..., :1]).all():
            return Rows(None)
        if len(axes) == 1 and (by_row == np.arange(by_row.shape[-1])).all():
            return RowIndex(None)
        return Mixed(f"a constant of shape {array.shape} differs from row to row")

    def _step(self, step: Step) -> list[Kind]:
        eqn, kinds = step.eqn, list(step.kinds)
        if step.name == "jit":
            return [_through_jit(step, kind) for kind in self.follow(eqn.params["jaxpr"], kinds)]
        if step.name in _CALLS:
            inner = next(p for p in eqn.params.values() if hasattr(p, "eqns"))
            return self._follow_inner(inner, kinds)
        if control_flow := self._CONTROL_FLOW.get(step.name):
            return control_flow(self, step)
        if step.name == "name" and eqn.params["name"].startswith((ENTERS, LEAVES)):
            return [self._reduction(step)]
        if step.name == "select_n" and isinstance(kinds[0], Never):
            return [kinds[1]]
        if _is_collective(step) and any(kinds):
            return [Gathered()] * len(eqn.outvars)
        if gathered := [kind for kind in kinds if isinstance(kind, Gathered)]:
            divided = step.name == "div" and isinstance(kinds[1], RowCount)
            divided = divided or any(kind.divided_by_row_count for kind in gathered)
            return [Gathered(divided)] * len(eqn.outvars)
        if mixed := [kind for kind in kinds if isinstance(kind, Mixed)]:
            return [mixed[0]] * len(eqn.outvars)
        if self.may_count_rows and not any(isinstance(kind, Total | Global) for kind in kinds):
            kinds = [None if isinstance(kind, RowCount) else kind for kind in kinds]
            step = dataclasses.replace(step, kinds=kinds)
        return [result_kind(step, shape_of(var)) for var in eqn.outvars]

    def _follow_inner(self, program: Any, inputs: Sequence[Kind]) -> list[Kind]:
        """For code that `_row_totals` cannot reach into."""
        return [
            Mixed(f"{kind.where} covers one device's rows, inside a loop, a branch or a rule")
            if isinstance(kind, Total)
            else kind
            for kind in self.follow(program, inputs)
        ]

    def _reduction(self, step: Step) -> Kind:
        marker, kind = step.eqn.params["name"], step.kinds[0]
        number = int(marker.rpartition(" ")[2])
        if marker.startswith(LEAVES):
            entered = self.entered[number][0]
            if isinstance(entered, Gathered | Mixed):
                return entered if isinstance(entered, Mixed) else Gathered()
            return Rows(None) if row_axes(step.shape(0), self.rows) else Global()
        if isinstance(kind, Total | RowIndex | Never):
            kind = step.mixed("reduces a value that depends on the split")
        if number in self.entered:  # a jitted function, traced once and called again
            kind = _join(step, self.entered[number][0], kind)
        self.entered[number] = kind, step.shape(0)
        return None

    def _cond(self, step: Step) -> list[Kind]:
        choice, *operands = step.kinds
        results = [self._follow_inner(branch, operands) for branch in step.eqn.params["branches"]]
        return [
            _join(step, _as_condition(step, choice), *kinds) for kinds in zip(*results, strict=True)
        ]

    def _scan(self, step: Step) -> list[Kind]:
        body = step.eqn.params["jaxpr"]
        # Only the scanned operands and the stacked results have an axis that the body lacks.
        scanned = _count_longer(step.eqn.invars, body.jaxpr.invars)
        carried = len(step.eqn.outvars) - _count_longer(step.eqn.outvars, body.jaxpr.outvars)
        end = len(step.kinds) - scanned
        fixed, carry, xs = (
            step.kinds[: end - carried],
            step.kinds[end - carried : end],
            step.kinds[end:],
        )
        if row_axes((step.eqn.params["length"],), self.rows):
            return self._scan_over_rows(step, body, carried, scanned)

        def iterate(carry: list[Kind]) -> list[Kind]:
            return self._follow_inner(body, [*fixed, *carry, *xs])

        settled = _settle(step, carry, lambda carry: iterate(carry)[:carried])
        return [*settled, *iterate(settled)[carried:]]

    def _scan_over_rows(self, step: Step, body: Any, carried: int, scanned: int) -> list[Kind]:
        """`lax.map`: right as long as nothing is handed from one row to the next."""
        fixed, xs = step.kinds[: len(step.kinds) - scanned], step.kinds[len(step.kinds) - scanned :]
        by_row = all(type(kind) is Rows for kind in xs) and common_run(xs)
        if not by_row or carried or any(fixed) or any(self.follow(body, [None] * len(step.kinds))):
            return [_join(step, step.mixed("loops over the rows"), *step.kinds)] * len(
                step.eqn.outvars
            )
        return [by_row] * len(step.eqn.outvars)

    def _while(self, step: Step) -> list[Kind]:
        params = step.eqn.params
        split, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        fixed = step.kinds[split:start]
        carry = _settle(
            step,
            step.kinds[start:],
            lambda carry: self._follow_inner(params["body_jaxpr"], [*fixed, *carry]),
        )
        (go_on,) = self.follow(params["cond_jaxpr"], [*step.kinds[:split], *carry])
        return [_join(step, _as_condition(step, go_on), kind) for kind in carry]

    _CONTROL_FLOW: ClassVar = {"cond": _cond, "scan": _scan, "while": _while}


def _through_jit(step: Step, kind: Kind) -> Kind:
    if not isinstance(kind, Total):
        return kind
    return dataclasses.replace(
        kind, primitive=step.name, operands=tuple(step.kinds), reduced=None, inner=kind
    )


def _is_collective(step: Step) -> bool:
    names = step.eqn.params.get("axis_name", step.eqn.params.get("axes", ()))
    return AXIS in (names if isinstance(names, tuple) else (names,))


def _count_longer(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(len(shape_of(a)) > len(shape_of(b)) for a, b in zip(outer, inner, strict=True))


def _as_condition(step: Step, kind: Kind) -> Kind:
    if isinstance(kind, Total | RowCount):
        return step.mixed("decides by the rows of one device only")
    return kind if isinstance(kind, Mixed | Gathered) else None


def _settle(
    step: Step, carry: Sequence[Kind], iterate: Callable[[list[Kind]], list[Kind]]
) -> list[Kind]:
    """The kinds of a loop's carry after any number of rounds. Joining only ever moves upwards."""
    settled = [_join(step, kind) for kind in carry]
    while True:
        joined = [_join(step, *kinds) for kinds in zip(settled, iterate(settled), strict=True)]
        if joined == settled:
            return settled
        settled = joined


def _join(step: Step, *kinds: Kind) -> Kind:
    """The kind of a value that may be any of these."""
    if gathered := [kind for kind in kinds if isinstance(kind, Gathered)]:
        return Gathered(any(kind.divided_by_row_count for kind in gathered))
    for kind in kinds:
        if isinstance(kind, Mixed):
            return kind
    if not any(kinds):
        return Global() if Global() in kinds else None
    if all(type(kind) is Rows or not kind for kind in kinds) and (rows := common_run(kinds)):
        return rows
    return step.mixed("carries a value that depends on the split")
