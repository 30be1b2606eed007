"""Plans how a program that was traced on the whole batch is cut among devices.

`graph` reads the trace, and `scaling` notes what grows with the batch. `rules` and `placement` say
along which axes a primitive may be cut, and `planner` uses them to write a `Plan`. Nothing here
computes on arrays: `_partition.running` runs the plan. docs/rows.md follows an example.
"""

from jaxsync._partition.planning.control_flow import solve_operands
from jaxsync._partition.planning.device_code import check_rows_fit
from jaxsync._partition.planning.graph import JaxprGraph, Op, SymbolicArray, inlined, trace_graph
from jaxsync._partition.planning.indexing import indexed_axes, is_zero
from jaxsync._partition.planning.layout import Layout
from jaxsync._partition.planning.placement import resized_params
from jaxsync._partition.planning.plan import Action, Plan, ShardedValue, Step
from jaxsync._partition.planning.planner import BY_ROWS, make_plan
from jaxsync._partition.planning.rules import (
    CONVOLUTIONS,
    ELEMENTWISE,
    is_listed,
    is_threefry,
    scan_counts,
)
from jaxsync._partition.planning.scalars import with_own_scalars
from jaxsync._partition.planning.scaling import (
    copy_scaling,
    is_same_constant,
    note_changes,
    note_scaling,
    number_of,
    numbers_in,
)
from jaxsync._partition.planning.work import repeated_share
