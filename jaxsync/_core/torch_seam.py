"""The seam to PyTorch, which is optional: a torch object can exist only once torch is imported."""

import contextlib
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxsync._core.narrowing import narrow
from jaxsync._gpu import keeps_current_gpu

_FEW_VALUES = 1 << 17
#: Torch would reuse a tensor's memory as soon as it is dropped, whatever XLA has queued on it.
_being_read: list[tuple[Any, object]] = []


def is_torch(value: object, kind: str) -> bool:
    """Whether `value` is an instance of `torch.<kind>`."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, getattr(torch, kind))


def is_tensor(value: object) -> bool:
    return is_torch(value, "Tensor")


def is_torch_module(value: object) -> bool:
    """Not for a converted module, which `isinstance` takes for one of its torch class."""
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(value), torch.nn.Module)


def is_torch_optimizer(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.optim.Optimizer)


def is_torch_wrapper(value: object) -> bool:
    return is_torch_module(value) and isinstance(value, sys.modules["torch"].nn.DataParallel)


def is_converted(value: object) -> bool:
    return "torch_bridge" in sys.modules and isinstance(value, bridge().TorchModule)


def tensor_to_numpy(tensor: Any) -> np.ndarray:
    """The tensor's values, in memory that may be shared with it."""
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:  # NumPy has no such type of its own
        return tensor.detach().view(torch.int16).numpy(force=True).view(jnp.bfloat16)
    return tensor.numpy(force=True)


@keeps_current_gpu
def tensor_to_jax(tensor: Any, name: str) -> jax.Array | np.ndarray:
    """A copy on the tensor's own device, by DLPack, in the dtype that JAX holds.

    The host has to see that int64 values fit. It reads a few, such as labels, whole.
    """
    torch = sys.modules["torch"]
    dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(str(tensor.dtype).removeprefix("torch.")))
    if dtype.kind == "i" and dtype.itemsize < tensor.itemsize:
        if tensor.numel() <= _FEW_VALUES:
            return narrow(tensor_to_numpy(tensor), name)
        narrow(np.array(torch.stack(tensor.aminmax()).tolist()), name)  # raises if they do not fit
    # A copy, since the step is asynchronous and a loader may reuse its buffer.
    copy = tensor.detach().to(
        getattr(torch, dtype.name), copy=True, memory_format=torch.contiguous_format
    )
    with torch.cuda.device_of(copy):  # torch exports from its current device only
        array = jax.dlpack.from_dlpack(copy).copy()
    _being_read[:] = [*(pair for pair in _being_read if not pair[0].is_ready()), (array, copy)]
    return array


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


@contextlib.contextmanager
def explaining_torch_code(loss_fn: Callable[..., object], *args: object) -> Iterator[None]:
    """Torch code fails on JAX arrays with errors such as "'int' object is not callable"."""
    try:
        yield
    except (TypeError, AttributeError, ValueError, NotImplementedError) as error:
        if "torch" not in sys.modules or not _is_torch_code(error, loss_fn, args):
            raise
        raise TypeError(
            f"`loss_fn` seems to be written in torch, but got JAX arrays ({error}). Pass "
            "`torch_bridge.function(loss_fn)`, inside which the model is the torch module and "
            "arrays are tensors. A criterion goes in as `torch_bridge.function(lambda model, "
            "batch: criterion(model(batch[0]), batch[1]))`."
        ) from error


def _is_torch_code(error: Exception, fn: Callable[..., object], args: tuple[object, ...]) -> bool:
    """Whether `fn` failed in torch's hands, or works when it is given tensors."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames}
    is_getattr = isinstance(error, AttributeError) and "converted module has no" in str(error)
    if "torch_bridge" in packages and not is_getattr:
        return False  # the code that failed did get tensors
    if "torch" in packages or re.search(r"(must be|expected) (tuple of )?Tensor", str(error)):
        return True
    try:
        bridge().function(fn)(*args)
    except Exception:
        return False
    return True
