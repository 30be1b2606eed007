"""Code that calls collectives is written for one device of several. This checks the rest of it.

Such code is traced on one device's rows, and runs as written if rows meet nowhere but in its own
collectives, in batch norm and in `batch_mean`. Otherwise, as when it ends in a plain `.sum()`, it
is traced for a single device that has the whole batch, and that program is spread like any other.
"""

from collections.abc import Sequence

from jaxsync._core import MASK_NAME
from jaxsync._partition.planning.graph import JaxprGraph
from jaxsync._partition.planning.plan import Action, Held, Plan, Step


def calls_collectives(graph: JaxprGraph) -> bool:
    return any(op.is_collective for op in graph.all_ops())


def needs_several_devices(graph: JaxprGraph) -> bool:
    """Whether it passes values between particular devices, which a single one cannot stand for."""
    return any(
        op.name in ("ppermute", "all_to_all") or op.params.get("axis_index_groups")
        for op in graph.all_ops()
        if op.is_collective
    )


def keeps_rows_apart(plan: Plan, results: Sequence[Held]) -> bool:
    """Whether whatever depends on the cut passes a collective before it reaches `results`."""
    local = plan.downstream(
        lambda step: any(map(_depends_on_the_cut, step.with_nested())),
        passes=lambda step: not step.op.is_collective or step.action is not Action.LOCAL,
    )
    has_backward_rule = any(step.name == "custom_vjp_call" for step in plan.all_steps())
    return local.isdisjoint(results) and not has_backward_rule


def tolerates_padding(plan: Plan) -> bool:
    """Plain reductions are masked here. Rows that enter a collective are for the code to mask."""
    steps = list(plan.all_steps())
    reads_mask = any(step.name == "name" and step.op.params["name"] == MASK_NAME for step in steps)
    counts_padding = plan.downstream(lambda step: any(map(_counts_padding, step.with_nested())))
    sends_rows = any(step.op.is_collective and step.has_rows for step in steps)
    return counts_padding.isdisjoint(plan.outputs) and (reads_mask or not sends_rows)


def _depends_on_the_cut(step: Step) -> bool:
    is_plain_total = step.action is Action.TOTAL and step.name != "jaxsync_row_sum"
    is_position = step.name == "iota" and bool(step.outputs[0].value.growing_axes)
    return is_plain_total or is_position or _counts_padding(step)


def _counts_padding(step: Step) -> bool:
    is_number = step.name == "constant" and step.op.uses_batch_size
    is_unmasked = step.name.startswith(("jaxsync_moments", "jaxsync_row_sum")) and not step.has_rows
    return (
        is_number
        or step.action is Action.GATHER
        or (is_unmasked and bool(step.inputs[0].value.growing_axes))
    )
