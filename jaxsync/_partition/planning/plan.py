"""What each device runs in place of the whole-batch program."""

import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax.extend.core import ClosedJaxpr

from jaxsync._core import AXIS, tracing_parallel_call
from jaxsync._partition.planning.graph import Op, SymbolicArray
from jaxsync._partition.planning.layout import Layout


class Tracing(NamedTuple):
    """How a program was traced."""

    rows: int
    devices: int
    #: Whether `rows` are one device's, because the code calls collectives of its own.
    is_per_device: bool = False

    def __call__(self, function: Callable[..., object], *args: object) -> ClosedJaxpr:
        with tracing_parallel_call(self.rows, self.is_per_device):
            return jax.make_jaxpr(function, axis_env=[(AXIS, self.devices)])(*args)


class Held(NamedTuple):
    """A value as a device holds it: the device's rows of it, or with no layout, all of it."""

    value: SymbolicArray
    layout: Layout | None = None
    #: Whether it is computed from this device's rows alone. See `scalars.py`.
    is_own: bool = False


class Action(enum.Enum):
    LOCAL = "computes its part of the results from its part of the operands"
    TOTAL = "reduces its real rows, and combines the result with those of the other devices"
    STATISTICS = "takes batch-norm statistics with the other devices"
    GATHER = "collects the rows of all devices, without their padding"
    TAKE = "picks its own rows from a whole array"


@dataclass(eq=False)
class Step:
    action: Action
    #: For `GATHER` and `TAKE`, the operation that needs the rows moved.
    op: Op
    inputs: Sequence[Held]
    outputs: Sequence[Held]
    bodies: Sequence["Plan"] = ()

    @property
    def name(self) -> str:
        return self.action.name if self.action in (Action.GATHER, Action.TAKE) else self.op.name

    @property
    def has_rows(self) -> bool:
        return any(held.layout for held in (*self.inputs, *self.outputs))

    def with_nested(self) -> Iterator["Step"]:
        yield self
        for body in self.bodies:
            yield from body.all_steps()


@dataclass(eq=False)
class Plan:
    tracing: Tracing
    inputs: Sequence[Held]
    steps: Sequence[Step]
    outputs: Sequence[Held]

    def all_steps(self) -> Iterator[Step]:
        for step in self.steps:
            yield from step.with_nested()

    def upstream(
        self, results: Iterable[Held], enters: Callable[[Step], bool] = lambda _: True
    ) -> list[Step]:
        """The steps that `results` depend on, in order, going past those only that it `enters`."""
        needed, found = set(results), []
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs):
                found.append(step)
                needed.update(step.inputs if enters(step) else ())
        return found[::-1]

    def downstream(
        self,
        is_source: Callable[[Step], bool],
        passes: Callable[[Step], bool] = lambda _: True,
        inputs: Iterable[Held] = (),
    ) -> set[Held]:
        """All that depends on `inputs` or on a source, by way of steps that it `passes`."""
        reached = set(inputs)
        for step in self.steps:
            if is_source(step) or (passes(step) and not reached.isdisjoint(step.inputs)):
                reached.update(step.outputs)
        return reached
