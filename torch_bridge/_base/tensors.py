"""Copies arrays between torch and JAX, and translates their dtypes."""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.typing import DTypeLike

from jaxsync.extend import narrow

# NumPy lacks these, so their bits cross over as integers of the same width.
_BITS = {
    "bfloat16": "int16",
    **dict.fromkeys(["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"], "int8"),
}
_NAMES = [
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("bool", "float16", "float32", "float64", "complex64", "complex128", *_BITS),
]
_NUMPY_DTYPES = {getattr(torch, name): jnp.dtype(name) for name in _NAMES}
_TORCH_DTYPES = {ours: theirs for theirs, ours in _NUMPY_DTYPES.items()}


@contextlib.contextmanager
def reading_no_values() -> Iterator[None]:
    """Around the bridge's bookkeeping. A watch would look at each `.shape` and `.dtype` in it."""
    with torch._C.DisableTorchFunction():
        yield


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    """The dtype that JAX holds such values in: a 32-bit one for 64 bits, unless x64 is on."""
    return jax.dtypes.canonicalize_dtype(_numpy_dtype(dtype))


def has_jax_dtype(dtype: torch.dtype) -> bool:
    return dtype in _NUMPY_DTYPES


def torch_dtype(dtype: DTypeLike) -> torch.dtype:
    if (found := _TORCH_DTYPES.get(jnp.dtype(dtype))) is None:
        raise TypeError(f"torch has no dtype for {dtype}. Cast the array to another one first.")
    return found


def to_jax(tensor: torch.Tensor | np.ndarray | np.generic, name: str = "A tensor") -> jax.Array:
    """A copy that shares no memory. Integers too large for JAX's dtype raise an error."""
    return jax.device_put(to_numpy(tensor, name))


def to_numpy(tensor: torch.Tensor | np.ndarray | np.generic, name: str = "A tensor") -> np.ndarray:
    """A copy in JAX's dtype, aligned so that JAX can adopt it without copying it again."""
    array = _numpy_view(tensor, name) if isinstance(tensor, torch.Tensor) else np.asarray(tensor)
    array = narrow(array, name)
    memory = np.empty(array.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def to_torch(array: object) -> torch.Tensor:
    """A copy on the CPU that shares no memory."""
    copy = np.array(array, order="C")
    bits = _BITS.get(copy.dtype.name)
    if bits is None:
        return torch.from_numpy(copy)
    return torch.from_numpy(copy.view(bits)).view(torch_dtype(copy.dtype))


def _numpy_dtype(dtype: torch.dtype) -> np.dtype:
    if dtype not in _NUMPY_DTYPES:
        raise TypeError(f"JAX has no dtype for {dtype}. Cast the tensor to another one first.")
    return _NUMPY_DTYPES[dtype]


def _numpy_view(tensor: torch.Tensor, name: str) -> np.ndarray:
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device, so it has no values. Load them first.")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"{name} is sparse, nested or quantized. Make it a plain dense tensor.")
    dtype = _numpy_dtype(tensor.dtype)
    if bits := _BITS.get(dtype.name):
        return tensor.detach().view(getattr(torch, bits)).numpy(force=True).view(dtype)
    return tensor.numpy(force=True)
