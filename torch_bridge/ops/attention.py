"""Scaled dot-product attention."""

import math

import jax
import jax.numpy as jnp

from torch_bridge._base import register_op
from torch_bridge.ops._promotion import widen
from torch_bridge.ops.activations import softmax_or_zeros
from torch_bridge.ops.random import dropout


def _attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: jax.Array | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    grouped: bool,
) -> tuple[jax.Array, jax.Array]:
    """The result and the scores.

    Written out, since `jax.nn.dot_product_attention` has no dropout and no float64 softmax.
    """
    if grouped:
        key, value = (jnp.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    if scale is None:
        scale = 1 / math.sqrt(max(query.shape[-1], 1))
    accumulator = widen(query).dtype
    scores = jnp.matmul(query, key.mT, preferred_element_type=accumulator) * scale
    if is_causal:
        scores = jnp.where(jnp.tri(query.shape[-2], key.shape[-2], dtype=bool), scores, -jnp.inf)
    if mask is not None:
        scores += jnp.where(mask, 0, -jnp.inf) if mask.dtype == bool else mask
    weights = dropout(softmax_or_zeros(scores, -1), dropout_p, train=True)
    return jnp.matmul(
        weights.astype(value.dtype), value, preferred_element_type=accumulator
    ), scores


@register_op("aten.scaled_dot_product_attention")
def scaled_dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    attn_mask: jax.Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> jax.Array:
    return _attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)[0]


@register_op("aten._scaled_dot_product_flash_attention_for_cpu")
def attention_with_logsumexp(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: jax.Array | None = None,
    scale: float | None = None,
) -> tuple[jax.Array, jax.Array]:
    result, scores = _attend(query, key, value, attn_mask, dropout_p, is_causal, scale, True)
    total = jax.nn.logsumexp(jax.lax.stop_gradient(scores), -1)
    return result, jnp.where(total == -jnp.inf, 0, total)
