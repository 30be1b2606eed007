"""The seam to PyTorch, which is optional: a torch object can exist only once torch is imported."""

import sys
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx


def is_torch(value: Any, kind: str) -> bool:
    """Whether `value` is an instance of `torch.<kind>`."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, getattr(torch, kind))


def is_tensor(value: Any) -> bool:
    return is_torch(value, "Tensor")


def is_torch_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def is_torch_optimizer(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.optim.Optimizer)


def is_torch_wrapper(value: Any) -> bool:
    return is_torch_module(value) and isinstance(value, sys.modules["torch"].nn.DataParallel)


def is_converted(value: Any) -> bool:
    return "torch_bridge" in sys.modules and isinstance(value, bridge().TorchModule)


def tensor_to_numpy(tensor: Any) -> np.ndarray:
    """The tensor's values, in memory that may be shared with it."""
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:  # NumPy has no such type of its own
        return tensor.detach().view(torch.int16).numpy(force=True).view(jnp.bfloat16)
    return tensor.numpy(force=True)


def bridge() -> ModuleType:
    import torch_bridge

    return torch_bridge


def as_nnx(module: Any, argument: str = "module") -> nnx.Module:
    """An NNX module as it is, a torch module converted."""
    if is_torch_module(module):
        return bridge().convert(module)
    if isinstance(module, nnx.Module):
        return module
    raise TypeError(
        f"`{argument}` must be a flax.nnx.Module or a torch.nn.Module, but is a "
        f"{type(module).__name__}. Wrap a Linen module with "
        "`nnx.bridge.ToNNX(module, rngs=nnx.Rngs(0)).lazy_init(example)`."
    )


class TorchMirror:
    """A converted copy that follows a torch module which its owner goes on using."""

    def __init__(self) -> None:
        self._source: Any = None
        self._flags: list[bool] = []

    def read(self, source: Any) -> nnx.Module:
        flags = [module.training for module in source.modules()]
        flags += [parameter.requires_grad for parameter in source.parameters()]
        if source is self._source and flags == self._flags:
            bridge().load_state_dict(self._copy, source.state_dict())
        else:
            self._copy: nnx.Module = bridge().convert(source)
            self._source, self._flags = source, flags
        return self._copy

    def write_buffers(self) -> None:
        state = bridge().state_dict(self._copy)
        for name, buffer in self._source.named_buffers():
            if name in state:
                buffer.copy_(state[name])
