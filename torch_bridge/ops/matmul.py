"""Matrix products."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from torch_bridge._base import register_op
from torch_bridge.ops._promotion import Number, compute_dtype, is_inexact, promote, result_dtype
from torch_bridge.ops.arithmetic import scaled

Product = Callable[..., Array]


def wide_product(product: Product, x: Array, y: Array) -> Array:
    """`product(x, y)`, in at least float32, so that a bias is added before it is rounded.

    Half-precision operands stay narrow in both passes, which is what makes them fast.
    """
    wide = compute_dtype(jnp.result_type(x, y))
    if x.dtype == wide or x.dtype != y.dtype:
        return product(x, y)
    return _accumulated(product, x, y)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _accumulated(product: Product, x: Array, y: Array) -> Array:
    return product(x, y, preferred_element_type=jnp.float32)


@functools.partial(_accumulated.defjvp, symbolic_zeros=True)
def _(product: Product, primals: tuple[Array, Array], tangents: tuple) -> tuple[Array, Array]:
    (x, y), (dx, dy) = primals, tangents
    pairs = [pair for pair in ((dx, y), (x, dy)) if SymbolicZero not in map(type, pair)]
    terms = [product(*pair).astype(jnp.float32) for pair in pairs]
    return _accumulated(product, x, y), functools.reduce(jnp.add, terms)


def _product(x: Array, y: Array) -> Array:
    return wide_product(jnp.matmul, x, y)


@register_op("aten.mm", "aten.bmm", "aten.mv", "aten.dot", "aten.matmul", "aten._int_mm")
def matmul(x: Array, y: Array, out_dtype: object = None) -> Array:
    if is_inexact(x) and x.dtype != result_dtype():
        return _product(x, y)
    return jnp.matmul(x, y, preferred_element_type=result_dtype())


@register_op("aten.linear")
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    product = functools.partial(jnp.tensordot, axes=(-1, -1))
    if bias is None:
        return product(x, weight)
    y = wide_product(product, x, weight)
    return y + bias.astype(y.dtype)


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


@register_op("aten.einsum")
def einsum(equation: str, tensors: Sequence[Array], *, path: Sequence[int] | None = None) -> Array:
    dtype = result_dtype()
    operands = [x.astype(dtype) for x in tensors]
    return jnp.einsum(equation, *operands, preferred_element_type=dtype)


@register_op("aten.bilinear")
def bilinear(x1: Array, x2: Array, weight: Array, bias: Array | None = None) -> Array:
    y = einsum("...i,oij,...j->...o", [x1, weight, x2])
    return y if bias is None else y + bias
