"""Matrix products."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from torch_bridge._base import register_op
from torch_bridge.ops._promotion import Number, compute_dtype, promote, result_dtype
from torch_bridge.ops.arithmetic import scaled


def _product(x: Array, y: Array) -> Array:
    # Half-precision operands stay narrow, for the hardware's sake, and accumulate in float32.
    return jnp.matmul(x, y, preferred_element_type=compute_dtype(result_dtype()))


@register_op("aten.mm", "aten.bmm", "aten.mv", "aten.dot", "aten.matmul", "aten._int_mm")
def matmul(x: Array, y: Array, out_dtype: object = None) -> Array:
    return _product(x, y)


@register_op("aten.vdot")
def vdot(x: Array, y: Array) -> Array:
    return _product(x.conj(), y)


@register_op("aten.linear")
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    dtype = compute_dtype(result_dtype())
    y = jnp.tensordot(x, weight, (-1, -1), preferred_element_type=dtype)
    return y if bias is None else y + bias.astype(dtype)


def _add_product(x: Array, product: Array, beta: Number, alpha: Number) -> Array:
    x, product = promote(x, product)
    product = scaled(product, alpha)
    return product if beta == 0 else scaled(x, beta) + product  # Zero times NaN is zero here.


@register_op("aten.addmm.default", "aten.addmv", "aten.baddbmm.default")
def addmm(x: Array, first: Array, second: Array, *, beta: Number = 1, alpha: Number = 1) -> Array:
    return _add_product(x, _product(first, second), beta, alpha)


@register_op("aten.addbmm")
def addbmm(x: Array, first: Array, second: Array, *, beta: Number = 1, alpha: Number = 1) -> Array:
    return _add_product(x, _product(first, second).sum(0), beta, alpha)


@register_op("aten.addr")
def addr(x: Array, first: Array, second: Array, *, beta: Number = 1, alpha: Number = 1) -> Array:
    first, second = promote(first, second)
    return _add_product(x, jnp.outer(first, second), beta, alpha)


@register_op("aten.einsum")
def einsum(equation: str, tensors: Sequence[Array], *, path: Sequence[int] | None = None) -> Array:
    dtype = result_dtype()
    operands = [x.astype(dtype) for x in tensors]
    return jnp.einsum(equation, *operands, preferred_element_type=compute_dtype(dtype))


@register_op("aten.bilinear")
def bilinear(x1: Array, x2: Array, weight: Array, bias: Array | None = None) -> Array:
    y = einsum("...i,oij,...j->...o", [x1, weight, x2])
    return y if bias is None else y + bias
