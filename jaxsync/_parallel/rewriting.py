"""Traces a user's function on a batch of one size, and rewrites it for the devices."""

import enum
import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxsync import _partition
from jaxsync._batch import RowArray
from jaxsync._core import ALL_DEVICES, AXIS
from jaxsync._parallel.forward import Forward, Outcome, OutputForm
from jaxsync._partition import (
    Action,
    JaxprGraph,
    Layout,
    Plan,
    Schedule,
    Step,
    Tracing,
    fingerprint,
    schedule_parts,
)


class Perspective(enum.Enum):
    """What the user's function is given. `per_device.py` says when the last two apply."""

    WHOLE_BATCH = "the whole batch"
    ONE_OF_SEVERAL = "one device's rows, with collectives over all devices"
    ONLY_DEVICE = "the whole batch, with collectives over a single device"


@dataclass(frozen=True)
class Trace:
    """The graph takes the model's arrays, the batch's and a key. It returns outputs, then state."""

    forward: Forward
    tracing: Tracing
    graph: JaxprGraph
    form: OutputForm
    changed_slots: tuple[int, ...]

    @classmethod
    def of(cls, forward: Forward, rows: int, devices: int, view: Perspective) -> "Trace":
        outcomes: list[Outcome] = []

        def run(state: list[jax.Array], arrays: list[jax.Array], key: jax.Array) -> list[jax.Array]:
            outcomes.append(outcome := forward(state, arrays, key))
            return [*outcome.arrays, *outcome.changed.values()]

        def run_alone(*args: Any) -> list[jax.Array]:
            mapped = jax.vmap(run, in_axes=None, axis_name=AXIS, axis_size=1)
            return [array.squeeze(0) for array in mapped(*args)]

        tracing = Tracing(rows, devices, is_per_device=view is Perspective.ONE_OF_SEVERAL)
        jaxpr = tracing(
            run_alone if view is Perspective.ONLY_DEVICE else run,
            [slot.plain for slot in forward.skeleton.slots],
            forward.signature.abstract_arrays(rows),
            jax.eval_shape(jax.random.key, 0),
        )
        return cls(
            forward, tracing, JaxprGraph.of(jaxpr), outcomes[0].form, tuple(outcomes[0].changed)
        )

    def summary(self) -> Hashable:
        """Equal for traces of the same program."""
        return fingerprint(self.plan()), self.form

    def plan(self) -> Plan:
        specs = self.forward.signature.array_specs()
        layouts = [Layout(spec.axis) if isinstance(spec, RowArray) else None for spec in specs]
        outputs = len(self.form.array_paths)
        wanted = [_partition.BY_ROWS] * outputs + [None] * len(self.changed_slots)
        inputs = [None] * len(self.forward.skeleton.slots) + layouts + [None]
        return _partition.make_plan(self.tracing, self.graph, inputs, dict(enumerate(wanted)))


@dataclass(frozen=True, eq=False)
class DeviceProgram:
    """What each device runs. Batches of several sizes may share one."""

    trace: Trace
    plan: Plan
    #: Whether the graph has notes on what grows with the batch.
    is_scaled: bool

    @functools.cached_property
    def fingerprint(self) -> Hashable:
        form = self.trace.form
        return fingerprint(self.plan), form.structure, self.trace.changed_slots

    @functools.cached_property
    def layouts(self) -> list[Layout | None]:
        """Where each output has its rows."""
        return [held.layout for held in self.plan.outputs[: len(self.trace.form.array_paths)]]

    @functools.cached_property
    def constant_outputs(self) -> list[bool]:
        """Which outputs are arrays that follow from the model alone."""
        inputs = self.plan.inputs[len(self.trace.forward.skeleton.slots) :]
        reached = self.plan.downstream(lambda step: step.op.uses_batch_size, inputs=inputs)
        return [
            held not in reached and held.value.ndim > 0
            for held in self.plan.outputs[: len(self.layouts)]
        ]

    @functools.cached_property
    def slots_that_may_differ(self) -> set[int]:
        """The changed slots that need not come out bit for bit the same on all devices.

        Those that do follow entry by entry from the state and from synchronized statistics. Any
        sum might be taken in another order, and any other input may be a device's own.
        """

        def is_synchronized(step: Step) -> bool:
            return step.name == "jaxsync_moments" and step.op.params["peers"] == ALL_DEVICES

        def is_unsure(step: Step) -> bool:
            if step.action is Action.STATISTICS:
                return not is_synchronized(step)
            return step.name not in _partition.ELEMENTWISE | {"constant", "broadcast_in_dim"}

        unsure = self.plan.downstream(
            is_unsure,
            passes=lambda step: step.action is not Action.STATISTICS,
            inputs=self.plan.inputs[len(self.trace.forward.skeleton.slots) :],
        )
        changed = zip(self.trace.changed_slots, self.plan.outputs[len(self.layouts) :], strict=True)
        return {slot for slot, held in changed if held in unsure or self.plan.tracing.is_per_device}

    @functools.cached_property
    def schedule(self) -> Schedule | Step:
        """How a loss runs in micro-batches, or the step that prevents it."""
        pairs = zip(self.trace.forward.skeleton.slots, self.plan.inputs, strict=False)
        trained = [held for slot, held in pairs if slot.is_a(nnx.Param)]
        return schedule_parts(self.plan, trained, self.plan.outputs[0])

    @functools.cached_property
    def tolerates_padding(self) -> bool:
        return not self.plan.tracing.is_per_device or _partition.tolerates_padding(self.plan)

    @functools.cached_property
    def needs_several_devices(self) -> bool:
        return _partition.needs_several_devices(self.trace.graph)

    @functools.cached_property
    def _batch_norms(self) -> list[Step]:
        return [step for step in self.plan.all_steps() if step.name == "jaxsync_moments"]

    def check_counts(self, counts: np.ndarray) -> None:
        """Batch norm needs two values. The devices get `counts` as data and cannot raise."""
        in_a_part, on_a_device = (
            min(filter(None, counts.sum(1).tolist())),
            int(counts[counts > 0].min()),
        )
        for step in self._batch_norms:
            (value, layout, _), params = step.inputs[0], step.op.params
            shape = value.shape
            if step.action is Action.STATISTICS and layout and layout.length is None:
                shape = layout.resized(
                    shape, in_a_part if params["peers"].axis_name else on_a_device
                )
            params["minimum"].check(math.prod(shape[axis] for axis in params["axes"]))


@dataclass(frozen=True)
class Variant:
    """A device program, with what is particular to one batch size."""

    program: DeviceProgram
    form: OutputForm
    numbers: list[np.ndarray]


def rewrite(
    trace: Trace, view: Perspective, known: Sequence[DeviceProgram], has_own_scalars: bool
) -> Variant | None:
    """Reuses one of the `known` programs if it is the same. None if `view` does not do."""
    similar = [
        each
        for each in known
        if each.is_scaled and each.plan.tracing.is_per_device == trace.tracing.is_per_device
    ]
    is_scaled = any(_partition.copy_scaling(trace.graph, each.trace.graph) for each in similar)
    is_scaled = is_scaled or _note_scaling(trace, view)
    for each in known:
        if each.trace.tracing == trace.tracing and _partition.note_changes(
            trace.graph, each.trace.graph
        ):
            break
    plan = trace.plan()
    outputs = plan.outputs[: len(trace.form.array_paths)]
    scalars = [i for i, held in enumerate(outputs) if has_own_scalars and not held.value.ndim]
    if view is Perspective.WHOLE_BATCH and scalars:
        plan = _partition.with_own_scalars(plan, scalars, is_scaled)
    if view is Perspective.ONE_OF_SEVERAL and not _partition.needs_several_devices(trace.graph):
        shared = [held for i, held in enumerate(plan.outputs) if i not in scalars]
        if not (is_scaled and _partition.keeps_rows_apart(plan, shared)):
            return None
    program = DeviceProgram(trace, plan, is_scaled)
    if any(op.name == "custom_vjp_call" for op in trace.graph.all_ops()):
        _ = program.fingerprint  # now, since a backward rule reads Python values whenever it is run
    program = next((each for each in known if each.fingerprint == program.fingerprint), program)
    return Variant(program, trace.form, _partition.numbers_in(trace.graph))


def _note_scaling(trace: Trace, view: Perspective) -> bool:
    rows, devices, _ = trace.tracing
    try:
        doubled = Trace.of(trace.forward, 2 * rows, devices, view)
    except Exception:  # it works for one batch size only, which costs speed and no more
        return False
    return _partition.note_scaling(trace.graph, doubled.graph)
