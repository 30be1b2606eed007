"""Comparisons, logic, bitwise operators, and the selections built on them."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_bridge._base import register_op
from torch_bridge.ops._promotion import (
    Number,
    Operand,
    as_result,
    cast,
    common_dtype,
    is_inexact,
    promote,
    promoting,
)


def _comparable(first: Operand, second: Operand) -> tuple[Array, Array]:
    dtype = common_dtype(first, second)
    return cast(first, dtype), cast(second, dtype)


def _comparison(compare: Callable[[Array, Array], Array]) -> Callable[[Operand, Operand], Array]:
    return lambda first, second: compare(*_comparable(first, second))


register_op("aten.eq")(_comparison(jnp.equal))
register_op("aten.ne")(_comparison(jnp.not_equal))
register_op("aten.lt")(_comparison(jnp.less))
register_op("aten.le")(_comparison(jnp.less_equal))
register_op("aten.gt")(_comparison(jnp.greater))
register_op("aten.ge")(_comparison(jnp.greater_equal))

register_op("aten.isnan")(jnp.isnan)
register_op("aten.isinf")(jnp.isinf)
register_op("aten.isposinf")(jnp.isposinf)
register_op("aten.isneginf")(jnp.isneginf)
register_op("aten.signbit")(jnp.signbit)

register_op("aten.logical_and")(promoting(jnp.logical_and))
register_op("aten.logical_or")(promoting(jnp.logical_or))
register_op("aten.logical_xor")(promoting(jnp.logical_xor))
register_op("aten.logical_not")(promoting(jnp.logical_not))

register_op("aten.bitwise_and")(promoting(jnp.bitwise_and))
register_op("aten.bitwise_or")(promoting(jnp.bitwise_or))
register_op("aten.bitwise_xor")(promoting(jnp.bitwise_xor))
register_op("aten.bitwise_not")(promoting(jnp.bitwise_not))
register_op("aten.bitwise_left_shift", "aten.__lshift__")(promoting(jnp.left_shift))
register_op("aten.bitwise_right_shift", "aten.__rshift__")(promoting(jnp.right_shift))

register_op("aten.maximum")(promoting(jnp.maximum))
register_op("aten.minimum")(promoting(jnp.minimum))


@register_op("aten.fmax")
def fmax(x: Array, other: Array) -> Array:
    return _ignoring_nan(jnp.maximum, *promote(x, other))


@register_op("aten.fmin")
def fmin(x: Array, other: Array) -> Array:
    return _ignoring_nan(jnp.minimum, *promote(x, other))


def _ignoring_nan(extreme: Callable, x: Array, other: Array) -> Array:
    takes_x = jnp.isnan(other)
    if _gradient_at_zero(_fmin_tie) == 1:
        takes_x |= x == other
    return jnp.where(takes_x, x, jnp.where(jnp.isnan(x), other, extreme(x, other)))


@register_op("aten.heaviside")
def heaviside(x: Array, values: Array) -> Array:
    return jnp.where(x == 0, values, x > 0)


@register_op("aten.where.self")
def where(condition: Array, x: Operand, other: Operand) -> Array:
    return jnp.where(condition, as_result(x), as_result(other))


@register_op("aten.masked_fill")
def masked_fill(x: Array, mask: Array, value: Operand) -> Array:
    return where(mask, value, x)


@register_op("aten.isin")
def isin(
    elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False
) -> Array:
    elements, test_elements = _comparable(elements, test_elements)
    return (elements[..., None] == test_elements.ravel()).any(-1) != invert


@register_op("aten.clamp")
def clamp(x: Array, min: Operand | None = None, max: Operand | None = None) -> Array:
    x = as_result(x)
    y = x if min is None else _limit(x, min, jnp.maximum, jnp.less)
    y = y if max is None else _limit(y, max, jnp.minimum, jnp.greater)
    if isinstance(min, Array) and isinstance(max, Array):
        # Where the bounds coincide, they get no share of a tie.
        low, high = as_result(min), as_result(max)
        floor = low if _gradient_at_zero(_below_equal_bounds) else lax.stop_gradient(low)
        pinned = jnp.where(x < low, floor, jnp.where(x > high, high, x))
        y = jnp.where(low == high, pinned, y)
    return y


@register_op("aten.clamp_min")
def clamp_min(x: Array, min: Operand) -> Array:
    return clamp(x, min, None)


@register_op("aten.clamp_max")
def clamp_max(x: Array, max: Operand) -> Array:
    return clamp(x, None, max)


def _limit(x: Array, bound: Operand, extreme: Callable, is_beyond: Callable) -> Array:
    share = _gradient_at_zero(_at_scalar_bound if isinstance(bound, Number) else _at_tensor_bound)
    bound = as_result(bound)
    if share == 0.5 or not is_inexact(x):
        return extreme(x, bound)
    takes_bound = is_beyond(x, bound) | jnp.isnan(bound)
    return jnp.where(takes_bound if share else takes_bound | (x == bound), bound, x)


@functools.cache
def _gradient_at_zero(probe: Callable[[torch.Tensor], torch.Tensor]) -> float:
    """Asks torch, since its gradient at a tie is 1, 1/2 or 0, depending on its release."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        return torch.autograd.grad(probe(x), x)[0].item()


def _at_scalar_bound(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(min=0.0)


def _at_tensor_bound(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(min=x.detach())


def _below_equal_bounds(bound: torch.Tensor) -> torch.Tensor:
    return (bound.detach() - 1).clamp(bound, bound.detach())


def _fmin_tie(x: torch.Tensor) -> torch.Tensor:
    return x.fmin(x.detach())
