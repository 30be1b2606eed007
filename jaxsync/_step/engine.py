"""Moves the training state forward, one step at a time."""

import functools
from collections.abc import Hashable, Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxsync._core import warn_user
from jaxsync._hosts import HostBatch, Hosts, interruptible_until_donated
from jaxsync._model import Assignments, Skeleton, is_in_eval_mode
from jaxsync._optimizers import Rate
from jaxsync._parallel import Launch, Programs
from jaxsync._step.diagnosis import faulty_operation
from jaxsync._step.state import StateStore
from jaxsync._step.step_result import LAG, Averages, PendingSteps, StepResult, loss_of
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
        self.store, self.losses, self._hosts, self._devices = store, losses, hosts, store.devices
        self._parts = micro_batches
        self.pending = PendingSteps(max_skipped_steps)
        self._checked: Skeleton | None = None
        self._has_warned = False
        self._workspace_is_for: Hashable = None

    @property
    def steps(self) -> int:
        return self.store.steps

    def step(self, batch: HostBatch, averages: Averages | None = None) -> StepResult:
        """Starts one update. `averages` gets its metrics once it is done, unless it is skipped."""
        if jax.debug_nans.value:  # JAX itself would find no NaN in a step that was skipped
            with jax.debug_nans(False):
                result = self.step(batch, averages)
                self.pending.settle(locate=self._faulty_operation)
            return result
        store = self.store
        store.take_edits()
        self._warn_of_eval_mode()
        counts, body = self._hosts.counts(batch.rows_by_host), store.update.body
        staged, launches = nothing_staged(), {}
        assigned: Assignments = ()
        # Each phase's Python sees what those before it have done.
        for phase, programs in zip(store.phases, self.losses, strict=True):
            skeleton = store.skeleton.with_assignments(assigned)
            launch = programs.prepare(body, skeleton, batch.own, self._devices, counts, self._parts)
            assigned, launches[phase.name] = assigned + launch.trace.assigned, launch
            if programs is not self.losses[-1]:
                state = store.arrays._replace(workspace=Workspace())
                inputs = self._inputs_after(staged, state)
                staged = programs.run(launch, None, inputs, what="a phase of the step").replicated
        self._fit_workspace(launch)
        with interruptible_until_donated(store.arrays.counters):
            arrays, report = programs.run(
                launch,
                store.arrays,
                self._inputs_after(staged),
                is_salted=True,
                what="the training step",
            ).replicated
            store.advance(arrays, store.steps + 1)
            result = StepResult(store.steps, report)
            self.pending.add(result, averages, launches)
            store.assign(assigned)
            for phase in store.phases:
                phase.optimizer.after_step(functools.partial(loss_of, result, phase.name))
        self.pending.settle(leaving=LAG)
        return result

    def learning_rates(self) -> dict[str, Rate]:
        """The last step's known rates, under names that start with `lr`. Waits for nothing."""
        named: dict[str, Rate] = {}
        for number, phase in enumerate(self.store.phases):
            rates = phase.optimizer.learning_rates(functools.partial(self.store.fitted, number))
            name = "lr" if phase.name is None else f"lr/{phase.name}"
            named |= {name if len(rates) == 1 else f"{name}/{i}": x for i, x in enumerate(rates)}
        return named

    def _warn_of_eval_mode(self) -> None:
        """Once, if a step is taken with every layer in eval mode."""
        if self._has_warned or self._checked is self.store.skeleton:
            return
        self._checked = self.store.skeleton
        if is_in_eval_mode(self.store.live.module):
            self._has_warned = True
            warn_user(
                "The whole model is in eval mode, so batch norm and dropout do not train. "
                "Call `trainer.model.train()` unless that is intended."
            )

    def _inputs_after(self, staged: Staged, state: TrainState | None = None) -> PhaseInputs:
        phase, ema = len(staged.optimizers), self.store.update.options.ema
        hyperparameters = self._sent(self.store.phases[phase].optimizer.hyperparameters())
        return PhaseInputs(state, staged, hyperparameters, ema and self._sent(ema(self.steps)))

    def _sent(self, numbers: ArrayLike | None) -> jax.Array | None:
        if isinstance(numbers, jax.Array):
            return self._devices.replicate(numbers.astype(float))
        return None if numbers is None else self._devices.constant(np.asarray(numbers))

    def _faulty_operation(self, launch: Launch, phase: int) -> str | None:
        """In the last step, which was skipped, and so has left the weights as it found them."""
        store = self.store
        salt = [store.counters().seed, store.steps - 1, *[phase] * (len(store.phases) > 1)]
        return faulty_operation(launch, store.arrays.model, store.update.phases[phase].slots, salt)

    def _fit_workspace(self, launch: Launch) -> None:
        store = self.store
        need = launch.program, store.update, launch.split.size
        if not self._devices.are_local_cpus or need == self._workspace_is_for:
            return
        self._workspace_is_for, store.arrays = None, store.arrays._replace(workspace=Workspace())
        if not store.update.options.remat:
            trained = [store.skeleton.slots[slot].plain for slot in store.update.phases[-1].slots]
            workspace = new_workspace(trained, launch, store.update.layout)
            store.arrays = store.arrays._replace(workspace=workspace)
        self._workspace_is_for = need
