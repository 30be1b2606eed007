"""What a call of a module is given: its tensors, and a key made of all the rest.

Two calls with equal keys run the same code in the same way, as long as no global has changed.
"""

import copy
import functools
import inspect
from collections import deque
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

from jaxsync.extend import fingerprint, is_stand_in
from torch_bridge._base import CaptureError
from torch_bridge._state import DERIVED

#: Reading more than this at each call would cost more than it gains. 32 bytes of an array are one.
MAX_VALUES = 500_000

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_BOOKKEEPING = {*vars(nn.Module()), "_compiled_call_impl", "_sync_master", *DERIVED} - {
    *("training", "_parameters", "_buffers", "_modules")
}
_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
#: These are large, change at each step, and are seldom used by `forward`. A signature leaves them
#: out, and a capture is declined if it touches one.
_BYSTANDERS = {
    *("lightning.Trainer", "pytorch_lightning.Trainer", "transformers.Trainer"),
    *("lightning.Fabric", "lightning_fabric.Fabric", "accelerate.Accelerator"),
    *("torchmetrics.Metric", "torchmetrics.MetricCollection", "torch.Optimizer"),
    "tokenizers.Encoding",
}


class NotCapturable(CaptureError):
    """Why a call runs in torch."""

    __str__ = Exception.__str__


class StandInForward:
    """Takes the place of a module's `forward`. Signatures and twins skip it."""

    watched_attributes = ()
    module: nn.Module
    #: `parallelize` replaces a few other methods too.
    name = "forward"
    #: What it stands for, if that is set on the module itself and not on its class.
    own: Callable[..., object] | None

    @property
    def __wrapped__(self) -> Callable[..., object]:
        kind = type(self.module)
        return self.own or inspect.getattr_static(kind, self.name).__get__(self.module, kind)


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """`vars(module)` as its owner left it."""
    held = dict(vars(module))
    while isinstance(forward := held.get("forward"), StandInForward):
        del held["forward"]
        if forward.own is not None:
            held["forward"] = forward.own
    return held


def is_bystander(value: object) -> bool:
    """Whether this is an object that a model may hold for its training loop."""
    return _is_bystander(type(value))  # type: ignore[arg-type]


@functools.lru_cache(4096)
def _is_bystander(kind: type) -> bool:
    names = (f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in kind.__mro__)
    return not _BYSTANDERS.isdisjoint(names)


def is_compiled(module: nn.Module) -> bool:
    """Whether this is what `torch.compile` wraps a module in."""
    return "_orig_mod" in module._modules and type(module).__name__ == "OptimizedModule"


class Signature:
    """Collects the tensors and the modules of the values that it is given, in a fixed order.

    Args:
        root: The module being called. Its own hooks run around its `forward`, and are left out.
    """

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.tensors: list[torch.Tensor] = []
        #: By each tensor's id.
        self.positions: dict[int, int] = {}
        self.modules: list[nn.Module] = []
        self._size = 0

    def add(self, value: object) -> tuple[Any, ...]:
        """The value's key. Raises `NotCapturable` on meeting something that only torch can run."""
        first, key = len(self.tensors), fingerprint(value, self._substitute)
        new = self.tensors[first:]
        return key, *((x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in new)

    def copy(self) -> Self:
        made = copy.copy(self)
        made.tensors, made.positions = list(self.tensors), dict(self.positions)
        return made

    def _substitute(self, value: Any) -> object:
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if is_bystander(value) or is_stand_in(value):
            return ()
        if issubclass(type(value), nn.Module):  # `isinstance` would believe a proxy
            return self._module(value)
        if isinstance(value, dict | list | set | deque | np.ndarray):
            self._size += value.nbytes // 32 if isinstance(value, np.ndarray) else len(value)
            if self._size > MAX_VALUES:
                raise NotCapturable(f"it can reach more than {MAX_VALUES:,} Python values")
        return None

    def _tensor(self, tensor: torch.Tensor) -> object:
        if nn.parameter.is_lazy(tensor):
            raise NotCapturable("it has lazy parameters that are not made yet")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise NotCapturable("it has a sparse or nested tensor")
        if type(tensor) not in (torch.Tensor, nn.Parameter):
            raise NotCapturable(f"it has a {type(tensor).__name__}, which is no plain tensor")
        if (position := self.positions.setdefault(id(tensor), len(self.tensors))) == len(
            self.tensors
        ):
            self.tensors.append(tensor)
        return (position, vars(tensor)) if vars(tensor) else position

    def _module(self, module: nn.Module) -> object:
        if isinstance(module, (*_WRAPPERS, torch.jit.ScriptModule)):
            raise NotCapturable(f"{self._title(module)} is a {type(module).__name__}")
        if parametrize._cache_enabled and parametrize.is_parametrized(module):
            raise NotCapturable("`parametrize.cached()` keeps its weights between calls")
        self.modules.append(module)
        if is_compiled(module):
            return module._modules
        held = {k: v for k, v in own_attributes(module).items() if k not in _BOOKKEEPING}
        hooks = [hook for table in _HOOKS for hook in vars(module)[table].values()]
        if module is self.root:
            hooks = []
        elif any(getattr(nn.modules.module, f"_global{table}") for table in _HOOKS):
            raise NotCapturable("a hook is registered for all modules")
        # Torch's own hooks (pruning, weight norm and spectral norm) only compute a weight.
        if not all(type(hook).__module__.startswith("torch.nn.utils.") for hook in hooks):
            raise NotCapturable(f"{self._title(module)} has a hook")
        # As one flat tuple, which is by far the quickest to walk.
        for table in ("_parameters", "_buffers", "_modules"):
            held[table] = (*held[table].keys(), *held[table].values())
        return " ".join(held), *held.values(), *hooks

    def _title(self, module: nn.Module) -> str:
        names = (name for name, child in self.root.named_modules() if child is module)
        return f"`{name}`" if (name := next(names, "")) else "a module that it uses"
