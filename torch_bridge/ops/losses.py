"""Losses that compare entry by entry, and margin losses.

They are kept whole because a mean or a sum must be the whole batch's, where torch's decomposition
would give each device's own, padding included.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_bridge._base import register_op
from torch_bridge.ops._promotion import result_shape, widen
from torch_bridge.ops._whole_batch import MEAN, reduce_loss
from torch_bridge.ops.comparison import clamp_min


def _magnitude(x: jax.Array) -> jax.Array:
    """`abs` with torch's gradient at zero, which is zero."""
    return jnp.abs(jnp.where(x == 0, 0, x))


def _hinge(x: jax.Array) -> jax.Array:
    """Not `relu`: the gradient of a clamp at its bound depends on the torch release."""
    return clamp_min(x, 0)


def _weighted(losses: jax.Array, weight: jax.Array | None) -> jax.Array:
    return losses if weight is None else losses * weight


@register_op("aten.mse_loss")
def mse_loss(x: jax.Array, target: jax.Array, reduction: int = MEAN) -> jax.Array:
    return reduce_loss(jnp.square(widen(x) - target), reduction)


@register_op("aten.l1_loss")
def l1_loss(x: jax.Array, target: jax.Array, reduction: int = MEAN) -> jax.Array:
    return reduce_loss(_magnitude(widen(x) - target), reduction)


@register_op("aten.huber_loss")
def huber_loss(
    x: jax.Array, target: jax.Array, reduction: int = MEAN, delta: float = 1
) -> jax.Array:
    error = _magnitude(widen(x) - target)
    losses = jnp.where(error < delta, 0.5 * error**2, delta * (error - 0.5 * delta))
    return reduce_loss(losses, reduction)


@register_op("aten.smooth_l1_loss")
def smooth_l1_loss(
    x: jax.Array, target: jax.Array, reduction: int = MEAN, beta: float = 1
) -> jax.Array:
    return huber_loss(x, target, reduction, beta) / beta if beta else l1_loss(x, target, reduction)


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


@register_op("aten.kl_div")
def kl_div(
    x: jax.Array, target: jax.Array, reduction: int = MEAN, *, log_target: bool = False
) -> jax.Array:
    target = widen(target)
    if log_target:
        return reduce_loss(jnp.exp(target) * (target - x), reduction)
    return reduce_loss(target * (jnp.log(jnp.where(target == 0, 1, target)) - x), reduction)


@register_op("aten.poisson_nll_loss")
def poisson_nll_loss(
    x: jax.Array, target: jax.Array, log_input: bool, full: bool, eps: float, reduction: int
) -> jax.Array:
    x, target = widen(x), widen(target)
    losses = jnp.exp(x) - target * x if log_input else x - target * jnp.log(x + eps)
    if full:
        count = jnp.where(target > 1, target, 1)
        stirling = count * jnp.log(count) - count + 0.5 * jnp.log(2 * math.pi * count)
        losses += jnp.where(target > 1, stirling, 0)
    return reduce_loss(losses, reduction)


@register_op("aten.soft_margin_loss")
def soft_margin_loss(x: jax.Array, target: jax.Array, reduction: int = MEAN) -> jax.Array:
    return reduce_loss(jax.nn.softplus(-widen(x) * target), reduction)


@register_op("aten.hinge_embedding_loss")
def hinge_embedding_loss(
    x: jax.Array, target: jax.Array, margin: float = 1, reduction: int = MEAN
) -> jax.Array:
    x = widen(x)
    losses = jnp.where(target != 1, _hinge(margin - x), 0) + jnp.where(target != -1, x, 0)
    return reduce_loss(losses, reduction)


@register_op("aten.margin_ranking_loss")
def margin_ranking_loss(
    first: jax.Array, second: jax.Array, target: jax.Array, margin: float = 0, reduction: int = MEAN
) -> jax.Array:
    return reduce_loss(_hinge(margin - target * (widen(first) - second)), reduction)


@register_op("aten.cosine_embedding_loss")
def cosine_embedding_loss(
    first: jax.Array, second: jax.Array, target: jax.Array, margin: float = 0, reduction: int = MEAN
) -> jax.Array:
    first, second = widen(first), widen(second)
    squares = ((first * first).sum(-1) + 1e-12) * ((second * second).sum(-1) + 1e-12)
    cosine = (first * second).sum(-1) * lax.rsqrt(squares)
    apart = jnp.where(target == -1, _hinge(cosine - margin), 0)
    return reduce_loss(jnp.where(target == 1, 1 - cosine, apart), reduction)


@register_op("aten.multi_margin_loss")
def multi_margin_loss(
    x: jax.Array,
    target: jax.Array,
    p: int = 1,
    margin: float = 1,
    weight: jax.Array | None = None,
    reduction: int = MEAN,
) -> jax.Array:
    scores = jnp.atleast_2d(widen(x))
    labels = target.reshape(len(scores), 1)
    gaps = jax.nn.relu(margin - jnp.take_along_axis(scores, labels, 1) + scores) ** int(p)
    losses = jnp.where(jnp.arange(scores.shape[1]) == labels, 0, gaps).mean(1).reshape(target.shape)
    return reduce_loss(losses if weight is None else losses * weight.ravel()[target], reduction)


@register_op("aten.multilabel_margin_loss")
def multilabel_margin_loss(x: jax.Array, target: jax.Array, reduction: int = MEAN) -> jax.Array:
    """Each row of `target` lists that row's classes, up to its first negative entry."""
    scores, labels = jnp.atleast_1d(widen(x)), jnp.atleast_1d(target)
    classes = scores.shape[-1]
    listed = (jnp.cumsum(labels < 0, axis=-1) == 0)[..., None]
    is_label = (listed & (labels[..., None] == jnp.arange(classes))).any(-2, keepdims=True)
    own = jnp.take_along_axis(scores, labels, -1, mode="clip")
    gaps = jax.nn.relu(1 - own[..., None] + scores[..., None, :])
    losses = jnp.where(listed & ~is_label, gaps, 0).sum((-2, -1)) / classes
    return reduce_loss(losses, reduction).reshape(result_shape())
