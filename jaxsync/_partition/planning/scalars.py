"""`DataParallel` returns a scalar once for each device, reduced over that device's rows alone.

`losses.mean()` is planned as a partial sum, an all-reduce, and a division by the batch size. For
each device's own mean, those steps are copied with `is_own` set. The interpreter then skips the
all-reduce, and divides by the device's rows.
"""

import dataclasses
from collections.abc import Iterable

from jaxsync._partition.planning.graph import COLLECTIVE_RESULT
from jaxsync._partition.planning.plan import Action, Plan, ShardedValue, Step


def with_own_scalars(plan: Plan, positions: Iterable[int], knows_numbers: bool) -> Plan:
    """Makes each of these outputs the device's own, if it is a plain reduction of row-wise values.

    Any other stays the whole batch's: one in which rows meet twice, or that uses `batch_mean` or a
    collective. `knows_numbers` says whether the constants that change with the batch size were
    found.
    """
    reduced = plan.downstream(lambda step: _is_number(step) or _joins_rows(step), _is_whole)
    mixed = plan.downstream(lambda step: any(map(_mixes, step.with_nested())))
    steps, outputs, done = list(plan.steps), list(plan.outputs), set[Step]()

    def own(sharded: ShardedValue) -> ShardedValue:
        return sharded._replace(is_own=sharded in reduced)

    def can_be_own(step: Step) -> bool:
        if step.action is Action.PARTIAL:
            is_batch = not any(layout and layout.length for layout in step.layouts)
            return _mixes(step) and is_batch and mixed.isdisjoint(step.inputs)
        if _is_number(step):
            return step.op.is_proportional and not step.bodies
        return not step.has_rows and not _mixes(step)

    for position in positions:
        behind = plan.upstream([outputs[position]], _is_whole)
        tail = [step for step in behind if not reduced.isdisjoint(step.outputs)]
        may_hide_number = not knows_numbers and any(step.name == "constant" for step in behind)
        if may_hide_number or not any(map(_joins_rows, tail)) or not all(map(can_be_own, tail)):
            continue
        for step in (step for step in tail if step not in done):
            inputs = step.inputs if step.has_rows else list(map(own, step.inputs))
            steps.append(
                dataclasses.replace(step, inputs=inputs, outputs=list(map(own, step.outputs)))
            )
        done.update(tail)
        outputs[position] = own(outputs[position])
    return dataclasses.replace(plan, steps=steps, outputs=outputs)


def _is_whole(step: Step) -> bool:
    return not step.has_rows


def _is_number(step: Step) -> bool:
    return any(
        inner.name == "constant" and inner.op.uses_batch_size for inner in step.with_nested()
    )


def _joins_rows(step: Step) -> bool:
    is_joined = any(sharded.layout is None for sharded in step.outputs)
    return step.has_rows and is_joined and step.action is not Action.STATISTICS


def _mixes(step: Step) -> bool:
    is_plain_total = step.action is Action.PARTIAL and step.name != "jaxsync_row_sum"
    is_collective = step.name == "name" and step.op.params["name"] == COLLECTIVE_RESULT
    return is_plain_total or is_collective or step.action is Action.ALL_GATHER
