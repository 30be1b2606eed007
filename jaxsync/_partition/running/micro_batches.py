"""The gradient of a whole-batch loss, from one part of the batch at a time.

To a plan, a part is like one more group of devices. If the loss is a function of sums over rows,
each part's gradient is exact once the sums that it depends on are known. Those are found first, in
a pass from which the compiler removes all else. For a mean there are none. For a cross entropy
that ignores labels it is their count, which needs no forward pass.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsync._core import ALL_DEVICES, divide_or_zero
from jaxsync._partition.planning import Action, Held, Plan, Step
from jaxsync._partition.running.custom_rules import (
    abstract,
    differentiable_inputs,
    is_float,
    rule_function,
)

Totals = dict[int, jax.Array]  # by the place of their step in the plan

_LINEAR = {"add", "add_any", "sub", "neg", "convert_element_type", "reduce_sum", "jaxsync_row_sum"}
_LINEAR |= {"broadcast_in_dim", "reshape", "squeeze", "slice", "concatenate", "stack", "transpose"}
_COMBINE = {"reduce_max": jnp.maximum, "reduce_min": jnp.minimum}
_COMBINE |= {"reduce_or": jnp.logical_or, "reduce_and": jnp.logical_and}


class Schedule(NamedTuple):
    #: For each pass before the last, the totals that it finds.
    passes: Sequence[Collection[int]]
    #: The outputs that follow from totals or from the batch size, and are right at the last part.
    final_outputs: Collection[int]
    #: The outputs that follow from the batch-norm statistics of one part.
    statistics: Collection[int]


def schedule_parts(plan: Plan, trained: Sequence[Held], loss: Held) -> Schedule | Step:
    """How to run `plan` in parts, or the step that needs the whole batch at once."""
    has_gradient = plan.downstream(lambda _: False, _passes_gradient, inputs=trained)
    behind_loss = set(plan.upstream([loss], _passes_gradient))
    for step in plan.upstream(plan.outputs):
        is_differentiated = step in behind_loss and not has_gradient.isdisjoint(step.outputs)
        if _needs_all_rows(step, is_differentiated):
            return step

    totals_in: dict[Held, frozenset[int]] = {}
    levels: dict[int, int] = {}
    needed: set[int] = set()
    for place, step in enumerate(plan.steps):
        found = [totals_in.get(held, frozenset()) for held in step.inputs]
        behind = frozenset[int]().union(*found)
        varying = [held in has_gradient and step in behind_loss for held in step.inputs]
        if step.has_rows:
            # A gradient that returns from the rows to a total is complete only after every part.
            if any(
                v and t and not h.layout
                for v, t, h in zip(varying, found, step.inputs, strict=True)
            ):
                return step
            needed |= behind
        elif any(varying) and step.name in ("mul", "div"):
            needed |= found[0] if varying[1] else set()
            needed |= found[1] if varying[0] or step.name == "div" else set()
        elif any(varying) and step.name not in _LINEAR:
            needed |= behind
        if step.action is Action.TOTAL:
            levels[place] = 1 + max((levels[total] for total in behind), default=-1)
            behind = frozenset({place})
        if step.action is Action.STATISTICS:
            behind = frozenset()
        totals_in.update(dict.fromkeys(step.outputs, behind))

    passes = [
        {t for t in needed if levels[t] == level} for level in sorted({levels[t] for t in needed})
    ]
    final = plan.downstream(
        lambda step: (
            step.action is Action.TOTAL or any(op.uses_batch_size for op in step.op.with_nested())
        ),
        passes=lambda step: step.action is not Action.STATISTICS,
    )
    statistics = plan.downstream(
        lambda step: any(s.action is Action.STATISTICS for s in step.with_nested())
    )
    places = (
        {i for i, held in enumerate(plan.outputs) if held in found} for found in (final, statistics)
    )
    return Schedule(passes, *places)


def _passes_gradient(step: Step) -> bool:
    return step.name != "stop_gradient" and any(map(is_float, step.outputs))


def _needs_all_rows(step: Step, is_differentiated: bool) -> bool:
    for inner in step.with_nested():
        is_total = inner.action is Action.TOTAL
        if inner.action is Action.GATHER or (is_total and inner is not step):
            return True
        if is_total and inner.op.params.get("peers", ALL_DEVICES) != ALL_DEVICES:
            return True
        if is_differentiated and ((is_total and inner.name in _COMBINE) or _bends_a_sum(inner)):
            return True
    return False


def _bends_a_sum(step: Step) -> bool:
    """Whether a backward rule does anything but scale a gradient that is summed over the rows."""
    varied = differentiable_inputs(step) if step.name == "custom_vjp_call" else []
    if all(step.inputs[i].layout for i in varied):
        return False
    backward = rule_function(step, varied, "backward")

    def transposed(args: list[jax.Array], cotangents: list[jax.Array]) -> object:
        linear = jax.linear_transpose(lambda given: backward(args, given), cotangents)
        return linear([args[i] for i in varied])

    groups = step.inputs, filter(is_float, step.outputs)
    try:
        step.bodies[0].tracing(transposed, *([abstract(h.value) for h in g] for g in groups))
    except Exception:  # only a linear function has a transpose
        return True
    return False


def empty_totals(plan: Plan) -> Totals:
    totals = {place: step for place, step in enumerate(plan.steps) if step.action is Action.TOTAL}
    return {
        place: jnp.zeros_like(abstract(step.outputs[0].value)) for place, step in totals.items()
    }


class RunningTotals:
    """Replaces each total of a part with `rows` by that of the batch, or of the parts so far."""

    def __init__(
        self,
        plan: Plan,
        known: Totals,
        earlier: Totals,
        is_first: jax.Array,
        rows: jax.Array,
        batch_rows: jax.Array,
    ) -> None:
        self._places = {step: place for place, step in enumerate(plan.steps)}
        self._known, self._is_first, self._rows, self._batch_rows = (
            known,
            is_first,
            rows,
            batch_rows,
        )
        self.so_far = dict(earlier)

    def __call__(self, step: Step, own: jax.Array) -> jax.Array:
        place, fixed = self._places[step], lax.stop_gradient(own)
        joined = _COMBINE.get(step.name, jnp.add)(self.so_far[place], fixed)
        self.so_far[place] = jnp.where(self._is_first, fixed, joined)
        whole = self._known.get(place, self.so_far[place])
        if step.name in _COMBINE or not is_float(step.outputs[0]):
            return whole
        # The loss is weighted by the part's rows, but they owe the total all of its cotangent.
        change = (own - fixed) * self._batch_rows.astype(own.dtype)
        return whole + divide_or_zero(change, self._rows.astype(own.dtype))
