"""Special functions."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from torch_bridge._base import register_op
from torch_bridge.ops._promotion import promote, register_elementwise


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


def _erfcx(x: Array) -> Array:
    # From 8 on, where erfc soon underflows, the continued fraction needs only a few terms.
    near, far = jnp.where(x < 8, x, 0), jnp.where(x < 8, 8, x)
    fraction = far
    for term in range(16, 0, -1):
        fraction = far + term / 2 / fraction
    return jnp.where(x < 8, jnp.exp(near**2) * lax.erfc(near), 1 / (math.sqrt(math.pi) * fraction))


def _log_ndtr(x: Array) -> Array:
    t = x / math.sqrt(2)
    low, high = jnp.where(t < 0, t, 0), jnp.where(t < 0, 0, t)
    return jnp.where(t < 0, jnp.log(_erfcx(-low) / 2) - low**2, jnp.log1p(-lax.erfc(high) / 2))


def _unless_zero(x: Array, y: Array, pole: int) -> Array:
    """`y`, but where `x` is 0, with a finite logarithm: 0 times any is 0."""
    return jnp.where((x == 0) & ((y <= pole) | jnp.isinf(y)), pole + 1, y)


def _dirichlet_grad(x: Array, alpha: Array, total: Array) -> Array:
    """How a share `x` of a Dirichlet sample moves with its `alpha`, divided by `1 - x`.

    The share has the law Beta(a, b), whose distribution function is a known factor times a
    continued fraction (DLMF 8.17.22). That converges below the mean, so above it `1 - x` is taken.
    """
    swaps = x * (total + 2) > alpha + 1
    t = jnp.where(swaps, 1 - x, x)
    a, b = jnp.where(swaps, total - alpha, alpha), jnp.where(swaps, alpha, total - alpha)

    def fraction(a: Array, b: Array) -> Array:
        def outwards(tail: Array, m: Array) -> tuple[Array, None]:
            even = (m + 1) * (b - m - 1) * t / ((a + 2 * m + 1) * (a + 2 * m + 2))
            odd = -(a + m) * (a + b + m) * t / ((a + 2 * m) * (a + 2 * m + 1))
            return 1 + odd / (1 + even / tail), None

        return 1 / lax.scan(outwards, jnp.ones_like(t), jnp.arange(200.0, dtype=t.dtype)[::-1])[0]

    value, change = jax.jvp(fraction, (a, b), ((~swaps).astype(t.dtype), swaps.astype(t.dtype)))
    of_factor = jnp.log(x) - special.digamma(alpha) + special.digamma(total) - ~swaps / a
    return jnp.where(swaps, x, -x) / a * (value * of_factor + change)


register_elementwise(
    erf=special.erf,
    erfc=special.erfc,
    erfinv=special.erfinv,
    i0=special.i0,
    igamma=special.gammainc,
    igammac=special.gammaincc,
    lgamma=special.gammaln,
    digamma=functools.partial(_polygamma, 0),
    special_i0e=special.i0e,
    special_i1=special.i1,
    special_i1e=special.i1e,
    special_modified_bessel_i0=special.i0,
    special_modified_bessel_i1=special.i1,
    special_ndtri=special.ndtri,
    special_erfcx=_erfcx,
    special_log_ndtr=_log_ndtr,
    special_zeta=lambda s, q: _zeta(*jnp.broadcast_arrays(s, q)),
    xlogy=lambda x, y: x * jnp.log(_unless_zero(x, y, pole=0)),
    special_xlog1py=lambda x, y: x * jnp.log1p(_unless_zero(x, y, pole=-1)),
    _dirichlet_grad=_dirichlet_grad,
)
