"""Turns a trace into what each device runs."""

import functools
import logging
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxsync import _partition
from jaxsync._core import ALL_DEVICES, LRU, Tracing
from jaxsync._norm import check_count, refuse_plain_batch_norm
from jaxsync._parallel.matching import Earlier, is_users_rule, note_inherited, numbers_if_same
from jaxsync._parallel.trace import Trace, plan_of, trace, without_kept_calls
from jaxsync._partition import Action, Layout, Plan, ShardedValue, Step, fingerprint
from jaxsync._watch import Watch

_log = logging.getLogger("jaxsync")


@dataclass(frozen=True, eq=False)
class DeviceProgram:
    """A plan. Batches of several sizes may share one, and so may traces with other numbers."""

    #: The trace that it was made from.
    trace: Trace
    plan: Plan
    #: The devices and the settings of JAX's that it is for.
    setting: Hashable
    #: Whether the graph has notes on what grows with the batch.
    is_scaled: bool
    has_users_rules: bool
    #: For some batch sizes, the last trace that was planned as this program.
    latest: LRU[Tracing, Earlier]

    @functools.cached_property
    def fingerprint(self) -> tuple[Hashable, object]:
        return fingerprint(self.plan), _interface(self.trace)

    @functools.cached_property
    def description(self) -> object:
        """All that a body can read here, for a key that holds in other processes too."""
        slots = self.trace.forward.skeleton.slots
        kinds = [(slot.kind and slot.kind.__mro__, slot.key_impl) for slot in slots]
        plan, interface = self.fingerprint
        return plan, list(_details(self.plan)), self.plan.tracing, repr((interface, kinds))

    @functools.cached_property
    def new_state(self) -> dict[int, ShardedValue]:
        """The outputs that are the model's changed arrays, by slot."""
        outputs = self.plan.outputs[len(self.layouts) :]
        return dict(zip(self.trace.changed_slots, outputs, strict=False))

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
        return {slot for slot, sharded in self.new_state.items() if sharded in unsure}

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
            check_count(math.prod(shape[axis] for axis in params["axes"]), *params["minimum"])


def _details(plan: Plan) -> Iterator[object]:
    """A fingerprint has only a primitive's name, and only the text of a program in its `params`."""
    for step in plan.all_steps():
        is_covered = step.op.bodies or step.op.name == "constant"
        yield step.op.primitive, step.op.uses_batch_size, None if is_covered else step.op.params
        for rule in step.rules.values():
            yield from _details(rule)


def _interface(run: Trace) -> object:
    """What the outputs of its graph stand for."""
    return run.form.structure, tuple(run.form.array_paths), run.form.checks, run.changed_slots


def device_program(
    run: Trace,
    setting: Hashable,
    known: Sequence[DeviceProgram],
    has_own_scalars: bool,
    inherited: Mapping[str, Any],
) -> tuple[DeviceProgram, list[Any]]:
    """One of the `known` programs if it will do, else a new one; and the numbers that it takes."""
    for program in known:
        earlier = None if program.has_users_rules else program.latest.get(run.tracing)
        is_alike = earlier and _interface(program.trace) == _interface(run)
        if is_alike and (numbers := numbers_if_same(run.graph, earlier)) is not None:  # type: ignore[arg-type]
            return program, numbers
    whole = without_kept_calls(run)
    program = _planned(whole, setting, known, has_own_scalars, inherited)
    numbers = _partition.numbers_in(whole.graph)
    program.latest[run.tracing] = Earlier(
        run.graph, whole.graph, set(whole.graph.all_ops()), numbers
    )
    return program, numbers


def _planned(
    run: Trace,
    setting: Hashable,
    known: Sequence[DeviceProgram],
    has_own_scalars: bool,
    inherited: Mapping[str, Any],
) -> DeviceProgram:
    skeleton = run.forward.skeleton
    changed = {skeleton.slots[i].path for i in run.changed_slots}
    refuse_plain_batch_norm(skeleton.build(slot.plain for slot in skeleton.slots), changed)
    results = run.graph.outputs[: len(run.form.array_paths)]
    scalars = [i for i, value in enumerate(results) if has_own_scalars and not value.ndim]
    scaled = (each.trace.graph for each in known if each.is_scaled)
    # The notes make a program faster. A device's own scalar needs them, and so do several hosts,
    # which must make the same plan even if only one of them prints.
    is_needed = scalars or jax.process_count() > 1
    may_run_again = run.watch.can_undo or (is_needed and not run.watch.has_iterator)
    is_scaled = any(_partition.copy_scaling(run.graph, graph) for graph in scaled)
    is_scaled = is_scaled or bool(may_run_again and _note_scaling(run))
    for each in known:
        earlier = each.latest.get(run.tracing)
        if earlier and _partition.note_changes(run.graph, earlier.whole_graph):
            break
    else:
        note_inherited(run.graph, run.tracing, inherited)
    plan = plan_of(run)
    if scalars and not run.tracing.as_written:
        has_own = _partition.with_own_scalars(plan, scalars, True).outputs != plan.outputs
        if has_own and not (may_run_again or is_scaled):
            raise ValueError(
                f"`{run.form.array_paths[scalars[0]]}` is a scalar, and to reduce it over each "
                f"device's own rows the module must be traced twice. But {run.watch.gap}, which "
                "cannot be turned back. Return one value per row, and reduce outside the wrapper."
            )
        plan = _partition.with_own_scalars(plan, scalars, is_scaled)
    has_users_rules = any(map(is_users_rule, run.graph.all_ops()))
    program = DeviceProgram(run, plan, setting, is_scaled, has_users_rules, LRU(4))
    if program.has_users_rules:  # the fingerprint runs them, and they may read Python values too
        with Watch({}) as rules:
            _ = program.fingerprint
        run.watch.include(rules)
    program = next((each for each in known if each.fingerprint == program.fingerprint), program)
    if program not in known and _log.isEnabledFor(logging.INFO):
        gathers = (step for step in plan.all_steps() if step.action is Action.ALL_GATHER)
        for place in dict.fromkeys(step.op.where() for step in gathers):
            _log.info("Every device gets all rows for %s.", place)
    return program


def holds_tracers(run: Trace) -> bool:
    """A function may close over a value of an enclosing `jax.grad`, which the next call lacks."""
    return any(isinstance(op.params.get("value"), jax.core.Tracer) for op in run.graph.all_ops())


def _note_scaling(run: Trace) -> bool:
    """Runs the function on twice the rows, from the state that `run` found, and takes that back."""
    redo = run.watch.undo() if run.watch.written else None
    try:
        doubled = trace(run.forward, run.tracing._replace(rows=2 * run.tracing.rows), Watch({}))
        if doubled.watch.written:
            doubled.watch.undo()
    except Exception:  # it works for one batch size only, which costs speed and no more
        return False
    finally:
        if redo:
            redo()
    return _partition.note_scaling(run.graph, without_kept_calls(doubled).graph)
