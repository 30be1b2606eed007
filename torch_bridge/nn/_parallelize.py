"""Makes a module's own calls parallel, for libraries that need the module itself."""

import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from torch_bridge.nn._adoption import TorchWrapper, adopt_future_wrappers
from torch_bridge.nn._capture import StandInForward
from torch_bridge.nn._data_parallel import DataParallel, require_module
from torch_bridge.nn._execute import DeviceLike, device_ids_of
from torch_bridge.nn._routing import ROUTER, Router, is_routed

#: The methods through which transformers and Lightning use a model, beside `forward`.
_METHODS = "generate", "training_step", "validation_step", "test_step", "predict_step"
#: The attribute for a method that had been set on the module itself before `parallelize`.
_OWN = "_{}_in_torch"

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def parallelize(
    module: AnyModule, device_ids: Iterable[DeviceLike] | None = None, *, strict: bool = False
) -> AnyModule:
    """Returns the same module, whose calls now run as under `DataParallel`.

    Its class, the signature of its `forward` and the keys of its `state_dict` stay as they are.
    So transformers' `Trainer`, Accelerate and Lightning take it, and their checkpoints load
    without this library. Copies and pickles stay parallel.

    `generate` and Lightning's steps run in parallel where they call the module or any submodule,
    and other methods where they call the module. A container such as `ModuleDict` has each of its
    members made parallel. If a library wraps the module in torch's `DataParallel` or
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
    held, router, kind = vars(module), Router(strict, ids), type(module)
    has_forward = "forward" in held or kind.forward is not nn.Module.forward
    names = ["forward"] * has_forward + [name for name in _METHODS if hasattr(kind, name)]
    for name in names:
        if not (ROUTER in held and name in held):
            held.update({_OWN.format(name): held[name]} if name in held else {})
            held[name] = ParallelMethod(module, name)
    held[ROUTER] = router
    adopt_future_wrappers()
    for child in () if names else module.children():
        parallelize(child, ids or None, strict=strict)
    return module


class ParallelMethod(StandInForward):
    """The `forward`, or another method, of a module that was given to `parallelize`.

    It looks like a bound method, so that a library which wraps it, as Accelerate does for mixed
    precision, binds the result to the module. Then a copy of the module does not call the original.
    """

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name  # the module is still empty, if it is being unpickled
        adopt_future_wrappers()

    @property
    def own(self) -> Callable[..., object] | None:  # type: ignore[override]
        return vars(self.module).get(_OWN.format(self.name))

    @property
    def __func__(self) -> Callable[..., object]:
        name = self.name

        def method(module: nn.Module, /, *args: object, **kwargs: object) -> object:
            return ParallelMethod(module, name)(*args, **kwargs)

        method.__signature__ = inspect.signature(getattr(type(self.module), name))  # type: ignore[attr-defined]
        return method

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[object, ...]:
        return ParallelMethod, (self.module, self.name)

    def __call__(self, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting():
            return torch.compiler.disable(ParallelMethod.__call__)(self, *args, **kwargs)
        if torch.compiler.is_exporting() or is_routed(self.module):
            return self.__wrapped__(*args, **kwargs)
        caller = sys._getframe(1).f_locals.get("self")
        if isinstance(caller, nn.Module) and caller is not self.module and caller.forward is self:
            # A shallow copy of the module has the original's stand-in.
            caller.forward = ParallelMethod(caller, self.name)
            return caller.forward(*args, **kwargs)
        wrapper = DataParallel.__new__(DataParallel)  # its `__init__` might move the module
        nn.Module.__init__(wrapper)
        wrapper._modules["module"] = self.module
        if self.name == "forward":
            return wrapper._run(self.module, (args, kwargs), self)
        return wrapper._run_method(self.__wrapped__, *args, **kwargs)
