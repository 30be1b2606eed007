"""The training state on the devices, kept in step with what the user edits on the host."""

import functools
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import get_opaque_trace_state

from jaxsync._core import Array, Devices, bridge, detached_copies, eagerly, in_parallel_call
from jaxsync._grad import replaced
from jaxsync._hosts import Hosts
from jaxsync._model import (
    Assignments,
    Freezing,
    LiveModel,
    ModelState,
    Skeleton,
    dotted,
    key_data,
    like_keys,
)
from jaxsync._optimizers import Arrays, Fitted, ModelVariable, StateArray
from jaxsync._parallel import ShardedArray, ShardLayout
from jaxsync._step.averaging import Averaged, initial_averages
from jaxsync._step.phases import Phase
from jaxsync._step.update import (
    Counters,
    OptimizerState,
    PhaseUpdate,
    StepOptions,
    TrainState,
    Update,
)
from jaxsync._step.workspace import Workspace


class StateStore:
    """Owns the arrays of the model, the optimizers and the average, and the `Update` for them."""

    def __init__(
        self,
        model: nnx.Module,
        phases: Sequence[Phase],
        freezing: Freezing,
        options: StepOptions,
        hosts: Hosts,
        devices: Devices,
        seed: int,
    ) -> None:
        self.phases, self._freezing, self._options = phases, freezing, options
        self.devices, self.live, self.steps = devices, LiveModel(model), 0
        self._copies: dict[bool, nnx.Module] = {}
        self.is_model_kept = False
        #: The user's torch module, if a torch optimizer trains it.
        self._source: Any = None
        self._in_trace: dict[bool, tuple[object, nnx.Module]] = {}
        # Programs are cached by the identity of their `Update`, so equal ones must be the same.
        self._interned = functools.lru_cache(16)(lambda update: update)

        # Processes that build the model themselves may each have drawn other initial weights.
        replicas = devices.own_copy(hosts.from_first(self.live.state.plain_arrays()))
        self.live.release(replicas)
        fitted = self._fit(self.live.state, replicas, [None] * len(phases))
        fitted = [one._replace(state=_from_first(hosts, one.state)) for one in fitted]
        counters = devices.own_copy(np.array(Counters(seed, 0, 0, 0), np.uint32))
        self.arrays = TrainState([], [], {}, counters, Workspace())
        self._install(self.live.state, replicas, fitted, {})
        for number, phase in enumerate(phases):
            if phase.name is not None and not fitted[number].trained:
                raise ValueError(f"The phase {phase.name!r} has no parameter that it may train.")
        copies = [
            variable
            for number, phase in enumerate(phases)
            for variable in phase.optimizer.attach(functools.partial(self._present, number))
        ]
        if copies:
            self._source = bridge().TrainedTwin(
                self.live.module, copies, self._value_of, self.model
            )
            self.live.expect_edits()

    @property
    def skeleton(self) -> Skeleton:
        return self.live.skeleton

    def counters(self) -> Counters[int]:
        return Counters(*np.array(self.arrays.counters).tolist())

    def advance(self, arrays: TrainState, steps: int) -> None:
        """Takes the result of a step, in place of the arrays that were donated to it."""
        self.arrays, self.steps, self.live.is_stale = arrays, steps, True
        self._copies.clear()
        if self._source:
            self._source.expire()

    def assign(self, assignments: Assignments) -> None:
        """Repeats what the step's Python code assigned to the model."""
        self.live.assign(assignments)
        if assignments and self._source:
            self._source.pull()

    @eagerly()
    def model(self) -> nnx.Module:
        self.take_edits()
        model = self.live.read(self.arrays.model)
        if self._source:
            self._source.expire()  # since the caller may edit the model
        return model

    def refresh_model(self) -> None:
        """For the user who has kept a reference to the model, and does not ask for it again."""
        if self.is_model_kept:
            self.model()

    def fitted(self, phase: int) -> Fitted:
        self.take_edits()
        return self._present(phase)

    def evaluation_weights(self, ema: bool) -> Arrays:
        """The model's arrays as `evaluate` uses them. Most are the replicas themselves."""
        self.take_edits()
        model = self.arrays.model
        if ema:
            if self._options.ema is None:
                raise ValueError("This trainer keeps no average. Build it with `ema=0.999`, say.")
            averages = self.arrays.averages.items()
            return replaced(model, {i: x.astype(model[i].dtype) for i, x in averages})
        for (_, slots, rule), state in zip(self.update.phases, self.arrays.optimizers, strict=True):
            params = rule.evaluation_weights([model[slot] for slot in slots], cast(Arrays, state))
            model = replaced(model, dict(zip(slots, params, strict=True)))
        return model

    def copy_for_evaluation(self, ema: bool) -> nnx.Module:
        """A model with copies of the `evaluation_weights`. It is kept until the state changes."""
        with eagerly():
            self.take_edits()
            if ema not in self._copies:
                arrays = detached_copies(self.evaluation_weights(ema))
                self._copies[ema] = self.skeleton.build(self.skeleton.wrap_keys(arrays))
        if not in_parallel_call():
            return self._copies[ema]
        # A teacher's batch norm changes its state, which Flax allows only in its own trace.
        trace = get_opaque_trace_state()
        if ema not in self._in_trace or self._in_trace[ema][0] != trace:
            self._in_trace[ema] = trace, nnx.clone(self._copies[ema])
        return self._in_trace[ema][1]

    def take_edits(self) -> None:
        """Brings what the user changed in the model or in an optimizer to the devices."""
        pairs = zip(self.phases, self._fitted, strict=True)
        outdated = [phase.optimizer.is_outdated(fitted.rule) for phase, fitted in pairs]
        if (self._source and self._source.push()) or any(outdated):
            self.live.expect_edits()
        elif not self.live.is_edited():
            return
        if self._source:
            self._source.pull()
        edited, replicas = self.live.with_edits(self.arrays.model, self.devices)
        fitted = self._fit(edited, replicas, map(self._present, range(len(self.phases))))
        self._install(edited, replicas, fitted, self._kept_averages(edited))
        self.live.accept(edited)

    def load(
        self,
        model: Sequence[Array],
        fitted: Sequence[Fitted],
        averages: Mapping[int, Array],
        counters: Counters[int],
    ) -> None:
        replicas, placed, counts = self.devices.own_copy(
            (list(model), dict(averages), np.array(counters, np.uint32))
        )
        self._install(self.live.state, replicas, fitted, placed)
        self.advance(self.arrays._replace(counters=counts), counters.steps)

    def _value_of(self, holder: nnx.Variable | jax.Array) -> jax.Array:
        return self.live.value_of(holder, self.arrays.model)

    def _present(self, phase: int) -> Fitted:
        rule, variables, _ = self._fitted[phase]
        arrays = (self.arrays.model[slot] for slot in self.update.phases[phase].slots)
        trained = [one._replace(arrays=[next(arrays) for _ in one.arrays]) for one in variables]
        return Fitted(rule, trained, list(self.arrays.optimizers[phase]))

    def _fit(
        self, state: ModelState, replicas: Arrays, old: Iterable[Fitted | None]
    ) -> list[Fitted]:
        model, slots = self.live.module, _slots_by_variable(state)
        frozen = self._freezing.frozen_variables(model)
        fitted = []
        for phase, was in zip(self.phases, old, strict=True):
            variables = [
                ModelVariable(
                    path,
                    variable,
                    [replicas[slot] for slot in slots[id(variable)]],
                    isinstance(variable, nnx.Param) and id(variable) not in frozen,
                )
                for path, variable in phase.variables(model)
            ]
            _require_floats(variable for variable in variables if variable.is_trainable)
            fitted.append(phase.optimizer.fit(model, variables, was))
        return fitted

    def _install(
        self,
        state: ModelState,
        replicas: Arrays,
        fitted: Sequence[Fitted],
        averages: Averaged,
    ) -> None:
        slots = _slots_by_variable(state)
        phases = tuple(
            PhaseUpdate(
                phase.name, tuple(i for v in f.trained for i in slots[id(v.variable)]), f.rule
            )
            for phase, f in zip(self.phases, fitted, strict=True)
        )
        is_sharded = self._options.shard_optimizer and _can_be_sharded(fitted, self.devices)
        update = Update(phases, self._options, self.devices if is_sharded else None)
        # Each donated array needs a buffer of its own.
        placed = {
            id(array) for own in (*self.arrays.optimizers, averages.values()) for array in own
        }

        def place(array: StateArray, layout: ShardLayout | None) -> Any:
            if id(array) in placed and isinstance(array, ShardedArray) == bool(layout):
                placed.remove(id(array))
                return array
            if layout:
                return layout.place(array)
            is_whole = not isinstance(array, ShardedArray)
            return self.devices.own_copy(array if is_whole else np.asarray(array))

        optimizers: list[OptimizerState] = []
        for one in fitted:
            pending = deque(one.state)
            one.state.clear()  # so that each new array is freed once it is placed
            optimizers.append([])
            while pending:
                array = pending.popleft()
                optimizers[-1].append(place(array, update.layout(array.shape)))
        if self._options.ema is not None:
            averages = initial_averages(state.skeleton, replicas, averages)
        averages = {slot: place(array, None) for slot, array in averages.items()}
        arrays = self.arrays._replace(model=replicas, optimizers=optimizers, averages=averages)
        self._fitted, self.update, self.arrays = fitted, self._interned(update), arrays
        self._copies.clear()

    def _kept_averages(self, edited: ModelState) -> Averaged:
        """A variable keeps its average wherever it has moved. Until the first step, none does."""
        if not self.steps:
            return {}
        averages, origins = self.arrays.averages, self.live.origins(edited).items()
        return {now: averages[was] for now, was in origins if was in averages}


def _can_be_sharded(fitted: Sequence[Fitted], devices: Devices) -> bool:
    arrays = [array for one in fitted for array in one.state]
    large = [array for array in arrays if ShardLayout.of(array.shape, devices)]
    are_numbers = all(jnp.issubdtype(array.dtype, jnp.number) for array in large)  # and no keys
    return bool(large) and are_numbers and all(one.rule.can_be_sharded for one in fitted)


def _from_first(hosts: Hosts, state: list[StateArray]) -> list[StateArray]:
    if not hosts.are_several:
        return state
    arrays = list(map(jnp.asarray, state))
    return list(map(like_keys, hosts.from_first(list(map(key_data, arrays))), arrays))


def _slots_by_variable(state: ModelState) -> dict[int, list[int]]:
    slots = defaultdict(list)
    for index, slot in enumerate(state.skeleton.slots):
        slots[id(state.holders[slot.owner])].append(index)
    return slots


def _require_floats(variables: Iterable[ModelVariable]) -> None:
    for variable in variables:
        for array in variable.arrays:
            if not jnp.issubdtype(array.dtype, jnp.inexact):
                raise TypeError(
                    f"`{dotted(variable.path)}` is an `nnx.Param` of {array.dtype}, which has no "
                    "gradient. Make it a float, or a plain `nnx.Variable`."
                )
