"""The training state under the names that it has in a checkpoint.

`model.<path>` and `ema.<path>` are the model's arrays and their averages. `optimizer.<name>` is
the optimizer's state, or with phases `optimizer[<phase>].<name>`. Random keys are raw data.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from flax import nnx

from jaxsync._core import Array
from jaxsync._model import Skeleton, dotted
from jaxsync._optimizers import ArrayTypes, Json, StateArray, stored_form
from jaxsync._parallel import ShardedArray
from jaxsync._step import Counters, Phase, StateStore, is_averaged

T = TypeVar("T")


class SavedState(NamedTuple):
    """Everything that the step needs to continue, with no device axis."""

    #: A sharded one has all its parts on this host.
    arrays: Mapping[str, Array | ShardedArray]
    #: `seed`, `steps`, `skipped` and `skipped_in_a_row`.
    counters: Mapping[str, int]
    #: What lives on the host, such as a scheduler's state. Empty for a plain Optax trainer.
    extras: Mapping[str, Json]


def export_state(store: StateStore) -> SavedState:
    """Every host must call it. The next step may delete the arrays, so copy them first."""
    store.take_edits()
    model, averages = _model_arrays(store)
    arrays: dict[str, StateArray] = dict(model)
    extras: dict[str, Json] = {}
    for number, phase in enumerate(store.phases):
        fitted = store.fitted(number)
        named = zip(fitted.rule.state_names, store.arrays.optimizers[number], strict=True)
        arrays |= {f"{_prefix(phase)}.{name}": _exported(array) for name, array in named}
        if own := phase.optimizer.extras(fitted):
            extras[_prefix(phase)] = own
    return SavedState(arrays | averages, store.counters()._asdict(), extras)


def mismatches(store: StateStore, stored: ArrayTypes, extras: Mapping[str, Json]) -> list[str]:
    """Why such a state cannot be loaded, one phrase for each reason."""
    store.take_edits()
    model, averages = _model_arrays(store)
    own: dict[str, Any] = model | averages
    for number, phase in enumerate(store.phases):
        try:
            expected = phase.optimizer.expected_state(
                store.fitted(number), _part_of(phase, stored), _extras_of(phase, extras)
            )
        except ValueError as problem:
            return [f"{'' if phase.name is None else f'in the phase {phase.name!r}, '}{problem}"]
        own |= {f"{_prefix(phase)}.{name}": like for name, like in expected.items()}
    # Earlier releases also kept the averages of buffers.
    obsolete = {f"ema.{name.removeprefix('model.')}" for name in model if averages} - own.keys()
    return _differences({name: x for name, x in stored.items() if name not in obsolete}, own)


def weights_in(arrays: Mapping[str, Any], skeleton: Skeleton, ema: bool = False) -> dict[str, Any]:
    """A checkpoint's weights and buffers by path. Random state is neither."""
    slots = dict(zip(_names(skeleton), skeleton.slots, strict=True))
    weights = {}
    for name in (name.removeprefix("model.") for name in arrays if name.startswith("model.")):
        array, slot = arrays[f"model.{name}"], slots.get(name)
        is_random = array.dtype == "uint32" and name.rpartition(".")[2] in ("key", "count")
        if not (slot.is_a(nnx.RngState) if slot else is_random):
            takes_average = ema and (slot is None or is_averaged(slot))
            weights[name] = arrays.get(f"ema.{name}", array) if takes_average else array
    return weights


def weight_mismatches(store: StateStore, weights: Mapping[str, Array]) -> list[str]:
    slots = zip(_names(store.skeleton), store.skeleton.slots, strict=True)
    return _differences(weights, {n: s.plain for n, s in slots if not s.is_a(nnx.RngState)})


def load_weights(store: StateStore, weights: Mapping[str, Array]) -> None:
    """As an edit of the model, which the optimizer follows like any other."""
    names = enumerate(_names(store.skeleton))
    store.live.state.write(
        store.live.module, {i: jnp.array(weights[n]) for i, n in names if n in weights}
    )
    store.live.expect_edits()
    store.take_edits()


def restart(store: StateStore) -> None:
    """Goes back to step 0 with the present weights, and no average or state of the optimizer."""
    fitted = []
    for number, phase in enumerate(store.phases):
        extras = phase.optimizer.extras(store.fitted(number))
        phase.optimizer.load_extras(store.live.module, extras)
        fitted.append(phase.optimizer.load_state(store.fitted(number), {}, extras))
    store.load(store.arrays.model, fitted, {}, Counters(store.counters().seed, 0, 0, 0))


def load_state(store: StateStore, state: SavedState) -> None:
    for phase in store.phases:
        phase.optimizer.load_extras(store.live.module, _extras_of(phase, state.extras))
    store.live.expect_edits()
    whole = cast(Mapping[str, Array], state.arrays)  # a checkpoint has no sharded arrays
    fitted = [
        phase.optimizer.load_state(
            store.fitted(number), _part_of(phase, whole), _extras_of(phase, state.extras)
        )
        for number, phase in enumerate(store.phases)
    ]
    model, averages = ([whole[name] for name in names] for names in _model_arrays(store))
    by_slot = dict(zip(store.arrays.averages, averages, strict=True))
    store.load(model, fitted, by_slot, Counters(**state.counters))


def _differences(stored: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
    problems = [f"it lacks `{name}`" for name in own if name not in stored]
    for name, array in stored.items():
        if name not in own:
            problems.append(f"the trainer has no `{name}`")
        elif (there := _described(array)) != (here := _described(own[name])):
            problems.append(f"`{name}` is {there} there and {here} here")
    return problems


def _described(array: jax.ShapeDtypeStruct) -> str:
    return f"{array.dtype.name}{list(array.shape)}"


def _exported(array: StateArray) -> StateArray:
    is_here = isinstance(array, ShardedArray) and array.padded.is_fully_addressable
    return array if is_here else stored_form(array)


def _model_arrays(store: StateStore) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
    names = _names(store.skeleton)
    return (
        {f"model.{name}": array for name, array in zip(names, store.arrays.model, strict=True)},
        {f"ema.{names[slot]}": array for slot, array in store.arrays.averages.items()},
    )


def _names(skeleton: Skeleton) -> list[str]:
    unique: dict[str, None] = {}
    for name in (dotted(slot.path) for slot in skeleton.slots):
        while name in unique:  # a variable that holds several arrays
            name += "+"
        unique[name] = None
    return list(unique)


def _prefix(phase: Phase) -> str:
    return "optimizer" if phase.name is None else f"optimizer[{phase.name}]"


def _part_of(phase: Phase, named: Mapping[str, T]) -> dict[str, T]:
    start = f"{_prefix(phase)}."
    return {name.removeprefix(start): x for name, x in named.items() if name.startswith(start)}


def _extras_of(phase: Phase, extras: Mapping[str, Json]) -> Mapping[str, Json]:
    return cast(Mapping[str, Json], extras.get(_prefix(phase), {}))
