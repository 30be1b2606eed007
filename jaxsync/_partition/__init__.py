"""Cuts a program that was traced on the whole batch among devices.

`planning` writes the plan, and `running` replays it on one device's rows.
"""

from jaxsync._partition.kernels import row_wise
from jaxsync._partition.planning import (
    BY_ROWS,
    CONVOLUTIONS,
    ELEMENTWISE,
    Action,
    JaxprGraph,
    Layout,
    Op,
    Plan,
    ShardedValue,
    Step,
    check_rows_fit,
    copy_scaling,
    inlined,
    is_same_constant,
    make_plan,
    note_changes,
    note_scaling,
    number_of,
    numbers_in,
    repeated_share,
    scan_counts,
    trace_graph,
    with_own_scalars,
)
from jaxsync._partition.running import (
    CUSTOM_RULES,
    Arrays,
    Share,
    checkpointed,
    fingerprint,
    has_additive_gradient,
    is_float,
    replay,
    trace_rule_ahead,
)
