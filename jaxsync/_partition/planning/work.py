"""How much of a plan's arithmetic the devices divide among themselves."""

import math
from collections.abc import Iterator

from jaxsync._partition.planning.graph import Op
from jaxsync._partition.planning.plan import Plan, Step
from jaxsync._partition.planning.rules import CONVOLUTIONS, convolution_axes


def repeated_share(plan: Plan) -> float:
    """The share of the multiplications in products and convolutions that every device does."""
    work = list(_work(plan, 1))
    repeated = sum(count for step, count in work if not step.has_rows)
    return repeated and repeated / sum(count for _, count in work)


def _work(plan: Plan, turns: int) -> Iterator[tuple[Step, int]]:
    for step in plan.steps:
        if step.name in ("dot_general", *CONVOLUTIONS):
            yield step, turns * _multiplications(step.op)
        elif step.name == "jaxsync_row_wise":
            yield step, turns * step.op.params["multiplications"] * step.op.outputs[0].shape[0]
        for body in step.bodies:
            yield from _work(body, turns * (step.op.params["length"] if step.name == "scan" else 1))


def _multiplications(op: Op) -> int:
    if op.name == "dot_general":
        (summed, _), _ = op.params["dimension_numbers"]
        return op.outputs[0].aval.size * math.prod(op.inputs[0].shape[axis] for axis in summed)
    specs, order, _ = convolution_axes(op)
    arrays = dict(zip(order, (*op.inputs, *op.outputs), strict=True))
    return arrays["y"].aval.size * math.prod(arrays["w"].shape[axis] for axis in specs["w"][1:])
