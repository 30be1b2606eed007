"""Moves the state between a trainer and the torch optimizer that it was given.

The trainer works on a copy of the model, and the user may go on training the original. So the
state follows the weights: whichever side steps takes over the other's state, if that is newer and
both hold the same weights.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import cast

import jax
import numpy as np
import torch
from torch.optim.optimizer import StateDict

from jaxsync.extend import Fitted
from torch_bridge._base import to_numpy, to_torch
from torch_bridge._optim.algorithms import ADAGRAD, SGD
from torch_bridge._optim.rule import TorchRule

TorchState = dict[torch.Tensor, dict[str, torch.Tensor]]


class Handover:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._present: Callable[[], Fitted] | None = None
        self._trainer_is_ahead = self.torch_is_ahead = False
        self._known_state: object = optimizer.state
        hooks = [*optimizer._optimizer_step_pre_hooks.values()]
        hooks += optimizer._optimizer_step_post_hooks.values()
        owners = [getattr(hook, "__self__", None) for hook in hooks]
        is_patched = "step" in vars(optimizer) and not hasattr(
            optimizer.step, "_wrapped_by_lr_sched"
        )
        if is_patched or not all(isinstance(owner, Handover) for owner in owners):
            raise ValueError(
                "The optimizer has a step hook or a replaced `step`, which a compiled step would "
                "never call. Remove it. `clip_grad_norm=` and `on_step` may do its work."
            )
        #: That of an earlier trainer with the same optimizer.
        self._earlier = cast(Handover | None, owners[0] if owners else None)

    def attach(self, present: Callable[[], Fitted]) -> None:
        for handle in self._earlier._handles if self._earlier else ():
            handle.remove()
        self._present, self._earlier = present, None
        self._handles: list[torch.utils.hooks.RemovableHandle] = [
            self._optimizer.register_step_pre_hook(self._before_torch_step),
            self._optimizer.register_state_dict_post_hook(self._after_state_dict),
        ]

    def note_trainer_step(self) -> None:
        self._trainer_is_ahead, self.torch_is_ahead = True, False
        self._known_state = self._optimizer.state

    def initial_state(self, weights: Mapping[torch.Tensor, jax.Array]) -> TorchState:
        """What a new trainer with these weights starts from."""
        if self._earlier and (fitted := self._earlier._newer_state()):
            pairs = _trained(fitted)
            if are_equal((weights[tensor], array) for tensor, array in pairs if tensor in weights):
                return torch_state(self._optimizer, fitted)
        return self._optimizer.state

    def _newer_state(self) -> Fitted | None:
        was_loaded = self._optimizer.state is not self._known_state
        return (
            self._present() if self._present and self._trainer_is_ahead and not was_loaded else None
        )

    def _before_torch_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._present and optimizer.state is not self._known_state:
            self._present()  # takes what `load_state_dict` brought, before torch changes it
        elif (fitted := self._newer_state()) and are_equal(_trained(fitted)):
            state = torch_state(optimizer, fitted)
            optimizer.state.clear()
            optimizer.state.update(state)
        self._trainer_is_ahead, self.torch_is_ahead = False, True
        self._known_state = optimizer.state

    def _after_state_dict(self, optimizer: torch.optim.Optimizer, saved: StateDict) -> None:
        if fitted := self._newer_state():
            if not all(a.is_fully_addressable for a in jax.tree.leaves(fitted.state)):
                # It is usually called on one host only, which would wait for the others for ever.
                raise RuntimeError(
                    "The optimizer's state is spread over several hosts. Read "
                    "`trainer.optimizer_state` on all of them, which gives each the state dict."
                )
            saved["state"] = numbered_state(optimizer, fitted)


def torch_state(optimizer: torch.optim.Optimizer, fitted: Fitted) -> TorchState:
    """What `optimizer.state` would be: only parameters that have been stepped have any."""
    rule = cast(TorchRule, fitted.rule)
    state: TorchState = {}
    if rule.algorithm is ADAGRAD:  # which makes its state in advance
        unstepped = ((t, own) for t, own in optimizer.state.items() if own and not own["step"])
        state = {t: {key: x.clone() for key, x in own.items()} for t, own in unstepped}
    for entry, arrays in rule.by_entry(fitted.state):
        if steps := int(np.asarray(arrays.pop("step"))):
            tensor = entry.tensor
            own = {key: to_torch(a).to(tensor.device, tensor.dtype) for key, a in arrays.items()}
            group = optimizer.param_groups[entry.group]
            device = tensor.device if group.get("capturable") or group.get("fused") else "cpu"
            count = torch.tensor(float(steps), device=device)
            state[tensor] = own if rule.algorithm is SGD else {"step": count, **own}
    return state


def numbered_state(
    optimizer: torch.optim.Optimizer, fitted: Fitted
) -> dict[int, dict[str, torch.Tensor]]:
    """The `"state"` of a state dict."""
    state = torch_state(optimizer, fitted)
    tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
    return {number: state[tensor] for number, tensor in enumerate(tensors) if tensor in state}


def are_equal(pairs: Iterable[tuple[torch.Tensor | jax.Array, jax.Array]]) -> bool:
    return all(
        np.array_equal(to_numpy(first) if isinstance(first, torch.Tensor) else first, second)
        for first, second in pairs
    )


def _trained(fitted: Fitted) -> Iterable[tuple[torch.Tensor, jax.Array]]:
    tensors = [e.tensor for e in cast(TorchRule, fitted.rule).entries if e.is_trained]
    return zip(tensors, fitted.params, strict=True)
