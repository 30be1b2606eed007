"""Cross entropy and negative log likelihood, whose mean divides by the weight of the targets."""

import jax
import jax.numpy as jnp

from torch_bridge._base import register_op
from torch_bridge.ops._promotion import widen
from torch_bridge.ops._whole_batch import MEAN, reduce_loss, whole_sum


def _classes_last(x: jax.Array) -> jax.Array:
    return jnp.moveaxis(widen(x), min(x.ndim - 1, 1), -1)


def _label_loss(
    log_probs: jax.Array,
    target: jax.Array,
    weight: jax.Array | None,
    reduction: int,
    ignore_index: int,
    smoothing: float = 0,
) -> jax.Array:
    target = target.reshape(log_probs.shape[:-1])
    target = target.astype(jnp.promote_types(target.dtype, jnp.int32))
    counted = target != ignore_index
    labels = jnp.where(counted, jnp.where(target < 0, log_probs.shape[-1], target), 0)
    weighted = log_probs if weight is None else log_probs * weight
    losses = -jnp.take_along_axis(weighted, labels[..., None], -1, mode="fill")[..., 0]
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * weighted.mean(-1)
    losses = jnp.where(counted, losses, 0)
    if reduction != MEAN:
        return reduce_loss(losses, reduction)
    weights = jnp.where(counted, 1 if weight is None else weight[labels], 0).astype(losses.dtype)
    return whole_sum(losses) / whole_sum(weights)


@register_op("aten.nll_loss", "aten.nll_loss2d", "aten.nll_loss_nd")
def nll_loss(
    log_probs: jax.Array,
    target: jax.Array,
    weight: jax.Array | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
) -> jax.Array:
    return _label_loss(_classes_last(log_probs), target, weight, reduction, ignore_index)


@register_op("aten.cross_entropy_loss")
def cross_entropy(
    logits: jax.Array,
    target: jax.Array,
    weight: jax.Array | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0,
) -> jax.Array:
    log_probs = jax.nn.log_softmax(_classes_last(logits))
    if not jnp.issubdtype(target.dtype, jnp.floating):
        return _label_loss(log_probs, target, weight, reduction, ignore_index, label_smoothing)
    shares = (1 - label_smoothing) * _classes_last(target) + label_smoothing / log_probs.shape[-1]
    shares = shares if weight is None else shares * weight
    return reduce_loss(-(shares * log_probs).sum(-1), reduction)
