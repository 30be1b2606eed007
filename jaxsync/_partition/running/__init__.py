"""Runs a plan from `_partition.planning` on one device's share of the batch, inside `jax.pmap`.

It masks padding, completes reductions over the devices, gathers rows, and carries derivative rules
and random draws over from the whole batch. Micro-batches are one more way to share out the rows.
"""

from jaxsync._partition.running.fingerprints import fingerprint
from jaxsync._partition.running.interpreter import OnTotal, keep_total, replay
from jaxsync._partition.running.micro_batches import (
    RunningTotals,
    Schedule,
    Totals,
    empty_totals,
    schedule_parts,
)
from jaxsync._partition.running.share import Arrays, Share
