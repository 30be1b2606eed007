"""Cuts the plan of a loss into stages, for micro-batches. `micro_batches.py` follows an example.

Stages with odd numbers run on one part of the batch at a time. Those between them run once, on all
rows, and hold whatever combines rows or has no rows.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

from flax import nnx

from jaxsync._parallel import DeviceCall
from jaxsync._partition import Action, Plan, ShardedValue, Step, has_additive_gradient

_COLLECTIVES = (Action.ALL_REDUCE, Action.ALL_GATHER)


def plan_stages(
    call: DeviceCall, trained: Collection[ShardedValue]
) -> tuple[list[Plan], dict[ShardedValue, ShardedValue]]:
    """The stages, and the state that each part hands to the next, as its new value by its old."""
    plan = call.program.plan
    statistics = plan.downstream(_takes_statistics, _has_no_rows)
    totals = plan.downstream(lambda step: step.action in _COLLECTIVES, _has_no_rows)
    # One part's statistics must not be combined with a sum over all parts, as they are in a
    # gradient penalty. Batch norm then sees the whole batch.
    cuts_batch_norm = statistics.isdisjoint(totals)
    eligible = {step for step in plan.steps if _keeps_parts_apart(step, cuts_batch_norm)}
    carried = _running_statistics(call, {step for step in eligible if _takes_statistics(step)})

    by_part, differing = set[Step](), set(carried)
    for step in plan.steps:
        if step in eligible and (step.has_rows or not differing.isdisjoint(step.inputs)):
            by_part.add(step)
            differing.update(step.outputs)
    return _stages(plan, *_stage_numbers(plan, by_part, trained)), carried


def _takes_statistics(step: Step) -> bool:
    return any(inner.action is Action.STATISTICS for inner in step.with_nested())


def _has_no_rows(step: Step) -> bool:
    return not step.has_rows


def _keeps_parts_apart(step: Step, cuts_batch_norm: bool) -> bool:
    return not step.op.has_effects and all(
        inner.action not in _COLLECTIVES
        and (cuts_batch_norm or inner.action is not Action.STATISTICS)
        and all(layout is None or layout.length is None for layout in inner.layouts)
        and has_additive_gradient(inner)
        for inner in step.with_nested()
    )


def _running_statistics(
    call: DeviceCall, norms: Collection[Step]
) -> dict[ShardedValue, ShardedValue]:
    """The state that follows from the statistics of `norms`, and the counters of those layers."""
    plan, slots, new = call.program.plan, call.program.trace.changed_slots, call.program.new_state
    # A loop or a `remat` with batch norm in it may hand back any other state too.
    surely = plan.downstream(lambda step: step in norms and not step.bodies, _has_no_rows)
    maybe = plan.downstream(lambda step: step in norms, _has_no_rows)
    from_batch = plan.downstream(lambda step: step.has_rows or step.op.uses_batch_size)
    layers = {call.slot(i).path[:-1] for i in slots if new[i] in maybe}

    def is_running(i: int) -> bool:
        is_counter = call.slot(i).path[:-1] in layers and new[i] not in from_batch
        return new[i] in surely or (
            call.slot(i).is_a(nnx.BatchStat) and (new[i] in maybe or is_counter)
        )

    return {plan.inputs[i]: new[i] for i in slots if is_running(i)}


def _stage_numbers(
    plan: Plan, by_part: Collection[Step], trained: Collection[ShardedValue]
) -> tuple[dict[Step, int], int]:
    """Chooses stages so that few arrays with rows pass between them, since those are kept whole.

    The network starts once all that needs no weights is known, such as a count of labels, and goes
    on as far as it can. All else waits until it is needed. Also gives the last stage's number.
    """
    from_weights = plan.downstream(inputs=trained)
    network = {step for step in by_part if step.has_rows and from_weights & set(step.outputs)}
    # State that a loop or a `remat` hands back must leave in the stage that read its old value.
    handed_back = plan.downstream(lambda step: step in network and bool(step.bodies), _has_no_rows)
    network |= {s for s in by_part if not s.has_rows and handed_back.issuperset(s.outputs)}

    def earliest(start: int) -> dict[Step, int]:
        numbers, ready = {}, defaultdict[ShardedValue, int](int)
        for step in plan.steps:
            number = max([start * (step in network), *(ready[value] for value in step.inputs)])
            numbers[step] = number + (number + (step in by_part)) % 2
            ready.update(dict.fromkeys(step.outputs, numbers[step]))
        return numbers

    known_early = (
        number
        for step, number in earliest(0).items()
        if step.outputs and from_weights.isdisjoint(step.outputs)
    )
    numbers = earliest(max(known_early, default=0))
    # The last stage is run twice, so it must have no effects.
    last = max((number + step.op.has_effects for step, number in numbers.items()), default=0)
    last += last % 2
    needed = defaultdict[ShardedValue, int](lambda: last)
    for step in reversed(plan.steps):
        if step not in network and not step.op.has_effects:
            number = min(needed[value] for value in step.outputs)
            numbers[step] = number - (number + (step in by_part)) % 2
        needed.update({value: min(needed[value], numbers[step]) for value in step.inputs})
    return numbers, last


def _stages(plan: Plan, numbers: Mapping[Step, int], last: int) -> list[Plan]:
    """The last one gives the outputs of `plan`."""
    groups = [[step for step in plan.steps if numbers[step] == n] for n in range(last + 1)]
    *stages, final = plan.pieces(groups)
    handed_on = (value for value in plan.outputs if value not in final.outputs)
    inputs = list(dict.fromkeys([*final.inputs, *handed_on]))
    return [*stages, Plan(plan.tracing, inputs, final.steps, plan.outputs)]
