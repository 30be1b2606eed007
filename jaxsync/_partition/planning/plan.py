"""What each device runs in place of the whole-batch program."""

import enum
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxsync._core import Tracing
from jaxsync._partition.planning.graph import Op, SymbolicArray
from jaxsync._partition.planning.layout import Layout


class ShardedValue(NamedTuple):
    """A value as a device holds it: the device's rows of it, or with no layout, all of it."""

    value: SymbolicArray
    layout: Layout | None = None
    #: Whether it is a reduction over this device's rows, which an `ALL_REDUCE` has yet to complete.
    is_partial: bool = False
    #: Whether it is computed as if this device's rows were the whole batch. See `scalars.py`.
    is_own: bool = False


class Action(enum.Enum):
    LOCAL = "computes its part of the results from its part of the operands"
    STATISTICS = "takes batch-norm statistics with the other devices"
    PARTIAL = "reduces its real rows to a partial result"
    ALL_REDUCE = "combines the partial results of all devices"
    ALL_GATHER = "collects the rows of all devices, without their padding"
    SLICE = "picks its own rows from a whole array"


_MOVES = (Action.ALL_REDUCE, Action.ALL_GATHER, Action.SLICE)


@dataclass(eq=False)
class Step:
    action: Action
    #: For a step that only moves data, the operation that needs it moved.
    op: Op
    inputs: Sequence[ShardedValue]
    outputs: Sequence[ShardedValue]
    bodies: Sequence["Plan"] = ()
    #: The passes of its derivative rule that have been planned so far.
    rules: dict[Hashable, "Plan"] = field(default_factory=dict, init=False)

    @property
    def name(self) -> str:
        return self.action.name if self.action in _MOVES else self.op.name

    @property
    def layouts(self) -> tuple[Layout | None, ...]:
        """Of each operand, and then of each result."""
        return tuple(sharded.layout for sharded in (*self.inputs, *self.outputs))

    @property
    def has_rows(self) -> bool:
        return any(self.layouts)

    def with_nested(self) -> Iterator["Step"]:
        yield self
        for body in self.bodies:
            yield from body.all_steps()


@dataclass(eq=False)
class Plan:
    tracing: Tracing
    inputs: Sequence[ShardedValue]
    steps: Sequence[Step]
    outputs: Sequence[ShardedValue]

    def all_steps(self) -> Iterator[Step]:
        for step in self.steps:
            yield from step.with_nested()

    def pieces(self, groups: Sequence[Sequence[Step]]) -> list["Plan"]:
        """A plan for each group of steps. It gives what later groups read, and the outputs."""
        pieces, needed = [], set(self.outputs)
        for steps in reversed(groups):
            made = dict.fromkeys(value for step in steps for value in step.outputs)
            inputs = {value: None for step in steps for value in step.inputs if value not in made}
            pieces.append(Plan(self.tracing, list(inputs), steps, [v for v in made if v in needed]))
            needed.update(inputs)
        return pieces[::-1]

    def upstream(
        self, results: Iterable[ShardedValue], passes: Callable[[Step], bool] = lambda _: True
    ) -> list[Step]:
        """The steps that `results` depend on, in order. The search ends where none `passes`."""
        needed, found = set(results), []
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs):
                found.append(step)
                needed.update(step.inputs if passes(step) else ())
        return found[::-1]

    def downstream(
        self,
        is_source: Callable[[Step], bool] = lambda _: False,
        passes: Callable[[Step], bool] = lambda _: True,
        inputs: Iterable[ShardedValue] = (),
    ) -> set[ShardedValue]:
        """All that depends on `inputs` or on a source, by way of steps that it `passes`."""
        reached = set(inputs)
        for step in self.steps:
            if is_source(step) or (passes(step) and not reached.isdisjoint(step.inputs)):
                reached.update(step.outputs)
        return reached
