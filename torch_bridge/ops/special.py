"""Special functions."""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from .._registry import register_op
from ._promotion import Operand, promote, promoting

_FUNCTIONS = {
    "erf": special.erf,
    "erfc": special.erfc,
    "erfinv": special.erfinv,
    "i0": special.i0,
    "igamma": special.gammainc,
    "igammac": special.gammaincc,
    "lgamma": special.gammaln,
    "special_i0e": special.i0e,
    "special_i1e": special.i1e,
    "special_ndtri": special.ndtri,
}
for _name, _function in _FUNCTIONS.items():
    register_op(f"aten.{_name}")(promoting(_function))  # type: ignore[arg-type]


@register_op("aten.special_i1")
def i1(x: Array) -> Array:
    return special.i1(promote(x)[0])


@register_op("aten.special_zeta")
def zeta(x: Operand, q: Operand) -> Array:
    return special.zeta(*promote(x, q))


@register_op("aten.digamma")
def digamma(x: Array) -> Array:
    (x,) = promote(x)
    return jnp.where(x == 0, -1 / lax.stop_gradient(x), special.digamma(x))


@register_op("aten.polygamma")
def polygamma(n: int, x: Array) -> Array:
    return digamma(x) if n == 0 else lax.polygamma(*promote(n, x))


@register_op("aten.logit")
def logit(x: Array, eps: float | None = None) -> Array:
    (x,) = promote(x)
    if eps is not None and eps >= 0:
        x = jnp.where(x < eps, eps, jnp.where(x > 1 - eps, 1 - eps, x))
    return jnp.log(x / (1 - x))


@register_op("aten.xlogy")
def xlogy(x: Operand, y: Operand) -> Array:
    x, y = promote(x, y)
    return x * jnp.log(jnp.where((x == 0) & (y <= 0), 1, y))


@register_op("aten.special_xlog1py")
def xlog1py(x: Operand, y: Operand) -> Array:
    x, y = promote(x, y)
    return x * jnp.log1p(jnp.where((x == 0) & (y <= -1), 0, y))
