"""Moves the training state forward, one step at a time. It is the `Learner` that `fit` drives."""

import functools
from collections.abc import Hashable, Mapping, Sequence

import jax
import numpy as np

from jaxsync._core import warn_user
from jaxsync._fit import (
    LAG,
    ArrayTypes,
    Averages,
    HostBatch,
    Hosts,
    Json,
    LearnerState,
    PendingSteps,
    Rate,
    StepResult,
    interruptible_until_donated,
)
from jaxsync._model import Skeleton, is_in_eval_mode
from jaxsync._parallel import Launch, Programs
from jaxsync._step import saved_state
from jaxsync._step.phases import figure_name
from jaxsync._step.state import StateStore
from jaxsync._step.update import PhaseInputs, Staged, TrainState, nothing_staged
from jaxsync._step.workspace import Workspace, new_workspace


class Engine:
    """`losses` has the programs of each phase."""

    def __init__(
        self,
        store: StateStore,
        losses: Sequence[Programs],
        hosts: Hosts,
        micro_batches: int,
        max_skipped_steps: int,
    ) -> None:
        self._store, self._losses, self._hosts, self._devices = store, losses, hosts, store.devices
        self._parts = micro_batches
        self._pending = PendingSteps(max_skipped_steps)
        self._eval_mode_warning = _EvalModeWarning()
        self._workspace_is_for: Hashable = None
        self._placed: dict[int, tuple[np.ndarray, jax.Array]] = {}

    @property
    def steps(self) -> int:
        return self._store.steps

    def step(self, batch: HostBatch, averages: Averages | None = None) -> StepResult:
        store = self._store
        store.take_edits()
        self._eval_mode_warning.check(store)
        programs = [found.find(store.skeleton, batch.own, self._devices) for found in self._losses]
        counts, body = self._hosts.counts(batch.rows_by_host), store.update.body
        *earlier, last = (one.prepare(body, batch.own, counts, self._parts) for one in programs)
        staged = nothing_staged()
        for launch in earlier:
            state = store.arrays._replace(workspace=Workspace())
            staged = launch.run(None, self._inputs_after(staged, state)).replicated
        self._fit_workspace(last)
        with interruptible_until_donated(store.arrays.counters):
            arrays, report = last.run(store.arrays, self._inputs_after(staged)).replicated
            store.advance(arrays, store.steps + 1)
            result = StepResult(store.steps, report)
            self._pending.add(result, averages)
            for program in programs:
                store.live.assign(program.assigned)
            for phase in store.phases:
                phase.optimizer.after_step(result, figure_name(phase.name, "loss"))
        self._pending.settle(leaving=LAG)
        return result

    def settle(self) -> None:
        self._pending.settle()

    def learning_rates(self) -> dict[str, Rate]:
        named: dict[str, Rate] = {}
        for number, phase in enumerate(self._store.phases):
            rates = phase.optimizer.learning_rates(functools.partial(self._store.fitted, number))
            name = "lr" if phase.name is None else f"lr/{phase.name}"
            named |= {name if len(rates) == 1 else f"{name}/{i}": x for i, x in enumerate(rates)}
        return named

    def export_state(self) -> LearnerState:
        return saved_state.export_state(self._store)

    def mismatches(self, arrays: ArrayTypes, extras: Mapping[str, Json]) -> list[str]:
        return saved_state.mismatches(self._store, arrays, extras)

    def load_state(self, state: LearnerState) -> None:
        saved_state.load_state(self._store, state)
        self._pending.clear()

    def _inputs_after(self, staged: Staged, state: TrainState | None = None) -> PhaseInputs:
        return PhaseInputs(state, staged, self._hyperparameters(len(staged.optimizers)))

    def _hyperparameters(self, phase: int) -> jax.Array | None:
        """They are sent to the devices only when they have changed."""
        if (numbers := self._store.phases[phase].optimizer.hyperparameters()) is None:
            return None
        if phase not in self._placed or not np.array_equal(self._placed[phase][0], numbers):
            self._placed[phase] = numbers, self._devices.replicate(numbers)
        return self._placed[phase][1]

    def _fit_workspace(self, launch: Launch) -> None:
        store = self._store
        need = launch.variant.program, store.update, launch.split.size
        if not self._devices.are_local_cpus or need == self._workspace_is_for:
            return
        self._workspace_is_for, store.arrays = None, store.arrays._replace(workspace=Workspace())
        if not store.update.options.remat:
            trained = [store.skeleton.slots[slot].plain for slot in store.update.phases[-1].slots]
            workspace = new_workspace(trained, launch, store.update.layout)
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
