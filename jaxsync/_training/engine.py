"""Holds the training state on the devices, and moves it forward one step at a time."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from jaxsync._core import Devices, chunk_sizes
from jaxsync._model import Freezing, LiveModel, ModelState, Parameters, Skeleton, is_in_eval_mode
from jaxsync._parallel import Batch, Body, Program, Programs, Result
from jaxsync._training.hosts import Hosts
from jaxsync._training.interrupts import interruptible_until_donated
from jaxsync._training.position import Position
from jaxsync._training.step_result import LAG, Averages, PendingSteps, StepResult
from jaxsync._training.update import Counters, TrainState, Update
from jaxsync._training.workspace import Workspace, new_workspace


@dataclass(frozen=True)
class Recipe:
    """What a step does."""

    losses: Programs
    optimizer: optax.GradientTransformation
    freezing: Freezing
    micro_batches: int
    remat: bool


class Engine:
    def __init__(
        self, model: nnx.Module, recipe: Recipe, devices: Devices, seed: int, max_skipped_steps: int
    ) -> None:
        self.recipe, self.devices, self.hosts = recipe, devices, Hosts(devices)
        self._live = LiveModel(model)
        self.update = Update(recipe.optimizer, self._parameters(self._live.state), recipe.remat)
        # Processes that build the model themselves may each have drawn other initial weights.
        arrays = self.hosts.from_first(self._live.state.plain_arrays())
        self._live.is_stale = self.hosts.are_several
        counters = np.array(Counters(seed, 0, 0, 0), np.uint32)
        copies = devices.own_copy((arrays, self.update.initial_state(arrays), counters))
        self.state = TrainState._make([*copies, Workspace()])
        self._workspace_is_for: Any = None
        self.steps = 0
        self.position = Position()
        self.pending = PendingSteps(max_skipped_steps)
        self._mode_checked_for: Skeleton | None = None
        self._has_warned = False

    @property
    def skeleton(self) -> Skeleton:
        return self._live.skeleton

    def counters(self) -> Counters:
        return Counters(*np.array(self.state.counters).tolist())

    def model(self) -> nnx.Module:
        self.take_edits()
        return self._live.read(self.state.model)

    def eval_skeleton(self) -> Skeleton:
        self.take_edits()
        return self._live.eval_skeleton()

    def load(
        self, model: list[Any], optimizer: list[Any], counters: Counters, position: Position
    ) -> None:
        copies = self.devices.own_copy((model, optimizer, np.array(counters, np.uint32)))
        self.state = TrainState._make([*copies, self.state.workspace])
        self.steps, self.position, self._live.is_stale = counters.steps, position, True
        self.pending.clear()

    def take_edits(self) -> None:
        """Brings what the user changed in the module to the devices."""
        if not self._live.is_edited():
            return
        edited, replicas = self._live.with_edits(self.state.model, self.devices)
        state, update = self.state._replace(model=replicas), self.update
        if (parameters := self._parameters(edited)) != update.parameters:
            # Parameters came or went. Those that stayed keep their optimizer state.
            update = Update(self.recipe.optimizer, parameters, self.recipe.remat)
            old = dict(zip(self.update.state_paths, state.optimizer, strict=True))
            new = zip(update.state_paths, update.initial_state(replicas), strict=True)
            optimizer = [
                old[path] if _is_like(old.get(path), fresh) else self.devices.own_copy(fresh)
                for path, fresh in new
            ]
            state = state._replace(optimizer=optimizer)
        self.state, self.update = state, update
        self._live.accept(edited)

    def step(self, batch: Batch, rows: list[int], averages: Averages | None = None) -> StepResult:
        """One update, on the batch of which this host has `batch`, and each host its `rows`."""
        self.take_edits()
        self._check_mode()
        program = self.recipe.losses.find(self.skeleton, batch, self.devices)
        *first, last = self._micro_batches(batch, rows, self.recipe.micro_batches)
        earlier = None
        for part in first:
            state = self.state._replace(workspace=Workspace())
            earlier = self.run(program, self.update.accumulate, *part, earlier, state).replicated
        self._fit_workspace(program, last[1])
        with interruptible_until_donated(self.state.counters):
            self.state, report = self.run(
                program, self.update.step, *last, self.state, earlier
            ).replicated
            self.steps += 1
            self._live.is_stale = True
            result = StepResult(self.steps, report)
            self.pending.add(result, averages)
        self._live.assign(program.assigned)
        self.pending.settle(leaving=LAG)
        return result

    def _check_mode(self) -> None:
        if self._has_warned or self._mode_checked_for is self.skeleton:
            return
        self._mode_checked_for = self.skeleton
        if is_in_eval_mode(self._live.module):
            self._has_warned = True
            warnings.warn(
                "The whole model is in eval mode, so batch norm and dropout do not train. "
                "Call `trainer.model.train()` unless that is intended.",
                stacklevel=4,
            )

    def run(
        self, program: Program, body: Body, batch: Batch, rows: list[int], donated: Any, shared: Any
    ) -> Result:
        return program.run(
            body,
            batch,
            self.hosts.counts(rows),
            donated=donated,
            shared=shared,
            may_resplit=not self.hosts.are_several,
        )

    def _micro_batches(
        self, batch: Batch, rows: list[int], parts: int
    ) -> Iterator[tuple[Batch, list[int]]]:
        if parts == 1:
            yield batch, rows
            return
        start = 0
        for sizes in zip(*(chunk_sizes(count, parts) for count in rows), strict=True):
            own = sizes[self.hosts.index]
            if any(sizes):
                yield batch.take(start, start + own) if own else batch, list(sizes)
            start += own

    def _parameters(self, state: ModelState) -> Parameters:
        return Parameters.of(state, self.recipe.freezing.frozen_paths(self._live.module, state))

    def _fit_workspace(self, program: Program, rows: list[int]) -> None:
        if not self.devices.are_local_cpus:
            return
        plan = program.plan(self.hosts.counts(rows))
        need = program, self.update, plan.devices, plan.split.rows
        if need == self._workspace_is_for:
            return
        self._workspace_is_for, self.state = None, self.state._replace(workspace=Workspace())
        if plan.devices == self.devices and not self.recipe.remat:
            products = [size * plan.split.rows for size in program.survey.product_bytes]
            workspace = new_workspace(self.update.parameters.plain, products, self.devices)
            self.state = self.state._replace(workspace=workspace)
        self._workspace_is_for = need


def _is_like(old: jax.Array | None, new: jax.Array) -> bool:
    return old is not None and (old.shape, old.dtype) == (new.shape, new.dtype)
