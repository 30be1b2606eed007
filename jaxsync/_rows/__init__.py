"""Turns a program traced on the whole batch into the program of one device.

`graph` reads the trace, and `scaling` notes what grows with the batch. `rules` and `placement` say
along which axes a primitive may be cut, and `planner` uses them to write a `Plan`, which `replay`
runs under `jax.pmap`. docs/rows.md follows an example through these.
"""

from jaxsync._rows.fingerprints import fingerprint
from jaxsync._rows.graph import Graph
from jaxsync._rows.interpreter import OnTotal, keep_total, replay
from jaxsync._rows.layout import Layout
from jaxsync._rows.micro_batches import (
    RunningTotals,
    Schedule,
    Totals,
    empty_totals,
    schedule_parts,
)
from jaxsync._rows.per_device import (
    calls_collectives,
    keeps_rows_apart,
    needs_several_devices,
    tolerates_padding,
)
from jaxsync._rows.plan import Action, Plan, Step, Tracing
from jaxsync._rows.planner import BY_ROWS, make_plan
from jaxsync._rows.rules import CONVOLUTIONS
from jaxsync._rows.scalars import with_own_scalars
from jaxsync._rows.scaling import copy_scaling, note_scaling, numbers_in
from jaxsync._rows.share import Share
