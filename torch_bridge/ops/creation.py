"""New tensors, copies and casts. Torch's result gives the shape and dtype; devices are JAX's."""

import functools
import operator

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torch_bridge._base import register_op, to_jax, torch_dtype
from torch_bridge.ops._promotion import (
    Number,
    Operand,
    as_result,
    cast,
    check_fits,
    compute_dtype,
    result_dtype,
    result_shape,
)


def _filled(value: Operand) -> Array:
    return jnp.broadcast_to(as_result(value), result_shape())


@register_op("aten.zeros", "aten.zeros_like", "aten.new_zeros", "aten.zero")
@register_op("aten.empty", "aten.empty_like", "aten.new_empty", "aten._efficientzerotensor")
@register_op("aten.empty_strided", "aten.new_empty_strided", "aten.empty_permuted")
def zeros(*shape_arguments: object, **options: object) -> Array:
    return _filled(0)


@register_op("aten.ones", "aten.ones_like", "aten.new_ones")
def ones(*shape_arguments: object, **options: object) -> Array:
    return _filled(1)


@register_op("aten.full", "aten.full_like", "aten.fill")
def full(template: object, fill_value: Operand, **options: object) -> Array:
    return _filled(fill_value)


@register_op("aten.scalar_tensor", "aten._to_copy")
def convert(value: Operand, **options: object) -> Array:
    return cast(value, result_dtype())


@register_op("aten.copy")
def copy(x: Array, src: Operand, non_blocking: bool = False) -> Array:
    return _filled(src)


@register_op("aten.arange.default")
def arange_from_zero(end: float, **options: object) -> Array:
    return arange(0, end)


@register_op("aten.arange.start", "aten.arange.start_step")
def arange(start: float, end: float, step: float = 1, **options: object) -> Array:
    (length,), dtype = result_shape(), result_dtype()
    if dtype.kind in "iu":
        start, step = int(start), int(step)
        check_fits(start + step * max(length - 1, 0), dtype)
    elif not (start % 1 == step % 1 == 0 and abs(start) + abs(end) < 2**24):
        return _rounded(start + step * np.arange(length, dtype=np.float64))
    positions = jnp.arange(length, dtype=compute_dtype(dtype))
    if step != 1:
        positions = positions * cast(step, positions.dtype)
    return positions + cast(start, positions.dtype) if start else positions


def _rounded(table: np.ndarray) -> Array:
    """A constant that was computed in float64, which JAX may lack."""
    return jnp.asarray(table.astype(result_dtype()))


def _table(name: str, *numbers: Number, dtype: torch.dtype | None = None, **_: object) -> Array:
    """Has torch itself compute, once while tracing, an operator that takes only numbers."""
    op = operator.attrgetter(name)(torch.ops.aten)
    return to_jax(op(*numbers, dtype=dtype or torch_dtype(result_dtype()), device="cpu"))


for _name in (
    "bartlett_window",
    "blackman_window",
    "fft_fftfreq",
    "fft_rfftfreq",
    "hamming_window",
    "hann_window",
    "kaiser_window",
    "linspace.default",
    "logspace.default",
    "tril_indices",
    "triu_indices",
):
    register_op(f"aten.{_name}")(functools.partial(_table, _name))
