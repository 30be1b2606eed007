"""Batch statistics in the trace of a parallel call, which sees the whole batch.

They are one primitive there. `_partition` replaces it by `moments` over the devices, with the
padding masked, wherever the rows turn out to lie.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxsync._core import (
    Peers,
    axes_under_vmap,
    divide_or_zero,
    row_sum,
    with_rows_of,
)
from jaxsync._norm.statistics import Moments, moments

#: Takes the values and, if there is one, their mask. `minimum` has the arguments of `check_count`.
moments_p = Primitive("jaxsync_moments")
moments_p.multiple_results = True


def statistics_by_entry(
    x: jax.Array, mask: jax.Array | None, axes: tuple[int, ...], peers: Peers
) -> tuple[jax.Array, jax.Array]:
    """The mean and variance that apply to each entry, where they differ between devices."""

    def total(values: jax.Array) -> jax.Array:
        return row_sum(_masked(values, mask), axes, peers, spread=True)

    count = total(with_rows_of(x, jnp.ones_like(x.real)))
    mean = divide_or_zero(total(x), count)
    return mean, divide_or_zero(total(((x - mean) * (x - mean).conj()).real), count)


def _masked(values: jax.Array, mask: jax.Array | None) -> jax.Array:
    return values if mask is None else jnp.where(mask, values, 0)


def _on_one_device(
    x: jax.Array, mask: jax.Array | None = None, *, axes: tuple[int, ...], **_: object
) -> Moments:
    return moments(x, mask, axes, Peers(None))


def _abstract_eval(x: Any, *mask: Any, axes: tuple[int, ...], **_: object) -> list[Any]:
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    return [jax.core.ShapedArray(shape, x.dtype)] * len(Moments._fields)


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any
) -> tuple[list[jax.Array], list[jax.Array]]:
    """For a gradient that the loss itself takes, as a gradient penalty does."""
    (x, *mask), change, axes = primals, ad.instantiate_zeros(tangents[0]), params["axes"]
    count, mean, _ = results = moments_p.bind(*primals, **params)

    def average(values: jax.Array) -> jax.Array:
        masked = _masked(values, mask[0] if mask else None)
        return divide_or_zero(row_sum(masked, axes, params["peers"]), count)

    centred = x - jnp.expand_dims(mean, axes)
    return results, [jnp.zeros_like(count), average(change), 2 * average(change * centred)]


def _batch(
    vmapped: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], **params: Any
) -> tuple[list[jax.Array], list[int | None]]:
    dim = None
    if any(dim is not None for dim in dims):
        pairs = zip(operands, dims, strict=True)
        operands = [batching.bdim_at_front(array, dim, vmapped.size) for array, dim in pairs]
        params["axes"], is_reduced = axes_under_vmap(params["axes"], params["peers"], vmapped.name)
        dim = None if is_reduced else 0
    return moments_p.bind(*operands, **params), [dim] * len(Moments._fields)


moments_p.def_impl(_on_one_device)
moments_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(moments_p, mlir.lower_fun(_on_one_device, multiple_results=True))
ad.primitive_jvps[moments_p] = _jvp
batching.fancy_primitive_batchers[moments_p] = _batch
