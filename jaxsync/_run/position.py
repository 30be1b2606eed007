"""How far `fit` has come, down to the batch, and the state that repeats an epoch's shuffling."""

import random
import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxsync._run.history import History
from jaxsync._run.step_result import Averages


@dataclass
class Position:
    history: History = field(default_factory=History)
    #: The trainer's steps when the unfinished epoch began. None between epochs.
    epoch_start: int | None = None
    averages: Averages = field(default_factory=Averages)
    #: For each host, its random state when the unfinished or the next epoch begins.
    shuffling: list[dict[str, Any]] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "averages": self.averages.totals}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Position":
        history, averages = History(data["history"]), Averages(data["averages"])
        return cls(history, data["epoch_start"], averages, data["shuffling"])


def shuffling_state(loader: object) -> dict[str, Any]:
    """The states of the random generators that a loader is likely to draw from."""
    name, keys, *rest = np.random.get_state()
    state = {"python": random.getstate(), "numpy": [name, np.asarray(keys).tolist(), *rest]}
    return state | {name: g.get_state().tolist() for name, g in _torch_generators(loader).items()}


def set_shuffling_state(loader: object, state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(tuple(state["numpy"]))
    for name, generator in _torch_generators(loader).items():
        if name in state:
            generator.set_state(generator.get_state().new_tensor(state[name]))


def set_epoch(loader: object, epoch: int) -> None:
    """A `DistributedSampler` repeats its order unless it is told the epoch."""
    for source in (loader, *_samplers(loader)):
        if hasattr(source, "set_epoch"):
            source.set_epoch(epoch)


def _samplers(loader: object) -> list[Any]:
    batched = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    sampler = getattr(loader, "sampler", None)
    return [sampler] if batched is sampler else [sampler, batched]


def _torch_generators(loader: object) -> dict[str, Any]:
    if (torch := sys.modules.get("torch")) is None:
        return {}
    owners = enumerate([loader, *_samplers(loader)])
    found = {f"loader {i}": getattr(owner, "generator", None) for i, owner in owners}
    found["torch"] = torch.default_generator
    return {name: value for name, value in found.items() if isinstance(value, torch.Generator)}
