"""Mixed precision, and the precision of float32 products, by torch's own rules."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

import jax
import torch
from jax.typing import DTypeLike

from torch_bridge._base.tensors import torch_dtype

Policy = Literal["cpu", "cuda"]

# Contexts of JAX's own, so that a jitted function is traced anew when they change.
_dtype = jax.make_user_context()
_policy = jax.make_user_context()

#: The operators that each of torch's three settings governs on a GPU.
_FAMILIES = {
    name: family
    for family, names in {
        "matmul": """mm bmm mv matmul linear bilinear einsum addmm addmv addbmm baddbmm
            scaled_dot_product_attention seeded_attention""",
        "conv": "convolution _convolution convolution_backward conv_tbc",
        "rnn": "lstm gru rnn_tanh rnn_relu",
    }.items()
    for name in names.split()
}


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


def float32_precision(op: object) -> str:
    """JAX's name for the precision that torch's settings now give this operator's products.

    By default that is TF32 for convolutions and recurrent layers, and float32 for all else. "high"
    is TF32 on a GPU, and three passes of bfloat16, which are more exact than that, on a TPU.
    """
    family = _FAMILIES.get(getattr(op, "__name__", "").partition(".")[0])
    return _precision_of(family) if family else "highest"


def _precision_of(family: str) -> str:
    backends: Any = torch.backends
    if family != "matmul" and backends.cudnn.enabled:
        return "high" if getattr(backends.cudnn, family).fp32_precision == "tf32" else "highest"
    if backends.cuda.matmul.fp32_precision != "tf32":
        return "highest"
    is_medium = backends.mkldnn.matmul.fp32_precision == "bf16"
    return "default" if is_medium else "high"


def precision_settings() -> tuple[str, ...]:
    return tuple(map(_precision_of, ("matmul", "conv", "rnn")))
