"""Grouped matrix products, as a mixture of experts uses them."""

import jax.numpy as jnp
from jax import Array, lax

from torch_bridge._base import register_op


@register_op("aten._grouped_mm", "transformers.grouped_mm_fallback")
def grouped_mm(
    x: Array, weights: Array, offs: Array | None = None, bias: None = None, out_dtype: object = None
) -> Array:
    """The rows up to `offs[0]` times `weights[0]`, the next up to `offs[1]`, and so on."""
    if offs is None or bias is not None or (x.ndim, weights.ndim) != (2, 3):
        raise NotImplementedError("only a matrix times a stack of them, with `offs` and no bias")
    return lax.ragged_dot(x, weights, jnp.diff(offs, prepend=0).astype(jnp.int32))
