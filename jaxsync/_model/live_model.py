"""Keeps a module that the user may read and edit in step with its replicas on the devices."""

import jax
from flax import nnx

from jaxsync._core import Devices, detached_copies, first_copy
from jaxsync._model.model_state import ModelState, raw_value
from jaxsync._model.nodes import Assignments, assign
from jaxsync._watch import Snapshot


class LiveModel:
    """The replicas are donated at every step, so the user only ever gets copies of them."""

    def __init__(self, module: nnx.Module) -> None:
        self.module = nnx.clone(module)
        self.is_stale = False
        self.is_handed_out = self._expects_edits = False
        state = ModelState.of(self.module)
        state.warn_of_sharded_arrays()
        # Edits are found by identity, so NumPy arrays, which can change in place, become JAX's.
        state.write(self.module, dict(enumerate(state.plain_arrays())))
        self._remember(ModelState.of(self.module))
        self.skeleton = self.state.skeleton

    def release(self, replicas: list[jax.Array]) -> None:
        """Frees the module's arrays until it is first read, by pointing it at the replicas.

        A step deletes those, which leaves their shapes and identities: all that is used meanwhile.
        """
        slots = enumerate(self.skeleton.slots)
        aliases = {i: first_copy(replicas[i]) for i, slot in slots if slot.key_impl is None}
        self.state.write(self.module, aliases)
        self._remember(ModelState.of(self.module))
        self.is_stale = True

    def read(self, replicas: list[jax.Array]) -> nnx.Module:
        self.is_handed_out = True
        self.refresh(replicas)
        return self.module

    def refresh(self, replicas: list[jax.Array]) -> None:
        if self.is_stale:
            self.state.write(self.module, dict(enumerate(detached_copies(replicas))))
            self._remember(ModelState.of(self.module))
            self.is_stale = False

    def value_of(self, holder: nnx.Variable | jax.Array, replicas: list[jax.Array]) -> jax.Array:
        """One variable's present value, without a copy. The next step deletes it."""
        array = raw_value(holder)
        slot = self._slots.get((id(holder), id(array)))
        return array if slot is None else first_copy(replicas[slot])

    def assign(self, assignments: Assignments) -> None:
        """Repeats on the module what a call assigned. No array changes, so it is no edit."""
        if assignments:
            has_other_edits = self.is_edited()
            assign(self.module, assignments)
            if not has_other_edits:
                self.accept(ModelState.of(self.module))

    def expect_edits(self) -> None:
        """Makes `is_edited` look, even if the user has never held the module."""
        self._expects_edits = True

    def is_edited(self) -> bool:
        may_be_edited = self.is_handed_out or self._expects_edits
        self._expects_edits = may_be_edited and (
            self._snapshot.changed() is not None or [*map(type, self.state.holders)] != self._kinds
        )
        return self._expects_edits

    def with_edits(
        self, replicas: list[jax.Array], devices: Devices
    ) -> tuple[ModelState, list[jax.Array]]:
        """The edited module's state, and its replicas: the old ones wherever it was not edited."""
        old = zip(self.state.skeleton.slots, self.state.arrays, replicas, strict=True)
        kept = {(slot.path, id(array)): replica for slot, array, replica in old}
        # Wrapping or freezing a layer moves its arrays to other paths. The module's copies may
        # be out of date, so their values come from the replicas.
        moved = {array: replica for (_, array), replica in kept.items()}
        state = ModelState.of(self.module)
        edited = []
        for slot, array, plain in zip(
            state.skeleton.slots, state.arrays, state.plain_arrays(), strict=True
        ):
            replica = kept.get((slot.path, id(array)))
            edited.append(
                devices.own_copy(moved.get(id(array), plain)) if replica is None else replica
            )
        return state, edited

    def accept(self, state: ModelState) -> None:
        if state.skeleton != self.skeleton:
            self.skeleton = state.skeleton
        self._remember(state)  # last, so that the edits are taken again if Ctrl-C comes first

    def origins(self, edited: ModelState) -> dict[int, int]:
        """For each slot of the edited module that is not new, the slot that it had."""
        by_variable = {key: slot for slot, key in enumerate(_variable_keys(self.state))}
        by_array = {id(array): slot for slot, array in enumerate(self.state.arrays)}
        pairs = enumerate(zip(_variable_keys(edited), edited.arrays, strict=True))
        found = {slot: by_variable.get(key, by_array.get(id(a))) for slot, (key, a) in pairs}
        return {now: was for now, was in found.items() if was is not None}

    def _remember(self, state: ModelState) -> None:
        self.state = state
        pairs = enumerate(zip(state.skeleton.slots, state.arrays, strict=True))
        self._slots = {(id(state.holders[s.owner]), id(array)): i for i, (s, array) in pairs}
        self._kinds = list(map(type, state.holders))  # `requires_grad = False` swaps one in place
        self._snapshot = Snapshot({"model": self.module}, is_leaf=_cannot_hold_state)


def _cannot_hold_state(value: object) -> bool:
    """A trace watches the insides of such values itself."""
    return not isinstance(value, nnx.Pytree | nnx.Variable) and jax.tree_util.all_leaves([value])


def _variable_keys(state: ModelState) -> list[tuple[int, int]]:
    """For each slot, the id of its variable, and its position among that variable's arrays."""
    first: dict[int, int] = {}
    slots = enumerate(state.skeleton.slots)
    return [(id(state.holders[s.owner]), i - first.setdefault(s.owner, i)) for i, s in slots]
