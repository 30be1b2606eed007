"""Exponentials, logarithms, roots and trigonometry."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from torch_bridge._base import register_op
from torch_bridge.ops._promotion import promote, promoting

_FUNCTIONS = {
    "acos": jnp.acos,
    "acosh": jnp.acosh,
    "asin": jnp.asin,
    "asinh": jnp.asinh,
    "atan": jnp.atan,
    "atanh": jnp.atanh,
    "cos": jnp.cos,
    "cosh": jnp.cosh,
    "deg2rad": jnp.deg2rad,
    "exp": jnp.exp,
    "expm1": jnp.expm1,
    "log": jnp.log,
    "log1p": jnp.log1p,
    "logaddexp2": jnp.logaddexp2,
    "rad2deg": jnp.rad2deg,
    "rsqrt": lax.rsqrt,
    "sigmoid": lax.logistic,
    "sin": jnp.sin,
    "sinc": jnp.sinc,
    "sinh": jnp.sinh,
    "sqrt": jnp.sqrt,
    "tan": jnp.tan,
    "tanh": jnp.tanh,
}
for _name, _function in _FUNCTIONS.items():
    register_op(f"aten.{_name}")(promoting(_function))  # type: ignore[arg-type]


@register_op("aten.exp2")
def exp2(x: Array) -> Array:
    return 2 ** promote(x)[0]  # jnp.exp2 is inexact at whole numbers.


@register_op("aten.log2")
def log2(x: Array) -> Array:
    (x,) = promote(x)
    return _exact_at_powers(jnp.log2(x), x, base=2)


@register_op("aten.log10")
def log10(x: Array) -> Array:
    (x,) = promote(x)
    return _exact_at_powers(jnp.log10(x), x, base=10)


def _exact_at_powers(estimate: Array, x: Array, base: int) -> Array:
    """The logarithm of a whole power must be whole, since models take `log2(x).floor()`."""
    if jnp.iscomplexobj(x):
        return estimate
    whole = jnp.round(estimate)
    is_exact = jnp.isfinite(whole) & (base**whole == x)
    return estimate + lax.stop_gradient(jnp.where(is_exact, whole - estimate, 0))


@register_op("aten.atan2")
def atan2(y: Array, x: Array) -> Array:
    y, x = promote(y, x)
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
register_op("aten.hypot")(promoting(_hypot))


@register_op("aten.logaddexp")
def logaddexp(x: Array, y: Array) -> Array:
    x, y = promote(x, y)
    if not jnp.iscomplexobj(x):
        return jnp.logaddexp(x, y)
    # Torch keeps the larger operand's branch of the logarithm, where JAX takes the principal one.
    larger, smaller = jnp.where(x.real < y.real, y, x), jnp.where(x.real < y.real, x, y)
    return larger + jnp.log1p(jnp.exp(smaller - larger))
