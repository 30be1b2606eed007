"""Makes a module's own calls parallel, for libraries that need the module itself."""

import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from torch_bridge.nn._adoption import TorchWrapper, adopt_future_wrappers
from torch_bridge.nn._capture import StandInForward, is_bystander
from torch_bridge.nn._data_parallel import DataParallel, require_module
from torch_bridge.nn._execute import DeviceLike, device_ids_of
from torch_bridge.nn._routing import ROUTER, Router, is_routed

#: Holds a `forward` that had been set on the module itself before `parallelize`.
_OWN_FORWARD = "_forward_in_torch"

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def parallelize(
    module: AnyModule, device_ids: Iterable[DeviceLike] | None = None, *, strict: bool = False
) -> AnyModule:
    """Returns the same module, whose calls now run as under `DataParallel`.

    Its class, the signature of its `forward` and the keys of its `state_dict` stay as they are.
    So transformers' `Trainer`, Accelerate and Lightning take it, and their checkpoints load
    without this library. `generate` and any other method run in parallel where they call
    `forward`. Copies and pickles stay parallel. `del module.forward` undoes it.

    The submodules of a `LightningModule`, or of a container such as `ModuleDict`, are parallel
    when they are called directly too. If a library wraps the module in torch's `DataParallel` or
    `DistributedDataParallel`, that wrapper becomes ours.

    Args:
        device_ids: As for `DataParallel`. In a process group, by default the module's own GPU.
        strict: Whether to raise, with the reason, if a part with weights would run in torch.

    Examples:
        >>> net = parallelize(nn.Linear(2, 3), [0])
        >>> type(net).__name__, list(net.state_dict()), net(torch.rand(5, 2)).shape
        ('Linear', ['weight', 'bias'], torch.Size([5, 3]))
    """
    require_module(module)
    ids = [] if device_ids is None else device_ids_of(device_ids)
    if isinstance(module, TorchWrapper):
        vars(module).pop("_router", None)
        module.module = parallelize(module.module, ids or None, strict=strict)  # which adopts it
        return module
    held, router = vars(module), Router(strict, ids)
    has_forward = "forward" in held or type(module).forward is not nn.Module.forward
    if has_forward and not (ROUTER in held and "forward" in held):
        held.update({_OWN_FORWARD: held["forward"]} if "forward" in held else {})
        held["forward"] = ParallelForward(module)
    held[ROUTER] = router
    adopt_future_wrappers()
    if hasattr(type(module), "training_step") or not has_forward:
        for child in module.children():
            if any(True for _ in child.parameters()) and not is_bystander(child):
                parallelize(child, ids or None, strict=strict)
    return module


class ParallelForward(StandInForward):
    """The `forward` of a module that was given to `parallelize`.

    It looks like a bound method, so that a library which wraps it, as Accelerate does for mixed
    precision, binds the result to the module. Then a copy of the module does not call the original.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module  # which is still empty, if it is being unpickled
        adopt_future_wrappers()

    @property
    def own(self) -> Callable[..., object] | None:  # type: ignore[override]
        return vars(self.module).get(_OWN_FORWARD)

    @property
    def __func__(self) -> Callable[..., object]:
        def forward(module: nn.Module, /, *args: object, **kwargs: object) -> object:
            return ParallelForward(module)(*args, **kwargs)

        forward.__signature__ = inspect.signature(type(self.module).forward)  # type: ignore[attr-defined]
        return forward

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[object, ...]:
        return ParallelForward, (self.module,)

    def __call__(self, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting():
            return torch.compiler.disable(ParallelForward.__call__)(self, *args, **kwargs)
        if torch.compiler.is_exporting() or is_routed(self.module):
            return self.__wrapped__(*args, **kwargs)
        caller = sys._getframe(1).f_locals.get("self")
        if isinstance(caller, nn.Module) and caller is not self.module and caller.forward is self:
            caller.forward = ParallelForward(caller)  # a shallow copy, which got the original's
            return caller.forward(*args, **kwargs)
        wrapper = DataParallel.__new__(DataParallel)  # its `__init__` might move the module
        nn.Module.__init__(wrapper)
        wrapper._modules["module"] = self.module
        return wrapper._run((args, kwargs), self)
