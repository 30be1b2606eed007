"""Exponentials, logarithms, roots and trigonometry."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from torch_bridge.ops._promotion import register_elementwise


def _exact_at_powers(estimate: Array, x: Array, base: int) -> Array:
    """The logarithm of a whole power must be whole, since models take `log2(x).floor()`."""
    if jnp.iscomplexobj(x):
        return estimate
    whole = jnp.round(estimate)
    is_exact = jnp.isfinite(whole) & (base**whole == x)
    return estimate + lax.stop_gradient(jnp.where(is_exact, whole - estimate, 0))


def _atan2(y: Array, x: Array) -> Array:
    # At the origin torch gives no gradient, where JAX gives NaN.
    at_origin = (x == 0) & (y == 0)
    y, x = (jnp.where(at_origin, lax.stop_gradient(side), side) for side in (y, x))
    return jnp.atan2(y, jnp.where(at_origin, jnp.where(jnp.signbit(x), -1, 1), x))


# Differentiating the steps of jnp.hypot overflows long before the result does.
_hypot = jax.custom_jvp(jnp.hypot)
_hypot.defjvps(
    lambda change, length, x, y: change * (x / jnp.where(length == 0, 1, length)),
    lambda change, length, x, y: change * (y / jnp.where(length == 0, 1, length)),
)


def _logaddexp(x: Array, y: Array) -> Array:
    if not jnp.iscomplexobj(x):
        return jnp.logaddexp(x, y)
    # Torch keeps the larger operand's branch of the logarithm, where JAX takes the principal one.
    larger, smaller = jnp.where(x.real < y.real, y, x), jnp.where(x.real < y.real, x, y)
    return larger + jnp.log1p(jnp.exp(smaller - larger))


_NAMESAKES = """acos acosh asin asinh atan atanh cos cosh deg2rad exp expm1 log log1p logaddexp2
    rad2deg sin sinc sinh sqrt tan tanh"""
register_elementwise(
    **{name: getattr(jnp, name) for name in _NAMESAKES.split()},
    rsqrt=lax.rsqrt,
    sigmoid=lax.logistic,
    exp2=lambda x: 2**x,  # jnp.exp2 is inexact at whole numbers
    log2=lambda x: _exact_at_powers(jnp.log2(x), x, base=2),
    log10=lambda x: _exact_at_powers(jnp.log10(x), x, base=10),
    atan2=_atan2,
    hypot=_hypot,
    logaddexp=_logaddexp,
)
