"""Plans loops, branches and other primitives with inner programs."""

from collections.abc import Callable, Mapping, Sequence

from jaxsync._partition.planning.graph import JaxprGraph, Op
from jaxsync._partition.planning.layout import Layout
from jaxsync._partition.planning.placement import Placement
from jaxsync._partition.planning.plan import Action, Plan
from jaxsync._partition.planning.rules import scan_counts

_Layouts = Sequence[Layout | None]
_MakePlan = Callable[[JaxprGraph, _Layouts, Mapping[int, Layout | None]], Plan]
_Placed = tuple[Placement, list[Plan]]


def place_with_bodies(op: Op, layouts: _Layouts, plan: _MakePlan) -> _Placed:
    """The placement of `op` for operands that come in `layouts`, and a plan for each body."""
    return _PLACE.get(op.name, _place_call)(op, list(layouts), plan)


def _results(plan: Plan) -> list[Layout | None]:
    return [sharded.layout for sharded in plan.outputs]


def _place_call(op: Op, layouts: list[Layout | None], plan: _MakePlan) -> _Placed:
    body = plan(op.bodies[0], layouts, {})
    return (*layouts, *_results(body)), [body]


def _place_cond(op: Op, layouts: list[Layout | None], plan: _MakePlan) -> _Placed:
    found = zip(*(_results(plan(branch, layouts[1:], {})) for branch in op.bodies), strict=True)
    wanted = {i: next(filter(None, options), None) for i, options in enumerate(found)}
    branches = [plan(branch, layouts[1:], wanted) for branch in op.bodies]
    return (None, *layouts[1:], *wanted.values()), branches


def _plan_loop(
    body: JaxprGraph, fixed: _Layouts, carry: _Layouts, scanned: _Layouts, plan: _MakePlan
) -> tuple[list[Layout | None], Plan]:
    """A carried value that starts whole is cut as soon as one round gives it rows."""
    while True:
        wanted = {i: layout for i, layout in enumerate(carry) if layout}
        planned = plan(body, [*fixed, *carry, *scanned], wanted)
        if (after := _results(planned)[: len(carry)]) == list(carry):
            return after, planned
        carry = after


def _shifted(layout: Layout | None, by: int) -> Layout | None:
    return layout and layout.at(layout.axis + by)


def _place_scan(op: Op, layouts: list[Layout | None], plan: _MakePlan) -> _Placed:
    fixed, carried, _ = scan_counts(op)
    # A loop over the rows themselves needs all of them.
    scanned = [layout if layout and layout.axis else None for layout in layouts[fixed + carried :]]
    slices = [_shifted(layout, -1) for layout in scanned]
    carry, body = _plan_loop(
        op.bodies[0], layouts[:fixed], layouts[fixed : fixed + carried], slices, plan
    )
    stacked = [_shifted(layout, 1) for layout in _results(body)[carried:]]
    return (*layouts[:fixed], *carry, *scanned, *carry, *stacked), [body]


def _place_while(op: Op, layouts: list[Layout | None], plan: _MakePlan) -> _Placed:
    test, body = op.bodies
    split, start = op.params["cond_nconsts"], len(layouts) - len(op.outputs)
    carry, planned = _plan_loop(body, layouts[split:start], layouts[start:], [], plan)
    return (*layouts[:start], *carry, *carry), [
        plan(test, [*layouts[:split], *carry], {0: None}),
        planned,
    ]


def solve_operands(op: Op) -> tuple[list[slice], slice]:
    """Where the constants of each body are among the operands, and where the right-hand side."""
    spans, start = [], 0
    for body, count in zip(op.params["jaxprs"], op.params["const_lengths"], strict=True):
        spans += [] if body is None else [slice(start, start + count)]
        start += count
    return spans, slice(start, None)


def _place_solve(op: Op, layouts: list[Layout | None], plan: _MakePlan) -> _Placed:
    """Only independent systems are cut, since JAX transposes the bodies as if each were whole."""
    spans, rhs = solve_operands(op)
    results = [*layouts[rhs], *[None] * (len(op.outputs) - len(layouts[rhs]))]
    pairs = zip(op.bodies, spans, strict=True)
    bodies = [
        plan(body, layouts[span] + layouts[rhs], dict(enumerate(results))) for body, span in pairs
    ]
    steps = (step for body in bodies for step in body.all_steps())
    if all(layouts[rhs]) and all(step.action is Action.LOCAL for step in steps):
        return (*layouts, *results), bodies
    return (None,) * (len(op.inputs) + len(op.outputs)), []


_PLACE = {
    "cond": _place_cond,
    "scan": _place_scan,
    "while": _place_while,
    "custom_linear_solve": _place_solve,
}
