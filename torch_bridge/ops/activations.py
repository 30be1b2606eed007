"""Activations and softmax. Each comparison is the one that gives torch's gradient at the kink."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_bridge._base import register_op
from torch_bridge.ops._promotion import register_elementwise, widen

register_op("aten.relu")(jax.nn.relu)
register_elementwise(silu=jax.nn.silu, mish=jax.nn.mish, log_sigmoid=jax.nn.log_sigmoid)


@register_op("aten.hardtanh")
def hardtanh(x: jax.Array, min_val: float = -1, max_val: float = 1) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.integer):
        limits = jnp.iinfo(x.dtype)
        return jnp.clip(x, max(int(min_val), limits.min), min(int(max_val), limits.max))
    return jnp.where(x >= max_val, max_val, jnp.where(x <= min_val, min_val, x))


@jax.custom_jvp
def _sixth(x: jax.Array) -> jax.Array:
    """Torch's gradient of `hardsigmoid` is the float32 nearest to 1/6, in float64 too."""
    return x / 6


_sixth.defjvps(lambda dx, *_: dx * np.float32(1 / 6))


@register_op("aten.hardsigmoid")
def hardsigmoid(x: jax.Array) -> jax.Array:
    return _sixth(hardtanh(widen(x), -3, 3) + 3)


@register_op("aten.hardswish")
def hardswish(x: jax.Array) -> jax.Array:
    x = widen(x)
    return x * (hardtanh(x, -3, 3) + 3) / 6


@register_op("aten.leaky_relu", "aten._prelu_kernel")
def leaky_relu(x: jax.Array, negative_slope: float | jax.Array = 0.01) -> jax.Array:
    return jnp.where(x > 0, x, widen(x) * negative_slope)


@register_op("aten.elu")
def elu(x: jax.Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> jax.Array:
    x = widen(x)
    negative = jnp.expm1(jnp.where(x > 0, 0, x) * input_scale)
    return scale * jnp.where(x > 0, x, alpha * negative)


@register_op("aten.celu")
def celu(x: jax.Array, alpha: float = 1) -> jax.Array:
    return elu(x, alpha, input_scale=1 / alpha)


@register_op("aten.gelu")
def gelu(x: jax.Array, *, approximate: str = "none") -> jax.Array:
    x = widen(x)
    if approximate == "tanh":
        return jax.nn.gelu(x, approximate=True)
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


@register_op("aten.softplus")
def softplus(x: jax.Array, beta: float = 1, threshold: float = 20) -> jax.Array:
    x = widen(x)
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


@register_op("aten._softmax")
def softmax(x: jax.Array, dim: int, half_to_float: bool = False) -> jax.Array:
    return jax.nn.softmax(jnp.atleast_1d(widen(x)), dim).reshape(x.shape)


@register_op("aten._log_softmax")
def log_softmax(x: jax.Array, dim: int, half_to_float: bool = False) -> jax.Array:
    return jax.nn.log_softmax(jnp.atleast_1d(widen(x)), dim).reshape(x.shape)


def softmax_or_zeros(x: jax.Array, dim: int) -> jax.Array:
    """Softmax in which a row that is all `-inf` gives zeros, with zero gradient, and not NaN."""
    peak = lax.stop_gradient(x).max(dim, keepdims=True, initial=-jnp.inf)
    empty = peak == -jnp.inf
    weights = jnp.exp(x - jnp.where(empty, 0, peak))
    return weights / jnp.where(empty, 1, weights.sum(dim, keepdims=True))
