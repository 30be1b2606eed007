"""Mixed precision, by torch's own rules."""

import contextlib
from collections.abc import Iterator
from typing import Literal

import jax
import torch
from jax.typing import DTypeLike

from torch_bridge._base.tensors import torch_dtype

Policy = Literal["cpu", "cuda"]

# Contexts of JAX's own, so that a jitted function is traced anew when they change.
_dtype = jax.make_user_context()
_policy = jax.make_user_context()


@contextlib.contextmanager
def autocast(dtype: DTypeLike | torch.dtype, *, policy: Policy | None = None) -> Iterator[None]:
    """Converted modules called inside compute as their sources do under `torch.autocast`.

    Convolutions and matrix products take operands in `dtype`, in both passes. Weights and
    batch-norm statistics keep their own dtypes. A model's `torch.autocast(..., enabled=False)` is
    honoured, whichever device type it names.

    Args:
        dtype: bfloat16 or float16. Nothing scales the loss, which float16 needs for training.
        policy: Whose list of operators to follow. CUDA's also keeps softmax, sums, `exp` and layer
            norm in float32. By default the CPU's on a CPU, and CUDA's on any accelerator.
    """
    chosen = dtype if isinstance(dtype, torch.dtype) else torch_dtype(dtype)
    if chosen not in (torch.bfloat16, torch.float16):
        raise ValueError(f"`autocast` takes bfloat16 or float16, but got {dtype}.")
    if policy not in (None, "cpu", "cuda"):
        raise ValueError(f"`policy` must be 'cpu', 'cuda' or None, but is {policy!r}.")
    with _dtype(chosen), _policy(policy or _policy.value):
        yield


def autocast_dtype() -> torch.dtype | None:
    return _dtype.value


def autocast_policy() -> Policy:
    return _policy.value or ("cpu" if default_platform() == "cpu" else "cuda")


def default_platform() -> str:
    """Where JAX puts a computation that is not told otherwise: "cpu", "gpu" or "tpu"."""
    device = jax.default_device.value
    return getattr(device, "platform", device) or jax.default_backend()
