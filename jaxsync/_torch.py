"""The seam to PyTorch, which is optional: a torch object can exist only once torch is imported."""

import sys
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_torch_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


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
