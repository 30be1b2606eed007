"""Embedding tables. An index outside the table reads NaN, and `_graph/checks.py` reports it."""

import jax
import jax.numpy as jnp
from jax import lax

from torch_bridge._base import current_op, register_op
from torch_bridge.ops._promotion import widen
from torch_bridge.ops._whole_batch import whole_sum

_SUM, _MEAN, _MAX = range(3)


def _occurrences(indices: jax.Array, table_size: int) -> jax.Array:
    """How often each row of the table is looked up, in the whole batch."""
    count = jax.vmap(lambda row: whole_sum((indices == row).astype(jnp.float32)))
    return count(jnp.arange(table_size))


def _scale_gradient(x: jax.Array, factor: jax.Array) -> jax.Array:
    fixed = lax.stop_gradient(x)
    return fixed + (x - fixed) * factor


@register_op("aten.embedding")
def embedding(
    weight: jax.Array,
    indices: jax.Array,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> jax.Array:
    if scale_grad_by_freq:
        counts = jnp.maximum(_occurrences(indices, len(weight)), 1).astype(widen(weight).dtype)
        weight = _scale_gradient(weight, 1 / counts[:, None])
    rows = weight.at[indices].get(mode="fill", wrap_negative_indices=False)
    if padding_idx < 0:
        return rows
    return jnp.where((indices == padding_idx)[..., None], lax.stop_gradient(rows), rows)


@register_op("aten.embedding_renorm")
def embedding_renorm(
    weight: jax.Array, indices: jax.Array, max_norm: float, norm_type: float
) -> jax.Array:
    norms = jnp.linalg.norm(lax.stop_gradient(widen(weight)), norm_type, axis=1)
    shrinks = (_occurrences(indices, len(weight)) > 0) & (norms > max_norm)
    return weight * jnp.where(shrinks, max_norm / (norms + 1e-7), 1)[:, None]


@register_op("aten._embedding_bag", "aten._embedding_bag_forward_only")
def embedding_bag(
    weight: jax.Array,
    indices: jax.Array,
    offsets: jax.Array,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: jax.Array | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[jax.Array, ...]:
    """Reduces the rows of each bag; the bags lie end to end in `indices`."""
    bags = max(len(offsets) - include_last_offset, 0)
    bag_of = jnp.searchsorted(offsets, jnp.arange(len(indices)), side="right") - 1
    bag_of = jnp.where(indices == padding_idx, bags, bag_of)  # out of range, so dropped
    rows = widen(embedding(weight, indices, scale_grad_by_freq=scale_grad_by_freq))
    if per_sample_weights is not None:
        rows *= per_sample_weights[:, None]
    if mode == _MAX and len(indices):
        reduced = _first_maxima(rows, bag_of, bags)
    else:
        reduced = jax.ops.segment_sum(rows, bag_of, bags)
    if mode == _MEAN:
        reduced /= jnp.maximum(jax.ops.segment_sum(jnp.ones_like(rows[:, :1]), bag_of, bags), 1)
    # The other results are scratch space for torch's own backward pass.
    return reduced, *map(jnp.zeros_like, current_op.get().result[1:])


def _first_maxima(rows: jax.Array, bag_of: jax.Array, bags: int) -> jax.Array:
    """Each bag's maxima, read from the first row that holds them. An empty bag gives zeros."""
    peaks = jax.ops.segment_max(lax.stop_gradient(rows), bag_of, bags)
    places = jnp.where(rows < peaks[bag_of], len(rows), jnp.arange(len(rows))[:, None])
    first = jnp.minimum(jax.ops.segment_min(places, bag_of, bags), len(rows))
    return jnp.take_along_axis(rows, first, axis=0, mode="fill", fill_value=0)
