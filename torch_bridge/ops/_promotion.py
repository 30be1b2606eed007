"""Torch's type promotion, which differs from JAX's for scalars, 0-d tensors and integers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.typing import DTypeLike

from torch_bridge._base import current_op, jax_dtype, register_op, torch_dtype

Number = bool | int | float | complex
Operand = jax.Array | Number


def result_shape() -> tuple[int, ...]:
    """The shape that torch gives the (first) result of the operator being lowered."""
    return jax.tree.leaves(current_op.get().result)[0].shape


def result_dtype() -> np.dtype:
    """The dtype that torch gives the (first) result of the operator being lowered."""
    return jax.tree.leaves(current_op.get().result)[0].dtype


def compute_dtype(dtype: DTypeLike) -> np.dtype:
    """Torch computes in float32 what it stores in half precision."""
    dtype = np.dtype(dtype)
    is_half = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if is_half else dtype


def common_dtype(first: Operand, second: Operand) -> np.dtype:
    """The dtype in which torch compares two operands."""

    def stand_in(operand: Operand) -> Any:
        if isinstance(operand, Number):
            return operand
        return torch.empty((0,) * operand.ndim, dtype=torch_dtype(operand.dtype), device="meta")

    return jax_dtype(torch.result_type(stand_in(first), stand_in(second)))


def cast(value: Operand, dtype: DTypeLike) -> jax.Array:
    """Converts an array or a Python number as `Tensor.to` does."""
    dtype = np.dtype(dtype)
    if isinstance(value, Number):
        return _constant(value, dtype)
    value = jnp.asarray(value)
    if dtype == np.bool_:
        return value if value.dtype == dtype else value != 0
    if jnp.iscomplexobj(value) and dtype.kind != "c":
        value = value.real
    if dtype.kind in "iu" and dtype.itemsize < 4 and is_inexact(value):
        value = value.astype(np.int32)  # Torch wraps around where XLA would saturate.
    return value.astype(dtype)


def promote(*operands: Operand) -> list[jax.Array]:
    """Casts operands to the dtype in which torch computes the result."""
    dtype = compute_dtype(result_dtype())
    return [cast(operand, dtype) for operand in operands]


def register_elementwise(**functions: Callable[..., jax.Array]) -> None:
    """Registers each function for `aten.<its keyword>`. It gets promoted operands."""
    for name, function in functions.items():
        register_op(f"aten.{name}")(lambda *xs, f=function: f(*promote(*xs)))


def widen(x: jax.Array) -> jax.Array:
    return x.astype(compute_dtype(x.dtype))


def as_result(value: Operand) -> jax.Array:
    """Rounds to the result's dtype, then widens, so that sums keep their precision.

    That includes the sum that the backward pass makes of a broadcast.
    """
    return widen(cast(value, result_dtype()))


def is_inexact(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def check_fits(value: Number, dtype: np.dtype) -> None:
    """Refuses an integer constant that int32 would wrap."""
    if dtype != np.int32 or isinstance(value, complex) or -(2**31) <= value < 2**31:
        return
    raise OverflowError(
        f"The constant {value} in {current_op.get().module_path or 'the model'} does not fit "
        "int32. Call `.long()` on the tensor first."
    )


def _constant(value: Number, dtype: np.dtype) -> jax.Array:
    check_fits(value, dtype)
    if isinstance(value, complex) and dtype.kind not in "bc":
        value = value.real
    with np.errstate(over="ignore", invalid="ignore"):  # Too large a float is infinite in torch.
        return jnp.asarray(np.asarray(value).astype(dtype))
