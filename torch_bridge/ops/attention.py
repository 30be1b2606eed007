"""Scaled dot-product attention."""

import math

import jax
import jax.numpy as jnp

from torch_bridge._registry import register_op
from torch_bridge.ops._promotion import widen
from torch_bridge.ops.activations import softmax_or_zeros
from torch_bridge.ops.random import dropout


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
    """Written out, as `jax.nn.dot_product_attention` has no dropout and no float64 softmax."""
    if enable_gqa:
        key, value = (jnp.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    if scale is None:
        scale = 1 / math.sqrt(max(query.shape[-1], 1))
    accumulator = widen(query).dtype
    scores = jnp.matmul(query, key.mT, preferred_element_type=accumulator) * scale
    if is_causal:
        scores = jnp.where(jnp.tri(*scores.shape[-2:], dtype=bool), scores, -jnp.inf)
    if attn_mask is not None:
        scores += jnp.where(attn_mask, 0, -jnp.inf) if attn_mask.dtype == bool else attn_mask
    weights = dropout(softmax_or_zeros(scores, -1), dropout_p, train=True)
    return jnp.matmul(weights.astype(value.dtype), value, preferred_element_type=accumulator)
