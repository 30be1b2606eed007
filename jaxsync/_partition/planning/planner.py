"""Decides, operation by operation, which arrays stay sharded among the devices.

An operation runs on each device's own rows if `rules.py` allows that for an operand that has rows.
Otherwise its operands are gathered, and every device computes it whole. Both are right for any
program, so the choices made here affect only speed.

Take `(x @ w * x[::-1]).sum()`, where `x` has its rows along axis 0 and `w` is whole:

    operation       its rule for axis 0             steps
    a = x @ w       the result keeps it             LOCAL, and `a` has rows
    b = x[::-1]     none, since it reverses it      ALL_GATHER `x`; LOCAL, and `b` is whole
    c = a * b       all three arrays share it       SLICE `b` to own rows; LOCAL, and `c` has rows
    d = c.sum()     the result lacks it             PARTIAL; ALL_REDUCE, and `d` is whole

Cheap operations without rows among their operands are *deferred*. A dropout mask starts from a key
alone, and only the product that reads it shows which of its axes holds the rows. It is computed
then, and each device draws only its own part.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxsync._core import Tracing
from jaxsync._partition.planning.control_flow import place_with_bodies
from jaxsync._partition.planning.graph import CONSTANT, RETURN, JaxprGraph, Op, SymbolicArray
from jaxsync._partition.planning.layout import Layout
from jaxsync._partition.planning.placement import Placement, placements
from jaxsync._partition.planning.plan import Action, Plan, ShardedValue, Step
from jaxsync._partition.planning.rules import CONVOLUTIONS, ELEMENTWISE, links

_DEFERRED = ELEMENTWISE | {"broadcast_in_dim", "iota", "empty", "random_bits", "random_split"}
_DEFERRED |= {"random_seed", "random_fold_in", "bitcast_convert_type", "reshape", "transpose"}
#: A deferred chain is planned by recursion, which this bounds.
_LONGEST_DEFERRED_CHAIN = 50
#: For these it pays to shard an array again after it was gathered.
_COSTLY = CONVOLUTIONS | {"dot_general", "jaxsync_moments", "jaxsync_row_sum"}

#: In `wanted`: sharded along whichever axis has the rows of the batch, or whole if none has.
BY_ROWS = Layout(axis=-1)


def make_plan(
    tracing: Tracing,
    graph: JaxprGraph,
    layouts: Sequence[Layout | None],
    wanted: Mapping[int, Layout | None],
) -> Plan:
    """`layouts` are those of the inputs, and `wanted` those that outputs must have, by position."""
    inputs = [
        ShardedValue(value, layout) for value, layout in zip(graph.inputs, layouts, strict=True)
    ]
    planner = _Planner(tracing, inputs)
    for op in graph.ops:
        planner.add(op)
    reader = Op(RETURN, {}, graph.outputs)
    outputs = []
    for position, value in enumerate(graph.outputs):
        layout = wanted.get(position, planner.likely_layout(value))
        layout = planner.batch_layout(value) if layout is BY_ROWS else layout
        outputs.append(planner.place(value, layout, reader))
    return Plan(tracing, inputs, planner.steps, outputs)


class _Planner:
    def __init__(self, tracing: Tracing, inputs: Sequence[ShardedValue]) -> None:
        self.steps: list[Step] = []
        self._tracing = tracing
        self._available = set(inputs)
        #: Without notes from `scaling`, only its length shows that a gathered array still has rows.
        self._guesses = not any(sharded.value.growing_axes for sharded in inputs)
        #: The layout in which each value was first computed.
        self._home = {sharded.value: sharded.layout for sharded in inputs}
        #: The values not computed yet, with the length of the chain of such values behind each.
        self._deferred: dict[SymbolicArray, int] = {}
        #: The whole values that were computed from gathered rows.
        self._gathered: set[SymbolicArray] = set()

    def add(self, op: Op) -> None:
        """Defers `op`, or adds its step, after those that bring its operands into place."""
        if op.name == "jaxsync_weights_lead":
            op = self._whether_weights_lead(op)
        has_rows = any(map(self._home.get, op.inputs))
        chain = 1 + max((self._deferred.get(value, 0) for value in op.inputs), default=0)
        if (
            op.name in _DEFERRED
            and op.outputs[0].ndim
            and not has_rows
            and chain < _LONGEST_DEFERRED_CHAIN
        ):
            self._deferred[op.outputs[0]] = chain
            placement: Placement = ()
        else:
            placement, bodies = self._choose(op)
            self._emit(op, placement, bodies)
            self._home.update(zip(op.outputs, placement[len(op.inputs) :], strict=True))
        reads_gathered = has_rows or not self._gathered.isdisjoint(op.inputs)
        if op.is_collective or (reads_gathered and not any(placement)):
            self._gathered.update(op.outputs)

    def place(self, value: SymbolicArray, layout: Layout | None, reader: Op) -> ShardedValue:
        """Adds the steps that make `value` available in `layout`."""
        sharded = ShardedValue(value, layout)
        if sharded in self._available:
            return sharded
        if (op := value.producer) is not None and value in self._deferred:
            whole = (None,) * (len(op.inputs) + 1)
            if placement := next(placements(op, len(op.inputs), layout), ()) if layout else whole:
                self._emit(op, placement)
                return sharded
        source = (
            self.place(value, None, reader) if layout else ShardedValue(value, self._home[value])
        )
        action = Action.SLICE if layout else Action.ALL_GATHER
        self.steps.append(Step(action, reader, [source], [sharded]))
        self._available.add(sharded)
        return sharded

    def likely_layout(self, value: SymbolicArray) -> Layout | None:
        """Its own, or one along an axis that grows with the batch. A gathered value stays whole."""
        if value in self._gathered:
            return self._home.get(value)
        return self._home.get(value) or next(self._growing_layouts(value), None)

    def batch_layout(self, value: SymbolicArray) -> Layout | None:
        """Where it has the rows of the batch itself, if anywhere."""
        home = self._home.get(value)
        if home and home.length is None and home.axis in (value.growing_axes or [home.axis]):
            return home
        return next(self._growing_layouts(value), None)

    def _whether_weights_lead(self, op: Op) -> Op:
        """Answers `weights_lead_p` of `_core/sums.py`, as a constant."""
        values, weights = map(self.batch_layout, op.inputs)
        leads = bool(weights) == bool(values and values.axis < op.inputs[1].ndim)
        return Op(CONSTANT, {"value": np.bool_(leads)}, [], op.outputs)

    def _choose(self, op: Op) -> tuple[Placement, Sequence[Plan]]:
        """The placement that moves the least data, and the plans of the bodies of `op`."""
        options = [
            placement
            for position, value in enumerate(op.inputs)
            if (layout := self._home.get(value))
            for placement in placements(op, position, layout)
        ]
        if options:
            return min(options, key=functools.partial(self._entries_sent, op)), ()
        if op.bodies:
            plan = functools.partial(make_plan, self._tracing)
            return place_with_bodies(op, self._present_layouts(op.inputs), plan)
        whole = (None,) * (len(op.inputs) + len(op.outputs))
        if op.is_collective:  # each device passes its own rows
            return (*self._present_layouts(op.inputs), *whole[len(op.inputs) :]), ()
        return next(self._fresh_cuts(op), whole), ()

    def _present_layouts(self, values: Sequence[SymbolicArray]) -> list[Layout | None]:
        """A deferred value, such as a loop's first state, follows another of the same shape."""
        by_shape = {value.shape: self._home[value] for value in values if self._home.get(value)}
        return [
            (value in self._deferred and by_shape.get(value.shape)) or self.likely_layout(value)
            for value in values
        ]

    def _fresh_cuts(self, op: Op) -> Iterator[Placement]:
        """Ways to cut an operation on whole arrays, such as noise, or rows that were gathered."""
        for position, value in enumerate(op.inputs):
            if self._home.get(value):
                continue
            if value not in self._gathered:
                for layout in self._growing_layouts(value):
                    yield from placements(op, position, layout)
            elif op.name in _COSTLY and not self._tracing.as_written:
                layouts = [*self._growing_layouts(value)]
                if position == 0 and op.name != "jaxsync_row_sum":
                    axes = (link[0] for link in links(op) if link[0] is not None)
                    layouts += [Layout(axis, length=value.shape[axis]) for axis in axes][:1]
                for layout in layouts:
                    cuts = placements(op, position, layout)
                    yield from (cut for cut in cuts if cut[-1] or op.name != "dot_general")

    def _growing_layouts(self, value: SymbolicArray) -> Iterator[Layout]:
        axes = value.growing_axes
        if self._guesses and value in self._gathered and value.shape[:1] == (self._tracing.rows,):
            axes = axes or (0,)
        for axis in axes:
            run, rest = divmod(value.shape[axis], self._tracing.rows)
            if run and not rest:
                yield Layout(axis, run=run)

    def _entries_sent(self, op: Op, placement: Placement) -> int:
        pairs = zip(op.inputs, placement, strict=False)
        moved = [value for value, layout in pairs if self._home.get(value) not in (None, layout)]
        return sum(value.aval.size for value in moved + op.outputs * (placement[-1] is None))

    def _emit(self, op: Op, placement: Placement, bodies: Sequence[Plan] = ()) -> None:
        inputs = [
            self.place(v, layout, op) for v, layout in zip(op.inputs, placement, strict=False)
        ]
        outputs = list(map(ShardedValue, op.outputs, placement[len(inputs) :]))
        self._available.update(outputs)
        if (action := _action(op, placement)) is Action.PARTIAL:
            partial = [outputs[0]._replace(is_partial=True)]
            self.steps.append(Step(action, op, inputs, partial))
            action, inputs = Action.ALL_REDUCE, partial
        self.steps.append(Step(action, op, inputs, outputs, bodies))


def _action(op: Op, placement: Placement) -> Action:
    first = next((layout for layout in placement if layout), None)
    if first is None or op.bodies or op.is_collective:
        return Action.LOCAL
    if op.name == "jaxsync_moments" or op.params.get("spread"):
        return Action.STATISTICS if first.axis in op.params["axes"] else Action.LOCAL
    return Action.LOCAL if placement[-1] else Action.PARTIAL
