"""Runs a plan from `_rows` on one device's share of the batch, inside `jax.pmap`.

It masks padding, completes reductions over the devices, gathers rows, and carries derivative rules
and random draws over from the whole batch. Micro-batches are one more way to share out the rows.
"""

from jaxsync._shares.fingerprints import fingerprint
from jaxsync._shares.interpreter import OnTotal, keep_total, replay
from jaxsync._shares.micro_batches import (
    RunningTotals,
    Schedule,
    Totals,
    empty_totals,
    schedule_parts,
)
from jaxsync._shares.share import Arrays, Share
