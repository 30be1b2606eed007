"""What each device runs in one training step.

Each phase is a program of its own. All but the last only read the state, and pass on what they
would change. The last is given the state's buffers, and applies all changes or none. So a phase
that raises or is not finite leaves no trace.
"""

import functools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxsync._core import AXIS, at_least_float32
from jaxsync._optimizers import Arrays, Objective, UpdateRule
from jaxsync._parallel import DeviceCall, Figures, Mean, gradients, replaced, terms_of
from jaxsync._run import StepReport
from jaxsync._training.averaging import MovingAverage
from jaxsync._training.phases import figure_name
from jaxsync._training.unused import inputs_behind
from jaxsync._training.workspace import Workspace

_SMALL_ARRAY = 4096

Count = TypeVar("Count", int, jax.Array)


class Counters(NamedTuple, Generic[Count]):
    seed: Count
    steps: Count
    skipped: Count
    skipped_in_a_row: Count


class TrainState(NamedTuple):
    """Flat lists, replicated on every device, and donated at every step."""

    model: Arrays
    optimizers: list[Arrays]  # of each phase
    averages: Arrays
    counters: jax.Array  # `Counters`, as one array
    workspace: Workspace


class Staged(NamedTuple):
    """What the phases so far would change."""

    model: dict[int, jax.Array]  # by slot
    optimizers: list[Arrays]
    means: Figures
    are_finite: list[jax.Array]


class PhaseInputs(NamedTuple):
    staged: Staged
    hyperparameters: jax.Array | None


def nothing_staged() -> Staged:
    return Staged({}, [], OrderedDict(), [])  # JAX would sort a plain dict


@dataclass(frozen=True)
class StepOptions:
    remat: bool
    clip_grad_norm: float | None
    ema: float | None


class PhaseUpdate(NamedTuple):
    name: str | None
    slots: tuple[int, ...]  # of the parameters that it trains
    rule: UpdateRule


@dataclass(frozen=True)
class Update:
    """The step for one set of parameters. Its public methods are bodies for `Program.run`."""

    phases: tuple[PhaseUpdate, ...]
    average: MovingAverage
    options: StepOptions

    def stage(
        self, call: DeviceCall, _: None, shared: tuple[TrainState, PhaseInputs]
    ) -> tuple[Staged, None]:
        """A phase before the last."""
        return self._phase(call, *shared)[0], None

    def step(
        self, call: DeviceCall, state: TrainState, inputs: PhaseInputs
    ) -> tuple[tuple[TrainState, StepReport], None]:
        """The last phase, and the end of the step."""
        staged, step_grads = self._phase(call, state, inputs)
        model = replaced(state.model, staged.model)
        is_finite = functools.reduce(jnp.logical_and, staged.are_finite)

        def unless_skipped(new: Arrays, old: Arrays) -> Arrays:
            pairs = zip(new, old, strict=True)
            return [now if now is was else jnp.where(is_finite, now, was) for now, was in pairs]

        seed, steps, skipped, in_a_row = state.counters
        in_a_row = jnp.where(is_finite, 0, in_a_row + 1)
        state = TrainState(
            unless_skipped(model, state.model),
            list(map(unless_skipped, staged.optimizers, state.optimizers)),
            unless_skipped(self.average.updated(state.averages, model), state.averages),
            jnp.stack(Counters(seed, steps + 1, skipped + ~is_finite, in_a_row)),
            state.workspace.returned(step_grads, is_finite),
        )
        return (state, StepReport(self._with_total(staged.means), in_a_row)), None

    def _phase(
        self, call: DeviceCall, state: TrainState, inputs: PhaseInputs
    ) -> tuple[Staged, Arrays]:
        """Also returns the gradients that the workspace keeps."""
        staged, number = inputs.staged, len(inputs.staged.optimizers)
        name, slots, rule = self.phases[number]
        own_grads, grads, means, changed = self._gradients(call, state, inputs)
        step_grads = [*own_grads, *grads]

        def loss_at(params: Arrays) -> tuple[jax.Array, Arrays]:
            _, grads, means, _ = self._gradients(call, state, inputs, params)
            return means["loss"].value, grads

        model = replaced(state.model, staged.model | changed)
        params, optimizer_state = rule.apply(
            [model[slot] for slot in slots],
            self._uphill(grads),
            state.optimizers[number],
            inputs.hyperparameters,
            Objective(means["loss"].value, grads, loss_at),
            functools.partial(_used_parameters, call, model, slots),
        )
        statistics = [changed[slot] for slot in changed if call.slot(slot).is_a(nnx.BatchStat)]
        figures = ((figure_name(name, figure), mean) for figure, mean in means.items())
        staged = Staged(
            staged.model | changed | dict(zip(slots, params, strict=True)),
            [*staged.optimizers, optimizer_state],
            OrderedDict([*staged.means.items(), *figures]),
            [*staged.are_finite, _are_finite([means["loss"].value, *grads, *statistics])],
        )
        return staged, step_grads

    def _gradients(
        self, call: DeviceCall, state: TrainState, inputs: PhaseInputs, params: Arrays | None = None
    ) -> tuple[Arrays, Arrays, Figures, dict[int, jax.Array]]:
        staged = inputs.staged
        number, counters = len(staged.optimizers), Counters(*state.counters)
        slots = self.phases[number].slots
        salt = [counters.seed, counters.steps, *([number] if len(self.phases) > 1 else [])]
        model = replaced(state.model, staged.model)
        model = replaced(model, dict(zip(slots, params or (), strict=False)))
        own_grads, means, changed = gradients(call, model, slots, salt, self.options.remat)
        return own_grads, lax.psum(own_grads, AXIS), means, changed

    def _uphill(self, grads: Arrays) -> Arrays:
        grads = [grad.conj() for grad in grads]  # JAX's gradient of a complex value is conjugate
        if (most := self.options.clip_grad_norm) is None or not grads:
            return grads
        wide = (grad.astype(at_least_float32(grad.dtype)) for grad in grads)
        norm = jnp.sqrt(sum((grad * grad.conj()).real.sum() for grad in wide))
        factor = jnp.minimum(1, most / (norm + 1e-6))  # as `torch.nn.utils.clip_grad_norm_`
        return [(grad * factor).astype(grad.dtype) for grad in grads]

    def _with_total(self, means: Figures) -> Figures:
        """With phases, `"loss"` is the sum of theirs."""
        if self.phases[0].name is None:
            return means
        losses = [means[figure_name(phase.name, "loss")] for phase in self.phases]
        total = jnp.stack([loss.value for loss in losses]).sum()
        weight = jnp.stack([loss.weight for loss in losses if isinstance(loss, Mean)]).max()
        return OrderedDict([("loss", Mean(total, weight)), *means.items()])


def _used_parameters(call: DeviceCall, model: Arrays, slots: Sequence[int]) -> set[int]:
    def loss(params: Arrays) -> jax.Array:
        arrays = replaced(model, dict(zip(slots, params, strict=True)))
        return terms_of(call.forward(arrays))["loss"].mean

    return inputs_behind(jax.make_jaxpr(loss)([model[slot] for slot in slots]).jaxpr, {0})


def _are_finite(arrays: Arrays) -> jax.Array:
    # Small arrays are joined, since each sum over one would be compiled as kernels of its own.
    joined = [array for array in arrays if array.size > _SMALL_ARRAY]
    joined.append(jnp.concatenate([a.ravel() for a in arrays if a.size <= _SMALL_ARRAY]))
    # `a - a` is NaN exactly where `a` is not finite, and its sum fuses into one fast pass.
    return jnp.isfinite(jnp.stack([(array - array).sum() for array in joined]).sum())
