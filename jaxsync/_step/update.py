"""What the devices run in one training step.

Each phase is a program of its own. All but the last only read the state, and pass on what they
would change. The last is given the state's buffers, and applies all changes or none. So a phase
that raises or is not finite leaves no trace.

A phase has two halves: the gradient, and the optimizer's update. If the optimizer's state is
sharded, the second half runs after `jax.pmap`, where XLA gives each device its part of the work.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import ArrayLike

from jaxsync._core import AXIS, Devices
from jaxsync._grad import Mean, Metrics, gradients, replaced, take_checks
from jaxsync._optimizers import (
    Arrays,
    Gradients,
    Objective,
    OptaxRule,
    UpdateRule,
    clipped,
    norm_of,
)
from jaxsync._parallel import (
    Body,
    Checked,
    Continued,
    DeviceCall,
    ShardedArray,
    ShardLayout,
    on_every_device,
    unpadded,
)
from jaxsync._step.averaging import Averaged, moved_averages
from jaxsync._step.diagnosis import LOSS, NONE, first_not_finite
from jaxsync._step.gradient_sums import sum_whole
from jaxsync._step.phases import figure_name
from jaxsync._step.step_result import StepReport
from jaxsync._step.unused import inputs_behind
from jaxsync._step.workspace import Workspace, refilled

Count = TypeVar("Count", int, jax.Array)
OptimizerState = list[jax.Array | ShardedArray]


class Counters(NamedTuple, Generic[Count]):
    seed: Count
    steps: Count
    skipped: Count
    skipped_in_a_row: Count


class TrainState(NamedTuple):
    """Flat lists, donated at every step. Every device has all but the `ShardedArray`s whole."""

    model: Arrays
    optimizers: list[OptimizerState]  # of each phase
    averages: Averaged
    counters: jax.Array  # `Counters`, as one array
    workspace: Workspace


class Staged(NamedTuple):
    """What the phases so far would change."""

    model: dict[int, jax.Array]  # by slot
    optimizers: list[OptimizerState]
    means: Metrics
    not_finite: list[jax.Array]  # of each phase, what `first_not_finite` gave
    checked: list[Checked]


def nothing_staged() -> Staged:
    return Staged({}, [], OrderedDict(), [], [])  # JAX would sort a plain dict


class PhaseInputs(NamedTuple):
    #: The state, for a phase to which it is not donated.
    state: TrainState | None
    staged: Staged
    hyperparameters: jax.Array | None
    ema_rate: jax.Array | None  # one minus this step's decay


class Differentiated(NamedTuple):
    """The first half of a phase."""

    #: The whole batch's. None for a parameter that is skipped, or whose gradient comes in parts.
    grads: Gradients
    means: Metrics
    changed: dict[int, jax.Array]  # by slot
    statistics: dict[int, jax.Array]  # those of `changed` that must be finite


@dataclass(frozen=True)
class StepOptions:
    remat: bool
    clip_grad_norm: float | None
    #: From the number of steps so far to one minus the decay.
    ema: Callable[[int], ArrayLike] | None = field(compare=False)
    shard_optimizer: bool


class PhaseUpdate(NamedTuple):
    name: str | None
    slots: tuple[int, ...]  # of the parameters that it trains
    rule: UpdateRule


@dataclass(frozen=True)
class Update:
    """The step for one set of parameters."""

    phases: tuple[PhaseUpdate, ...]
    options: StepOptions
    #: The devices among which large gradients and optimizer states are divided, if they are.
    sharded_over: Devices | None

    @functools.cached_property
    def body(self) -> Body:
        """Runs the phase that follows the staged ones. The last gives the state and a report."""
        if self.sharded_over is None:
            return self._whole_phase
        return Continued(self._gradient_in_parts, self._update_in_parts)

    def layout(self, shape: tuple[int, ...]) -> ShardLayout | None:
        return ShardLayout.of(shape, self.sharded_over) if self.sharded_over else None

    def _whole_phase(
        self, call: DeviceCall, donated: TrainState | None, inputs: PhaseInputs
    ) -> tuple[object, None]:
        state = _state_in(donated, inputs)

        def loss_at(params: Arrays) -> tuple[jax.Array, Arrays]:
            own_grads, means, _ = self._gradients(call, state, inputs.staged, params)
            return means["loss"].value, lax.psum(own_grads, AXIS)

        found, _ = self._gradient_in_parts(call, donated, inputs)
        return self._update(state, inputs, found, loss_at), None

    def _gradient_in_parts(
        self, call: DeviceCall, donated: TrainState | None, inputs: PhaseInputs
    ) -> tuple[Differentiated, dict[int, jax.Array]]:
        """Also returns this device's part of each gradient that is sharded, by position."""
        state = _state_in(donated, inputs)
        _, slots, rule = self.phases[len(inputs.staged.optimizers)]
        own_grads, means, changed = self._gradients(call, state, inputs.staged, [])
        # The graph takes the model's slots first, and gives the loss first.
        used = inputs_behind(call.program.trace.graph, {0}) if rule.skips_unused else set(slots)
        layouts = {i: self.layout(own_grads[i].shape) for i, s in enumerate(slots) if s in used}
        whole = sum_whole({i: own_grads[i] for i in layouts if layouts[i] is None})
        found = Differentiated(
            [whole.get(i) for i in range(len(slots))],
            means,
            changed,
            {slot: changed[slot] for slot in changed if call.slot(slot).is_a(nnx.BatchStat)},
        )
        return found, {i: cut.sum_over_devices(own_grads[i]) for i, cut in layouts.items() if cut}

    def _update_in_parts(
        self,
        donated: TrainState | None,
        inputs: PhaseInputs,
        found: Differentiated,
        parts: dict[int, jax.Array],
    ) -> object:
        state, grads = _state_in(donated, inputs), list(found.grads)
        for i, slot in enumerate(self.phases[len(inputs.staged.optimizers)].slots):
            if i in parts and (layout := self.layout(state.model[slot].shape)):
                grads[i] = unpadded(layout.joined(parts[i]))
        return self._update(state, inputs, found._replace(grads=grads), None)

    def _gradients(
        self, call: DeviceCall, state: TrainState, staged: Staged, params: Arrays
    ) -> tuple[Arrays, Metrics, dict[int, jax.Array]]:
        """At the present parameters, unless `params` are others."""
        number, counters = len(staged.optimizers), Counters(*state.counters)
        slots = self.phases[number].slots
        salt = [counters.seed, counters.steps, *([number] if len(self.phases) > 1 else [])]
        model = replaced(state.model, staged.model | dict(zip(slots, params, strict=False)))
        return gradients(call, model, slots, salt, self.options.remat)

    def _update(
        self,
        state: TrainState,
        inputs: PhaseInputs,
        found: Differentiated,
        loss_at: Callable[[Arrays], tuple[jax.Array, Arrays]] | None,
    ) -> Staged | tuple[TrainState, StepReport]:
        staged, number = inputs.staged, len(inputs.staged.optimizers)
        name, slots, rule = self.phases[number]
        model, loss = replaced(state.model, staged.model | found.changed), found.means["loss"].value
        params, optimizer_state = rule.apply(
            [model[slot] for slot in slots],
            self._uphill(found.grads, rule, found.means),
            list(map(unpadded, state.optimizers[number])),
            inputs.hyperparameters,
            Objective(loss, found.grads, loss_at),
        )
        trained = {s: p for s, p in zip(slots, params, strict=True) if p is not model[s]}
        checked = take_checks(found.means)
        figures = ((figure_name(name, figure), mean) for figure, mean in found.means.items())
        grads = {s: grad for s, grad in zip(slots, found.grads, strict=True) if grad is not None}
        if not (is_last := number == len(self.phases) - 1):  # else `_end_step` cuts them
            trained = {slot: unpadded(self._cut(param)) for slot, param in trained.items()}
        staged = Staged(
            staged.model | found.changed | trained,
            [*staged.optimizers, list(map(self._cut, optimizer_state))],
            OrderedDict([*staged.means.items(), *figures]),
            [*staged.not_finite, first_not_finite({LOSS: loss} | grads | found.statistics)],
            [*staged.checked, *checked],
        )
        return self._end_step(state, staged, found, inputs.ema_rate) if is_last else staged

    def _end_step(
        self, state: TrainState, staged: Staged, found: Differentiated, ema_rate: jax.Array | None
    ) -> tuple[TrainState, StepReport]:
        not_finite = jnp.stack(staged.not_finite)
        faults = (not_finite != NONE).sum() + sum(one.failed for one in staged.checked)
        # XLA would copy cheap arithmetic into the update of every array, but not a square root.
        is_finite = jnp.sqrt(faults.astype(jnp.float32)) == 0

        def unless_skipped(now: jax.Array, was: jax.Array) -> jax.Array:
            # `where` is a call for XLA to inline, and is needed only if the type has changed.
            select = lax.select if (now.shape, now.dtype) == (was.shape, was.dtype) else jnp.where
            return now if now is was else select(is_finite, now, was)

        model = list(map(unless_skipped, replaced(state.model, staged.model), state.model))
        slots = self.phases[-1].slots
        params = [self._cut(model[slot]) for slot in slots]
        model = replaced(model, dict(zip(slots, map(unpadded, params), strict=True)))
        averages = state.averages
        if ema_rate is not None:
            model = on_every_device(model, self.sharded_over) if self.sharded_over else model
            averages = moved_averages(averages, model, ema_rate, self._updated_slots(state, staged))
        kept = {
            i: [None if grad is None else self._cut(grad), params[i]]
            for i, grad in enumerate(found.grads)
            if i in state.workspace.parameters
        }

        seed, steps, skipped, in_a_row = state.counters
        in_a_row = jnp.where(is_finite, 0, in_a_row + 1)
        state = TrainState(
            model,
            jax.tree.map(unless_skipped, staged.optimizers, state.optimizers),
            jax.tree.map(unless_skipped, averages, state.averages),
            jnp.stack(Counters(seed, steps + 1, skipped + ~is_finite, in_a_row)),
            refilled(state.workspace, kept, is_finite),
        )
        return state, StepReport(
            self._with_total(staged.means), in_a_row, staged.checked, not_finite
        )

    def _cut(self, array: jax.Array) -> jax.Array | ShardedArray:
        return layout.cut(array) if (layout := self.layout(array.shape)) else array

    def _uphill(self, grads: Gradients, rule: UpdateRule, means: Metrics) -> Gradients:
        """With clipping, it also adds the gradient's norm to `means`."""
        # JAX's gradient of a complex value is the conjugate of the direction of steepest ascent.
        grads = jax.tree.map(jnp.conj, grads)
        if (most := self.options.clip_grad_norm) is None:
            return grads
        means.setdefault("grad_norm", Mean(norm := norm_of(grads), jnp.ones((), norm.dtype)))
        clips_inside = isinstance(rule, OptaxRule) and rule.accumulates
        return grads if clips_inside else clipped(grads, norm, most)

    def _updated_slots(self, state: TrainState, staged: Staged) -> dict[int, jax.Array | bool]:
        """For each trained slot, whether this step was a real update of it."""
        updated: dict[int, jax.Array | bool] = {}
        for (_, slots, rule), *both in zip(
            self.phases, state.optimizers, staged.optimizers, strict=True
        ):
            flags = rule.has_updated(*both) if isinstance(rule, OptaxRule) else [True] * len(slots)
            updated.update(zip(slots, flags, strict=True))
        return updated

    def _with_total(self, means: Metrics) -> Metrics:
        """With phases, `"loss"` is the sum of theirs."""
        if self.phases[0].name is None:
            return means
        losses = [means[figure_name(phase.name, "loss")] for phase in self.phases]
        total = jnp.stack([loss.value for loss in losses]).sum()
        weight = jnp.stack([loss.weight for loss in losses if isinstance(loss, Mean)]).max()
        return OrderedDict([("loss", Mean(total, weight)), *means.items()])


def _state_in(donated: TrainState | None, inputs: PhaseInputs) -> TrainState:
    return donated or inputs.state  # type: ignore[return-value]
