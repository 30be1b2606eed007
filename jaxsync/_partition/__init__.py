"""Cuts a program that was traced on the whole batch among devices.

`planning` writes the plan, and `running` replays it on one device's rows.
"""

from jaxsync._partition.planning import (
    BY_ROWS,
    CONVOLUTIONS,
    ELEMENTWISE,
    Action,
    JaxprGraph,
    Layout,
    Plan,
    Step,
    Tracing,
    calls_collectives,
    copy_scaling,
    keeps_rows_apart,
    make_plan,
    needs_several_devices,
    note_changes,
    note_scaling,
    numbers_in,
    repeated_share,
    tolerates_padding,
    with_own_scalars,
)
from jaxsync._partition.running import (
    Arrays,
    OnTotal,
    RunningTotals,
    Schedule,
    Share,
    Totals,
    empty_totals,
    fingerprint,
    keep_total,
    replay,
    schedule_parts,
)
