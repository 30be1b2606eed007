"""Moves the training state forward, one step at a time. It is the `Learner` that `fit` drives."""

from collections.abc import Hashable, Iterator, Mapping

import jax

from jaxsync._core import Devices, chunk_sizes, warn_user
from jaxsync._model import Skeleton, is_in_eval_mode
from jaxsync._parallel import Body, Program, Programs, Result
from jaxsync._run import (
    LAG,
    ArrayTypes,
    Averages,
    HostBatch,
    Hosts,
    Json,
    LearnerState,
    PendingSteps,
    StepResult,
    interruptible_until_donated,
    type_mismatches,
)
from jaxsync._training.state import StateStore
from jaxsync._training.update import Counters
from jaxsync._training.workspace import Workspace, new_workspace


class Engine:
    def __init__(
        self,
        store: StateStore,
        losses: Programs,
        hosts: Hosts,
        devices: Devices,
        micro_batches: int,
        max_skipped_steps: int,
    ) -> None:
        self._store, self._losses, self._hosts, self._devices = store, losses, hosts, devices
        self._parts = micro_batches
        self._pending = PendingSteps(max_skipped_steps)
        self._eval_mode_warning = _EvalModeWarning()
        self._workspace_is_for: Hashable = None
        self.steps = 0

    def step(self, batch: HostBatch, averages: Averages | None = None) -> StepResult:
        store = self._store
        store.take_edits()
        self._eval_mode_warning.check(store)
        program = self._losses.find(store.skeleton, batch.own, self._devices)
        *first, last = self._micro_batches(batch)
        earlier = None
        for part in first:
            state = store.arrays._replace(workspace=Workspace())
            earlier = self._run(program, store.update.accumulate, part, earlier, state).replicated
        self._fit_workspace(program, last.rows_by_host)
        with interruptible_until_donated(store.arrays.counters):
            arrays, report = self._run(
                program, store.update.step, last, store.arrays, earlier
            ).replicated
            store.advance(arrays)
            self.steps += 1
            result = StepResult(self.steps, report)
            self._pending.add(result, averages)
        store.live.assign(program.assigned)
        self._pending.settle(leaving=LAG)
        return result

    def settle(self) -> None:
        self._pending.settle()

    def learning_rates(self) -> dict[str, float]:
        return {}

    def export_state(self) -> LearnerState:
        return LearnerState(self._store.named_arrays(), self._store.counters()._asdict(), {})

    def mismatches(self, arrays: ArrayTypes, extras: Mapping[str, Json]) -> list[str]:
        own = self._store.named_arrays().items()
        return type_mismatches(arrays, {n: jax.ShapeDtypeStruct(a.shape, a.dtype) for n, a in own})

    def load_state(self, state: LearnerState) -> None:
        self._store.load(state.arrays, Counters(**state.counters))
        self.steps = state.counters["steps"]
        self._pending.clear()

    def _run(
        self, program: Program, body: Body, batch: HostBatch, donated: object, shared: object
    ) -> Result:
        return program.run(
            body,
            batch.own,
            self._hosts.counts(batch.rows_by_host),
            donated=donated,
            shared=shared,
            may_resplit=not self._hosts.are_several,
        )

    def _micro_batches(self, batch: HostBatch) -> Iterator[HostBatch]:
        if self._parts == 1:
            yield batch
            return
        start = 0
        for sizes in zip(*(chunk_sizes(n, self._parts) for n in batch.rows_by_host), strict=True):
            own = sizes[self._hosts.index]
            if any(sizes):
                part = batch.own.take(start, start + own) if own else batch.own
                yield HostBatch(part, list(sizes))
            start += own

    def _fit_workspace(self, program: Program, rows_by_host: list[int]) -> None:
        if not self._devices.are_local_cpus:
            return
        store, plan = self._store, program.plan(self._hosts.counts(rows_by_host))
        need = program, store.update, plan.devices, plan.split.rows
        if need == self._workspace_is_for:
            return
        self._workspace_is_for, store.arrays = None, store.arrays._replace(workspace=Workspace())
        if plan.devices == self._devices and not store.update.remat:
            products = [size * plan.split.rows for size in program.survey.product_bytes]
            workspace = new_workspace(store.update.parameters.plain, products, self._devices)
            store.arrays = store.arrays._replace(workspace=workspace)
        self._workspace_is_for = need


class _EvalModeWarning:
    """Warns once if a step is taken with every layer in eval mode."""

    def __init__(self) -> None:
        self._checked: Skeleton | None = None
        self._is_given = False

    def check(self, store: StateStore) -> None:
        if self._is_given or self._checked is store.skeleton:
            return
        self._checked = store.skeleton
        if is_in_eval_mode(store.live.module):
            self._is_given = True
            warn_user(
                "The whole model is in eval mode, so batch norm and dropout do not train. "
                "Call `trainer.model.train()` unless that is intended."
            )
