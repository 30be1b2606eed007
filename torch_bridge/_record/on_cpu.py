"""Runs code that was written for GPUs, or for several processes, on the CPU of this one.

JAX decides where arrays live and synchronizes batch norm, so such code needs no GPU to be captured
or verified.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from torch_bridge._graph import Args, Kwargs
from torch_bridge._record.patches import patched, recording_lock, returning, shadowed

_KINDS = "Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool"
_TENSOR_TYPES = {f"{kind}Tensor": getattr(torch, f"{kind}Tensor") for kind in _KINDS}
_CPU_TYPES = {getattr(torch.cuda, name): kind for name, kind in _TENSOR_TYPES.items()}
#: What `torch.cuda` holds on a machine without a GPU.
_CUDA_STAND_INS = {
    **_TENSOR_TYPES,
    **{name: returning(None) for name in ("synchronize", "set_device", "empty_cache")},
    "current_device": returning(0),
    "device": returning(contextlib.nullcontext()),
}


def call_on_cpu(function: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
    """Calls a torch function with the CPU in the place of any device."""
    if function is Tensor.cuda:
        return args[0]
    if function is Tensor.to and len(args) > 1 and _is_device(args[1]):
        args = args[0], "cpu", *args[2:]
    if function is Tensor.type:
        args, kwargs = tuple(map(_cpu_type, args)), {k: _cpu_type(x) for k, x in kwargs.items()}
    if _is_device(kwargs.get("device")):
        kwargs = kwargs | {"device": "cpu"}
    return call_unpinned(function, args, kwargs)


def call_unpinned(function: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
    """Calls a torch function, but pins no memory."""
    if function is Tensor.pin_memory:
        return args[0]
    return function(*args, **kwargs | ({"pin_memory": False} if "pin_memory" in kwargs else {}))


def with_index(device: torch.device | None) -> torch.device | None:
    """A plain "cuda" names the current GPU."""
    is_current_gpu = device is not None and device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if is_current_gpu else device


def _is_device(value: object) -> bool:
    """Whether it names a place for values, which "meta" does not."""
    return (isinstance(value, str | torch.device) or type(value) is int) and str(value) != "meta"


def _cpu_type(value: object) -> object:
    if isinstance(value, str):
        return value.replace(".cuda", "")
    return _CPU_TYPES.get(value, value) if isinstance(value, type) else value


class OnCpu(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        return call_on_cpu(function, args, kwargs or {})


@contextlib.contextmanager
def without_gpus() -> Iterator[None]:
    """Covers the uses of a GPU that are no torch functions, which `call_on_cpu` never sees."""
    cuda = shadowed(torch.cuda, {} if torch.cuda.is_available() else _CUDA_STAND_INS)
    with recording_lock, cuda, without_process_groups(), patched("torch.nn.Module.to", _module_to):
        yield


def without_process_groups() -> contextlib.AbstractContextManager[None]:
    """`nn.SyncBatchNorm` becomes a plain batch norm."""

    def forward(original: object, layer: nn.SyncBatchNorm, input: Tensor) -> Tensor:
        return _BatchNorm.forward(layer, input)

    return patched("torch.nn.SyncBatchNorm.forward", forward)


def _module_to(
    original: Callable[..., object], module: nn.Module, *args: object, **kwargs: object
) -> object:
    args = ("cpu", *args[1:]) if args and _is_device(args[0]) else args
    return call_on_cpu(original, (module, *args), kwargs)
