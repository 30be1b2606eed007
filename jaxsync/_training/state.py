"""The training state on the devices, kept in step with the model that the user reads and edits."""

from collections.abc import Mapping

import jax
import numpy as np
import optax
from flax import nnx

from jaxsync._core import Array, Devices
from jaxsync._model import (
    Freezing,
    LiveModel,
    ModelState,
    Parameters,
    Skeleton,
    dotted,
    key_data,
    like_keys,
)
from jaxsync._run import Hosts
from jaxsync._training.update import Counters, TrainState, Update
from jaxsync._training.workspace import Workspace


class StateStore:
    """Owns the arrays of the model and the optimizer, and the `Update` that fits them."""

    def __init__(
        self,
        model: nnx.Module,
        optimizer: optax.GradientTransformation,
        freezing: Freezing,
        hosts: Hosts,
        devices: Devices,
        seed: int,
        remat: bool,
    ) -> None:
        self._optimizer, self._freezing, self._remat = optimizer, freezing, remat
        self._devices = devices
        self.live = LiveModel(model)
        self.update = Update(optimizer, self._parameters(self.live.state), remat)
        # Processes that build the model themselves may each have drawn other initial weights.
        arrays = hosts.from_first(self.live.state.plain_arrays())
        self.live.is_stale = hosts.are_several
        counters = np.array(Counters(seed, 0, 0, 0), np.uint32)
        copies = devices.own_copy((arrays, self.update.initial_state(arrays), counters))
        self.arrays = TrainState._make([*copies, Workspace()])

    @property
    def skeleton(self) -> Skeleton:
        return self.live.skeleton

    def counters(self) -> Counters[int]:
        return Counters(*np.array(self.arrays.counters).tolist())

    def advance(self, arrays: TrainState) -> None:
        """Takes the result of a step, in place of the arrays that were donated to it."""
        self.arrays, self.live.is_stale = arrays, True

    def model(self) -> nnx.Module:
        self.take_edits()
        return self.live.read(self.arrays.model)

    def take_edits(self) -> None:
        """Brings what the user changed in the module to the devices."""
        if not self.live.is_edited():
            return
        edited, replicas = self.live.with_edits(self.arrays.model, self._devices)
        arrays, update = self.arrays._replace(model=replicas), self.update
        if (parameters := self._parameters(edited)) != update.parameters:
            # Parameters came or went. Those that stayed keep their optimizer state.
            update = Update(self._optimizer, parameters, self._remat)
            old = dict(zip(self.update.state_paths, arrays.optimizer, strict=True))
            new = zip(update.state_paths, update.initial_state(replicas), strict=True)
            optimizer = [
                old[path] if _is_like(old.get(path), fresh) else self._devices.own_copy(fresh)
                for path, fresh in new
            ]
            arrays = arrays._replace(optimizer=optimizer)
        self.arrays, self.update = arrays, update
        self.live.accept(edited)

    def named_arrays(self) -> dict[str, jax.Array]:
        """Every array under its name in a checkpoint. Random keys are given as their raw data."""
        self.take_edits()
        names = [f"model.{dotted(slot.path)}" for slot in self.skeleton.slots]
        names += [f"optimizer.{path}" for path in self.update.state_paths]
        named: dict[str, jax.Array] = {}
        for name, array in zip(names, [*self.arrays.model, *self.arrays.optimizer], strict=True):
            while name in named:  # a variable that holds several arrays
                name += "+"
            named[name] = key_data(array)
        return named

    def load(self, stored: Mapping[str, Array], counters: Counters[int]) -> None:
        """Undoes `named_arrays`."""
        arrays, split = [stored[name] for name in self.named_arrays()], len(self.arrays.model)
        optimizer = list(map(like_keys, arrays[split:], self.arrays.optimizer))
        copies = self._devices.own_copy((arrays[:split], optimizer, np.array(counters, np.uint32)))
        self.advance(TrainState._make([*copies, self.arrays.workspace]))

    def _parameters(self, state: ModelState) -> Parameters:
        return Parameters.of(state, self._freezing.frozen_paths(self.live.module, state))


def _is_like(old: jax.Array | None, new: jax.Array) -> bool:
    return old is not None and (old.shape, old.dtype) == (new.shape, new.dtype)
