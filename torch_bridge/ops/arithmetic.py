"""Elementwise arithmetic and rounding."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from torch_bridge._base import register_op
from torch_bridge.ops._promotion import (
    Number,
    Operand,
    is_inexact,
    promote,
    register_elementwise,
    widen,
)


def scaled(x: Array, factor: Number) -> Array:
    return x if factor == 1 else x * promote(factor)[0]


@register_op("aten.add")
def add(x: Operand, other: Operand, alpha: Number = 1) -> Array:
    x, other = promote(x, other)
    return x + scaled(other, alpha)


@register_op("aten.sub")
def sub(x: Operand, other: Operand, alpha: Number = 1) -> Array:
    x, other = promote(x, other)
    return x - scaled(other, alpha)


@register_op("aten.rsub")
def rsub(x: Operand, other: Operand, alpha: Number = 1) -> Array:
    return sub(other, x, alpha)


register_elementwise(
    mul=jnp.multiply,
    neg=jnp.negative,
    reciprocal=jnp.reciprocal,
    gcd=jnp.gcd,
    lcm=jnp.lcm,
    fmod=jnp.fmod,
    remainder=jnp.remainder,
    floor=jnp.floor,
    ceil=jnp.ceil,
    trunc=jnp.trunc,
)


@register_op("aten.div")
def div(x: Operand, other: Operand, *, rounding_mode: str | None = None) -> Array:
    x, divisor = promote(x, other)
    if not is_inexact(x):
        return (
            x // divisor if rounding_mode == "floor" else lax.div(*jnp.broadcast_arrays(x, divisor))
        )
    if rounding_mode is None:
        return x / divisor if x.shape == divisor.shape else _exact_quotient(x, divisor)
    x, divisor = lax.stop_gradient((x, divisor))
    if rounding_mode == "trunc":
        return jnp.trunc(_exact_quotient(x, divisor))
    return jnp.where(divisor == 0, x / divisor, x // divisor)


@jax.custom_jvp
def _exact_quotient(x: Array, divisor: Array) -> Array:
    # XLA multiplies by the rounded reciprocal of a broadcast divisor, so that `(49 / 49).long()`
    # would be 0. It leaves alone one that seems to depend on `x`.
    return x / jnp.where(jnp.isnan(x), x, divisor)


_exact_quotient.defjvps(
    lambda change, quotient, x, divisor: jnp.broadcast_to(change / divisor, quotient.shape),
    lambda change, quotient, x, divisor: -change / divisor * quotient,
)


@register_op("aten.floor_divide")
def floor_divide(x: Operand, other: Operand) -> Array:
    return div(x, other, rounding_mode="floor")


@register_op("aten.pow")
def power(base: Operand, exponent: Operand) -> Array:
    x, y = promote(base, exponent)
    if not is_inexact(x):
        is_plain = type(exponent) is int and exponent >= 0
        return x**exponent if is_plain else _integer_power(x, y)
    if isinstance(exponent, int | float):
        if exponent in range(-3, 5):
            return lax.integer_pow(x, int(exponent))
        if abs(exponent) == 0.5:
            return jnp.sqrt(x) if exponent > 0 else lax.rsqrt(x)
        return x**y
    # 0 ** 0 is 1, with no gradient.
    return jnp.where((x == 0) & (y == 0), 1, x) ** y


def _integer_power(x: Array, y: Array) -> Array:
    if x.dtype == jnp.bool_:
        return x | ~y
    # jnp.power reads only an exponent's low six bits, and gives no meaning to negative ones.
    result = jnp.ones_like(x * y)
    square = x
    for bit in range(jnp.iinfo(y.dtype).max.bit_length()):
        result = jnp.where((y >> bit) & 1, result * square, result)
        square = square * square
    return jnp.where((y < 0) & (jnp.abs(x) != 1), 0, result)


@register_op("aten.abs")
def absolute(x: Array) -> Array:
    if jnp.issubdtype(x.dtype, jnp.floating):
        return x * sign(x)  # Unlike jnp.abs, this has no gradient at zero, or at NaN.
    return jnp.abs(x)


@register_op("aten.sign", "aten.sgn")
def sign(x: Array) -> Array:
    if jnp.iscomplexobj(x):
        return jnp.where(x == 0, 0, x / jnp.abs(jnp.where(x == 0, 1, x)))
    return (x > 0).astype(x.dtype) if x.dtype.kind in "bu" else jnp.where(x == x, jnp.sign(x), 0)


@register_op("aten.copysign")
def copysign(x: Operand, other: Operand) -> Array:
    x, other = promote(x, other)
    return absolute(x) * jnp.where(jnp.signbit(other), -1, 1).astype(x.dtype)


@register_op("aten.round")
def round_half_to_even(x: Array, *, decimals: int = 0) -> Array:
    if decimals == 0 or not is_inexact(x):
        return jnp.round(x)
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return jnp.round(div(x, scale)) * scale
    return div(jnp.round(widen(x) * scale), scale)


@register_op("aten.lerp")
def lerp(start: Array, end: Array, weight: Operand) -> Array:
    start, end, weight = promote(start, end, weight)
    span = end - start
    # Measuring from the nearer end makes both ends exact.
    return jnp.where(jnp.abs(weight) < 0.5, start + weight * span, end - (1 - weight) * span)


@register_op("aten.frexp")
def frexp(x: Array) -> tuple[Array, Array]:
    return jnp.frexp(widen(x))


@register_op("aten.nextafter")
def nextafter(x: Array, toward: Array) -> Array:
    dtype = jnp.promote_types(x.dtype, toward.dtype)
    x, toward = x.astype(dtype), lax.stop_gradient(toward.astype(dtype))
    start = lax.stop_gradient(x)
    moves = (start != toward) & jnp.isfinite(start)
    return jnp.nextafter(start, toward) + jnp.where(moves, x - start, 0)
