"""Special functions."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from torch_bridge._base import register_op
from torch_bridge.ops._promotion import Operand, promote, promoting

_FUNCTIONS = {
    "erf": special.erf,
    "erfc": special.erfc,
    "erfinv": special.erfinv,
    "i0": special.i0,
    "igamma": special.gammainc,
    "igammac": special.gammaincc,
    "lgamma": special.gammaln,
    "special_i0e": special.i0e,
    "special_i1": special.i1,
    "special_i1e": special.i1e,
    "special_modified_bessel_i0": special.i0,
    "special_modified_bessel_i1": special.i1,
    "special_ndtri": special.ndtri,
}
for _name, _function in _FUNCTIONS.items():
    register_op(f"aten.{_name}")(promoting(_function))  # type: ignore[arg-type]


@jax.custom_jvp
def _zeta(s: Array, q: Array) -> Array:
    # XLA's series is inaccurate below zero, so the negative terms are summed by reflection.
    reflects = (q < 0) & (q % 1 != 0)
    start = jnp.where(reflects, q % 1, q)
    negative_terms = (-1) ** s * (lax.zeta(s, 1 - start) - lax.zeta(s, 1 - q))
    total = lax.zeta(s, start) + jnp.where(reflects, negative_terms, 0)
    is_pole = (s == 1) | ((q <= 0) & (q % 1 == 0))
    return jnp.where(s < 1, jnp.nan, jnp.where(is_pole, jnp.inf, total))


_zeta.defjvps(None, lambda change, _, s, q: -s * _zeta(s + 1, q) * change)


@register_op("aten.special_zeta")
def zeta(s: Operand, q: Operand) -> Array:
    return _zeta(*jnp.broadcast_arrays(*promote(s, q)))


def _trigamma(x: Array) -> Array:
    """Six steps of the recurrence, then the asymptotic series, cut off where torch cuts it."""
    z = jnp.where(x < 0.5, 1 - x, x)
    far = z + 6
    tail = 1 / far + 1 / (2 * far**2) + 1 / (6 * far**3) - 1 / (30 * far**5) + 1 / (42 * far**7)
    total = sum(1 / (z + step) ** 2 for step in range(6)) + tail
    return jnp.where(x < 0.5, (jnp.pi / jnp.sin(jnp.pi * x)) ** 2 - total, total)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _polygamma(n: int, x: Array) -> Array:
    if n == 0:
        return jnp.where(x == 0, -1 / x, special.digamma(x))
    if n == 1:
        return _trigamma(x)
    return (-1.0) ** (n + 1) * math.factorial(n) * _zeta(jnp.full_like(x, n + 1), x)


@_polygamma.defjvp
def _polygamma_jvp(n: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _polygamma(n, *primals), _polygamma(n + 1, *primals) * tangents[0]


@register_op("aten.polygamma")
def polygamma(n: int, x: Array) -> Array:
    return _polygamma(n, *promote(x))


@register_op("aten.digamma")
def digamma(x: Array) -> Array:
    return polygamma(0, x)


@register_op("aten.logit")
def logit(x: Array, eps: float | None = None) -> Array:
    (x,) = promote(x)
    if eps is not None and eps >= 0:
        x = jnp.where(x < eps, eps, jnp.where(x > 1 - eps, 1 - eps, x))
    return jnp.log(x / (1 - x))


@register_op("aten.xlogy")
def xlogy(x: Operand, y: Operand) -> Array:
    x, y = promote(x, y)
    return x * jnp.log(jnp.where((x == 0) & ((y <= 0) | jnp.isinf(y)), 1, y))


@register_op("aten.special_xlog1py")
def xlog1py(x: Operand, y: Operand) -> Array:
    x, y = promote(x, y)
    return x * jnp.log1p(jnp.where((x == 0) & ((y <= -1) | jnp.isinf(y)), 0, y))


@register_op("aten.special_erfcx")
def erfcx(x: Array) -> Array:
    (x,) = promote(x)
    # From 8 on, where erfc soon underflows, the continued fraction needs only a few terms.
    near, far = jnp.where(x < 8, x, 0), jnp.where(x < 8, 8, x)
    fraction = far
    for term in range(16, 0, -1):
        fraction = far + term / 2 / fraction
    return jnp.where(x < 8, jnp.exp(near**2) * lax.erfc(near), 1 / (math.sqrt(math.pi) * fraction))


@register_op("aten.special_log_ndtr")
def log_ndtr(x: Array) -> Array:
    t = promote(x)[0] / math.sqrt(2)
    low, high = jnp.where(t < 0, t, 0), jnp.where(t < 0, 0, t)
    return jnp.where(t < 0, jnp.log(erfcx(-low) / 2) - low**2, jnp.log1p(-lax.erfc(high) / 2))
