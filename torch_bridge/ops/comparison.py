"""Comparisons, logic, bitwise operators, and the selections built on them."""

import functools
import operator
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
    register_elementwise,
)


def _comparable(first: Operand, second: Operand) -> tuple[Array, Array]:
    dtype = common_dtype(first, second)
    return cast(first, dtype), cast(second, dtype)


def _compare(compare: Callable[[Array, Array], Array], first: Operand, second: Operand) -> Array:
    return compare(*_comparable(first, second))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    register_op(f"aten.{_name}")(functools.partial(_compare, getattr(operator, _name)))

for _name in ("isnan", "isinf", "isposinf", "isneginf", "signbit"):
    register_op(f"aten.{_name}")(getattr(jnp, _name))


def _ignoring_nan(extreme: Callable, x: Array, other: Array) -> Array:
    takes_x = jnp.isnan(other)
    if _gradient_at_tie("fmin") == 1:
        takes_x |= x == other
    return jnp.where(takes_x, x, jnp.where(jnp.isnan(x), other, extreme(x, other)))


_NAMESAKES = """logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor
    bitwise_not bitwise_left_shift bitwise_right_shift maximum minimum"""
register_elementwise(
    **{name: getattr(jnp, name) for name in _NAMESAKES.split()},
    __lshift__=jnp.left_shift,
    __rshift__=jnp.right_shift,
    fmax=functools.partial(_ignoring_nan, jnp.maximum),
    fmin=functools.partial(_ignoring_nan, jnp.minimum),
)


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


@register_op("aten.clamp", "aten.clamp_min")
def clamp(x: Array, min: Operand | None = None, max: Operand | None = None) -> Array:
    x = as_result(x)
    y = x if min is None else _limit(x, min, jnp.maximum, jnp.less)
    y = y if max is None else _limit(y, max, jnp.minimum, jnp.greater)
    if isinstance(min, Array) and isinstance(max, Array):
        # Where the bounds coincide, they get no share of a tie.
        low, high = as_result(min), as_result(max)
        floor = low if _gradient_at_tie("equal bounds") else lax.stop_gradient(low)
        pinned = jnp.where(x < low, floor, jnp.where(x > high, high, x))
        y = jnp.where(low == high, pinned, y)
    return y


register_op("aten.clamp_max")(lambda x, max: clamp(x, None, max))


def _limit(x: Array, bound: Operand, extreme: Callable, is_beyond: Callable) -> Array:
    share = _gradient_at_tie("scalar bound" if isinstance(bound, Number) else "tensor bound")
    bound = as_result(bound)
    if share == 0.5 or not is_inexact(x):
        return extreme(x, bound)
    takes_bound = is_beyond(x, bound) | jnp.isnan(bound)
    return jnp.where(takes_bound if share else takes_bound | (x == bound), bound, x)


@functools.cache
def _gradient_at_tie(case: str) -> float:
    """Asks torch, since its gradient at a tie is 1, 1/2 or 0, depending on its release."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        ties = {
            "scalar bound": x.clamp(min=0.0),
            "tensor bound": x.clamp(min=x.detach()),
            "equal bounds": (x.detach() - 1).clamp(x, x.detach()),
            "fmin": x.fmin(x.detach()),
        }
        return torch.autograd.grad(ties[case], x)[0].item()
