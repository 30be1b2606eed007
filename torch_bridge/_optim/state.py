"""`optimizer.state`, while a trainer keeps the state on its devices."""

import collections
from collections.abc import Callable, Hashable
from typing import Any, cast

import jax
import numpy as np
import torch

from jaxsync.extend import Fitted, fingerprint, on_own_devices
from torch_bridge._base import to_torch
from torch_bridge._optim.algorithms import SGD
from torch_bridge._optim.rule import TorchRule

TorchState = dict[torch.Tensor, dict[str, Any]]


class DeferredState(collections.UserDict[torch.Tensor, dict[str, Any]]):
    """Takes the place of `optimizer.state`, and copies the trainer's when it is first used.

    So `optimizer.state_dict()`, `optimizer.step()` and `optimizer.state.clear()` are torch's own.
    """

    watched_attributes = None

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.read: Callable[[], Fitted]
        self._data: TorchState | None = {}
        self._seen: Hashable = None

    @property
    @on_own_devices
    def data(self) -> TorchState:  # type: ignore[override]
        if self._data is None:
            fitted = self.read()
            if not all(array.is_fully_addressable for array in jax.tree.leaves(fitted.state)):
                # It is usually read on one host only, which would wait for the others for ever.
                raise RuntimeError(
                    "The optimizer's state is spread over several hosts. Read "
                    "`trainer.optimizer_state` on all of them, which gives each the state dict."
                )
            self._data = collections.defaultdict(dict, torch_state(self._optimizer, fitted))
            self._seen = _summary(self._data)
        return self._data

    def expire(self) -> None:
        """The trainer has the newer state from now on."""
        self._optimizer.state, self._data, self._seen = self, None, None  # type: ignore[assignment]

    def is_edited(self) -> bool:
        """Whether the optimizer's state has changed, or been replaced, since `accept` or a read."""
        if self._optimizer.state is self and self._data is None:
            return False
        return _summary(self._optimizer.state) != self._seen

    def accept(self) -> None:
        self._seen = _summary(self._optimizer.state)

    def __missing__(self, key: torch.Tensor) -> dict[str, Any]:
        return self.data[key]

    def get(self, key: Any, default: Any = None) -> Any:
        return self.data.get(key, default)

    def copy(self) -> Any:
        return self.data.copy()

    def __reduce__(self) -> Any:
        return self.data.__reduce__()


def _summary(state: Any) -> Hashable:
    return hash(fingerprint(tuple((id(key), own) for key, own in state.items() if own)))


def torch_state(optimizer: torch.optim.Optimizer, fitted: Fitted) -> TorchState:
    """What `optimizer.state` would be: only parameters that have been stepped have any."""
    rule = cast(TorchRule, fitted.rule)
    state: TorchState = {}
    for group in optimizer.param_groups if isinstance(optimizer, torch.optim.Adagrad) else ():
        # It makes its state in advance.
        start = optimizer.defaults["initial_accumulator_value"]
        state |= torch.optim.Adagrad(group["params"], initial_accumulator_value=start).state
    for entry, arrays in rule.by_entry(fitted.state):
        if steps := int(np.asarray(arrays.pop("step"))):
            tensor = entry.tensor
            own = {key: to_torch(a).to(tensor.device, tensor.dtype) for key, a in arrays.items()}
            device = tensor.device if {"capturable", "fused"} & rule.flags[entry.group] else "cpu"
            count = torch.tensor(float(steps), device=device)
            state[tensor] = own if rule.algorithm is SGD else {"step": count, **own}
    return state
