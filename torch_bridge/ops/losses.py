"""Losses whose decompositions have no finite gradient where torch's kernels have one.

Torch decomposes the other losses, and `rewrites.py` reduces them over the whole batch.
"""

import jax
import jax.numpy as jnp
import numpy as np

from torch_bridge._base import register_op
from torch_bridge.ops._promotion import widen
from torch_bridge.ops._whole_batch import MEAN, reduce_loss
from torch_bridge.ops.arithmetic import absolute


def _weighted(losses: jax.Array, weight: jax.Array | None) -> jax.Array:
    return losses if weight is None else losses * weight


@register_op("aten.huber_loss")
def huber_loss(
    x: jax.Array, target: jax.Array, reduction: int = MEAN, delta: float = 1
) -> jax.Array:
    near = jnp.minimum(error := absolute(widen(x) - target), delta)
    return reduce_loss(0.5 * near**2 + delta * (error - near), reduction)


@register_op("aten.smooth_l1_loss")
def smooth_l1_loss(
    x: jax.Array, target: jax.Array, reduction: int = MEAN, beta: float = 1
) -> jax.Array:
    if not beta:
        return reduce_loss(absolute(widen(x) - target), reduction)
    return huber_loss(x, target, reduction, beta) / beta


@jax.custom_jvp
def _binary_cross_entropy(p: jax.Array, target: jax.Array) -> jax.Array:
    """Torch bounds the logarithms and, separately, the gradient, so that both are finite at 0."""
    return (target - 1) * jnp.maximum(jnp.log1p(-p), -100) - target * jnp.maximum(jnp.log(p), -100)


_binary_cross_entropy.defjvps(
    lambda dp, _, p, target: dp * (p - target) / jnp.maximum(p * (1 - p), np.float32(1e-12)),
    lambda dtarget, _, p, target: dtarget * (jnp.log1p(-p) - jnp.log(p)),
)


@register_op("aten.binary_cross_entropy")
def binary_cross_entropy(
    x: jax.Array, target: jax.Array, weight: jax.Array | None = None, reduction: int = MEAN
) -> jax.Array:
    losses = _binary_cross_entropy(widen(x), widen(target).reshape(x.shape))
    return reduce_loss(_weighted(losses, weight), reduction)


@register_op("aten.binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    x: jax.Array,
    target: jax.Array,
    weight: jax.Array | None = None,
    pos_weight: jax.Array | None = None,
    reduction: int = MEAN,
) -> jax.Array:
    x, target = widen(x), widen(target)
    positive = _weighted(target * jax.nn.softplus(-x), pos_weight)
    return reduce_loss(_weighted(positive + (1 - target) * jax.nn.softplus(x), weight), reduction)
