"""Code that passes values between particular devices, which no single device can stand for.

It is traced on one device's rows, and runs as written. Padding is then part of its arrays.
"""

import numpy as np

from jaxsync._core import MASK_NAME
from jaxsync._partition.planning.plan import Action, Plan, Step


def check_rows_fit(plan: Plan, counts: np.ndarray, knows_numbers: bool) -> None:
    """Raises unless such code gives a right result for these rows, by part and device.

    `knows_numbers` says whether the constants that change with the batch size were found.
    """
    steps = list(plan.all_steps())
    collective = next(step.op for step in steps if step.op.addresses_devices)
    if len(counts) > 1:
        raise ValueError(
            f"{collective.where()} addresses devices, so the function runs as written on each "
            "device's rows, and those cannot be cut into parts. Use `micro_batches=1`."
        )
    if counts.min() == counts.max():
        return
    # Plain reductions are masked here. Rows that enter a collective are for the code to mask.
    reads_mask = any(step.name == "name" and step.op.params["name"] == MASK_NAME for step in steps)
    sends_rows = any(step.op.is_collective and step.has_rows for step in steps)
    tainted = plan.downstream(lambda step: any(map(_counts_padding, step.with_nested())))
    if (sends_rows and not reads_mask) or not knows_numbers or not tainted.isdisjoint(plan.outputs):
        raise ValueError(
            f"{collective.where()} addresses devices, so the function runs as written on each "
            f"device's rows. But they have {counts[0].tolist()} rows, and the padding would enter "
            "its result. Use batches that the devices divide evenly (`drop_last=True`), or mask "
            "with `jaxsync.batch_mask()` and reduce with `jaxsync.batch_mean`. Or drop the "
            "collective: the function then sees the whole batch, of any size."
        )


def _counts_padding(step: Step) -> bool:
    is_unmasked = step.name in ("jaxsync_moments", "jaxsync_row_sum") and not step.has_rows
    return (
        step.op.uses_batch_size
        or step.action is Action.ALL_GATHER
        or (is_unmasked and bool(step.inputs[0].value.growing_axes))
    )
