"""Mixed precision, by torch's own rules."""

import contextlib
from collections.abc import Iterator

import jax
import torch
from jax.typing import DTypeLike

from torch_bridge._base.tensors import torch_dtype

# A context of JAX's own, so that a jitted function is traced anew when it changes.
_dtype = jax.make_user_context()


@contextlib.contextmanager
def autocast(dtype: DTypeLike | torch.dtype) -> Iterator[None]:
    """Converted modules called inside compute as their sources do under `torch.autocast("cpu")`.

    Convolutions and matrix products run in `dtype`, which is bfloat16 or float16. Weights and
    batch-norm statistics keep their own.
    """
    chosen = dtype if isinstance(dtype, torch.dtype) else torch_dtype(dtype)
    if chosen not in (torch.bfloat16, torch.float16):
        raise ValueError(f"`autocast` takes bfloat16 or float16, but got {dtype}.")
    with _dtype(chosen):
        yield


def autocast_dtype() -> torch.dtype | None:
    return _dtype.value
