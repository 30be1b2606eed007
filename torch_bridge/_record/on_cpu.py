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
from torch_bridge._record.patches import recording_lock, replaced, wrapped

_TENSOR_TYPES = [
    f"{name}Tensor"
    for name in (
        "Float",
        "Double",
        "Half",
        "BFloat16",
        "Long",
        "Int",
        "Short",
        "Char",
        "Byte",
        "Bool",
    )
]
_CPU_TYPES = {getattr(torch.cuda, name): getattr(torch, name) for name in _TENSOR_TYPES}
#: What functions of `torch.cuda` give in place of asking a GPU.
_CUDA_ANSWERS = {
    **dict.fromkeys(["synchronize", "set_device", "empty_cache"]),
    "current_device": 0,
}


def call_on_cpu(function: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
    """Calls a torch function with the CPU in the place of any device."""
    if function in (Tensor.cuda, Tensor.pin_memory):
        return args[0]
    if function is Tensor.to and len(args) > 1 and _is_device(args[1]):
        args = args[0], "cpu", *args[2:]
    if function is Tensor.type:
        args, kwargs = tuple(map(_cpu_type, args)), {k: _cpu_type(x) for k, x in kwargs.items()}
    if _is_device(kwargs.get("device")):
        kwargs = kwargs | {"device": "cpu"}
    if kwargs.get("pin_memory"):
        kwargs = kwargs | {"pin_memory": False}
    return function(*args, **kwargs)


def _is_device(value: object) -> bool:
    return isinstance(value, str | torch.device) or type(value) is int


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
    with contextlib.ExitStack() as stack:
        stack.enter_context(recording_lock)
        stack.enter_context(wrapped(nn.SyncBatchNorm, "forward", _plain_batch_norm))
        stack.enter_context(wrapped(nn.Module, "to", _module_to))
        if not torch.cuda.is_available():
            for name in _TENSOR_TYPES:
                stack.enter_context(replaced(torch.cuda, name, getattr(torch, name)))
            for name, answer in _CUDA_ANSWERS.items():
                stack.enter_context(wrapped(torch.cuda, name, _answering(answer)))
            for name in ("__enter__", "__exit__"):
                stack.enter_context(wrapped(torch.cuda.device, name, _answering(None)))
            stack.enter_context(wrapped(torch.cuda.device, "__init__", _answering(None)))
        yield


def _answering(answer: object) -> Callable[..., object]:
    return lambda original, *args, **kwargs: answer


def _plain_batch_norm(original: object, layer: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    return _BatchNorm.forward(layer, input)


def _module_to(
    original: Callable[..., object], module: nn.Module, *args: object, **kwargs: object
) -> object:
    """`Module.to` looks up a bare number among the GPUs before any tensor sees it."""
    args = ("cpu", *args[1:]) if args and _is_device(args[0]) else args
    return call_on_cpu(original, (module, *args), kwargs)
