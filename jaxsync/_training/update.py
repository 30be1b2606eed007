"""What each device runs in one training step."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax

from jaxsync._core import AXIS, divide_or_zero
from jaxsync._model import Parameters
from jaxsync._parallel import DeviceCall, Mean, gradients, replaced
from jaxsync._run import StepReport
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

    model: list[jax.Array]
    optimizer: list[jax.Array]
    counters: jax.Array  # `Counters`, as one array
    workspace: Workspace


class Accumulated(NamedTuple):
    """The micro-batches of a step so far. Gradients and means are multiplied by their weights."""

    grads: list[jax.Array]
    totals: dict[str, Mean]
    changed: dict[int, jax.Array]
    micro_batches: jax.Array


class Update:
    """The step of one optimizer on one set of parameters."""

    def __init__(
        self, optimizer: optax.GradientTransformation, parameters: Parameters, remat: bool
    ) -> None:
        self.parameters, self.remat = parameters, remat
        self._optimizer = optax.with_extra_args_support(optimizer)
        self._initial = jax.jit(lambda arrays: optimizer.init(parameters.tree(arrays)))
        leaves, self._treedef = jax.tree.flatten_with_path(
            self._initial.eval_shape(parameters.plain)
        )
        self.state_paths = [_dotted(path) for path, _ in leaves]

    def initial_state(self, model: list[jax.Array]) -> list[jax.Array]:
        return jax.tree.leaves(self._initial(tuple(model[slot] for slot in self.parameters.slots)))

    def accumulate(
        self, call: DeviceCall, earlier: Accumulated | None, state: TrainState
    ) -> tuple[Accumulated, None]:
        """Adds a micro-batch. `state` is only read, so a step that is cut short leaves no trace."""
        _, grads, means, changed = self._gradients(call, state, earlier)
        return _add(earlier, grads, means, changed), None

    def step(
        self, call: DeviceCall, state: TrainState, earlier: Accumulated | None
    ) -> tuple[tuple[TrainState, StepReport], None]:
        own_grads, grads, means, changed = self._gradients(call, state, earlier)
        step_grads = [*own_grads, *grads]
        if earlier is not None:
            grads, totals, changed, _ = _add(earlier, grads, means, changed)
            means = OrderedDict(
                (name, Mean(divide_or_zero(*totals[name]), totals[name].weight)) for name in means
            )
            grads = [
                divide_or_zero(grad, means["loss"].weight).astype(grad.dtype) for grad in grads
            ]
        model, optimizer = self._apply(
            replaced(state.model, changed), state.optimizer, grads, means
        )

        statistics = [changed[slot] for slot in changed if call.slot(slot).is_a(nnx.BatchStat)]
        is_finite = _are_finite([means["loss"].value, *grads, *statistics])

        def unless_skipped(new: list[jax.Array], old: list[jax.Array]) -> list[jax.Array]:
            pairs = zip(new, old, strict=True)
            return [now if now is was else jnp.where(is_finite, now, was) for now, was in pairs]

        seed, steps, skipped, in_a_row = state.counters
        in_a_row = jnp.where(is_finite, 0, in_a_row + 1)
        state = TrainState(
            unless_skipped(model, state.model),
            unless_skipped(optimizer, state.optimizer),
            jnp.stack(Counters(seed, steps + 1, skipped + ~is_finite, in_a_row)),
            state.workspace.returned(step_grads, is_finite),
        )
        return (state, StepReport(means, in_a_row)), None

    def _gradients(
        self, call: DeviceCall, state: TrainState, earlier: Accumulated | None
    ) -> tuple[list[jax.Array], list[jax.Array], dict[str, Mean], dict[int, jax.Array]]:
        counters = Counters(*state.counters)
        salt = [counters.seed, counters.steps, *([earlier.micro_batches] if earlier else [])]
        model = replaced(state.model, earlier.changed if earlier else {})
        own_grads, terms, changed = gradients(call, model, self.parameters.slots, salt, self.remat)
        return own_grads, lax.psum(own_grads, AXIS), terms.summed().means(), changed

    def _apply(
        self,
        model: list[jax.Array],
        optimizer_state: list[jax.Array],
        grads: list[jax.Array],
        means: Mapping[str, Mean],
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        slots, tree = self.parameters.slots, self.parameters.tree
        params = tree([model[slot] for slot in slots])
        updates, new_state = self._optimizer.update(
            tree([grad.conj() for grad in grads]),  # JAX's gradient of a complex value is conjugate
            jax.tree.unflatten(self._treedef, optimizer_state),
            params,
            value=means["loss"].value,
        )
        updated = jax.tree.leaves(optax.apply_updates(params, updates))
        return replaced(model, dict(zip(slots, updated, strict=True))), jax.tree.leaves(new_state)


def _are_finite(arrays: list[jax.Array]) -> jax.Array:
    # Small arrays are joined, since each sum over one would be compiled as kernels of its own.
    joined = [array for array in arrays if array.size > _SMALL_ARRAY]
    joined.append(jnp.concatenate([a.ravel() for a in arrays if a.size <= _SMALL_ARRAY]))
    # `a - a` is NaN exactly where `a` is not finite, and its sum fuses into one fast pass.
    return jnp.isfinite(jnp.stack([(array - array).sum() for array in joined]).sum())


def _dotted(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def _add(
    earlier: Accumulated | None,
    grads: list[jax.Array],
    means: dict[str, Mean],
    changed: dict[int, jax.Array],
) -> Accumulated:
    grads = [grad * means["loss"].weight for grad in grads]
    totals = {name: Mean(value * weight, weight) for name, (value, weight) in means.items()}
    if earlier is None:
        return Accumulated(grads, totals, changed, jnp.uint32(1))
    grads, totals = jax.tree.map(jnp.add, (earlier.grads, earlier.totals), (grads, totals))
    return Accumulated(grads, totals, earlier.changed | changed, earlier.micro_batches + 1)
