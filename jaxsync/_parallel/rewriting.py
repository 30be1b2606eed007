"""Traces a user's function on a batch of one size, and rewrites it for the devices."""

import contextlib
import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from jaxsync import _partition
from jaxsync._batch import RowArray
from jaxsync._core import ALL_DEVICES, Tracing
from jaxsync._parallel.forward import Forward, Outcome, OutputForm
from jaxsync._partition import Action, JaxprGraph, Layout, Plan, Step, fingerprint


@dataclass(frozen=True)
class Trace:
    """The graph takes the model's arrays, the batch's and a key. It returns outputs, then state."""

    forward: Forward
    tracing: Tracing
    graph: JaxprGraph
    form: OutputForm
    changed_slots: tuple[int, ...]

    @classmethod
    def of(cls, forward: Forward, counts: Sequence[int]) -> "Trace":
        """`counts` are the rows of each device. The function is traced on all of them together.

        Only code that addresses devices, and so has no meaning there, is traced again for one.
        """
        as_written = Tracing(max(counts), len(counts), as_written=True)
        try:
            trace = cls.under(forward, Tracing(sum(counts), len(counts)))
        except Exception as error:  # `all_to_all` checks shapes against the number of devices
            with contextlib.suppress(Exception):
                if (trace := cls.under(forward, as_written))._addresses_devices():
                    return trace
            raise error
        return cls.under(forward, as_written) if trace._addresses_devices() else trace

    @classmethod
    def under(cls, forward: Forward, tracing: Tracing) -> "Trace":
        outcomes: list[Outcome] = []

        def run(state: list[jax.Array], arrays: list[jax.Array], key: jax.Array) -> list[jax.Array]:
            outcomes.append(outcome := forward(state, arrays, key))
            return [*outcome.arrays, *outcome.changed.values()]

        graph = _partition.trace_graph(
            tracing,
            run,
            [slot.plain for slot in forward.skeleton.slots],
            forward.signature.abstract_arrays(tracing.rows),
            jax.eval_shape(jax.random.key, 0),
        )
        return cls(forward, tracing, graph, outcomes[0].form, tuple(outcomes[0].changed))

    def _addresses_devices(self) -> bool:
        return any(op.addresses_devices for op in self.graph.all_ops())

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
        return [sharded.layout for sharded in self.plan.outputs[: len(self.trace.form.array_paths)]]

    @functools.cached_property
    def constant_outputs(self) -> list[bool]:
        """Which outputs are arrays that follow from the model alone."""
        inputs = self.plan.inputs[len(self.trace.forward.skeleton.slots) :]
        reached = self.plan.downstream(lambda step: step.op.uses_batch_size, inputs=inputs)
        return [
            sharded not in reached and sharded.value.ndim > 0
            for sharded in self.plan.outputs[: len(self.layouts)]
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
        return {slot for slot, sharded in changed if sharded in unsure}

    @functools.cached_property
    def _batch_norms(self) -> list[Step]:
        return [step for step in self.plan.all_steps() if step.name == "jaxsync_moments"]

    def check_counts(self, counts: np.ndarray) -> None:
        """Raises what the devices cannot, since they get their `counts` of rows as data."""
        if self.plan.tracing.as_written:
            _partition.check_rows_fit(self.plan, counts, self.is_scaled)
        in_a_part, on_a_device = int(counts.sum(1).min()), int(counts[counts > 0].min())
        for step in self._batch_norms:
            (value, layout, *_), params = step.inputs[0], step.op.params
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


def rewrite(trace: Trace, known: Sequence[DeviceProgram], has_own_scalars: bool) -> Variant:
    """Reuses one of the `known` programs if it is the same."""
    similar = [each for each in known if each.is_scaled]
    is_scaled = any(_partition.copy_scaling(trace.graph, each.trace.graph) for each in similar)
    is_scaled = is_scaled or _note_scaling(trace)
    for each in known:
        if each.trace.tracing == trace.tracing and _partition.note_changes(
            trace.graph, each.trace.graph
        ):
            break
    plan = trace.plan()
    outputs = plan.outputs[: len(trace.form.array_paths)]
    scalars = [i for i, sharded in enumerate(outputs) if has_own_scalars and not sharded.value.ndim]
    if scalars and not trace.tracing.as_written:
        plan = _partition.with_own_scalars(plan, scalars, is_scaled)
    program = DeviceProgram(trace, plan, is_scaled)
    if any(op.name == "custom_vjp_call" for op in trace.graph.all_ops()):
        _ = program.fingerprint  # now, since a backward rule reads Python values whenever it is run
    program = next((each for each in known if each.fingerprint == program.fingerprint), program)
    return Variant(program, trace.form, _partition.numbers_in(trace.graph))


def _note_scaling(trace: Trace) -> bool:
    try:
        doubled = Trace.under(trace.forward, trace.tracing._replace(rows=2 * trace.tracing.rows))
    except Exception:  # it works for one batch size only, which costs speed and no more
        return False
    return _partition.note_scaling(trace.graph, doubled.graph)
