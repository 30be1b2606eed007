"""Count, mean and variance over the values of all devices, without cancellation."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxsync._collectives import divide_or_zero
from jaxsync._scope import AxisName, values_per_channel

Groups = Sequence[Sequence[int]] | None

#: The most rows in a reduced buffer. This bounds the bytes that one layer sends.
MAX_BUFFER_ROWS = 8


class Moments(NamedTuple):
    """Statistics of a whole batch, one entry per feature. The variance is the biased one."""

    count: jax.Array  # type: ignore[assignment]
    mean: jax.Array
    var: jax.Array

    def blend(
        self, mean: jax.Array, var: jax.Array, rate: ArrayLike, *, unbiased: bool = False
    ) -> tuple[jax.Array, jax.Array]:
        """Moves running statistics towards these by `rate`. An empty batch leaves them alone."""
        count, batch_mean, batch_var = lax.stop_gradient(self)
        if unbiased:
            batch_var = batch_var * count / jnp.maximum(count - 1, 1)

        def move(old: jax.Array, new: jax.Array) -> jax.Array:
            wide = old.astype(jnp.promote_types(old.dtype, new.dtype))
            moved = jnp.where(count > 0, (1 - rate) * wide + rate * new, wide)
            return moved if jnp.iscomplexobj(moved) else moved.astype(old.dtype)

        return move(mean, batch_mean), move(var, batch_var)


class _Summary(NamedTuple):
    """Some values, summarized. Their mean is `pivot + offset`, with more digits than one float."""

    count: jax.Array  # type: ignore[assignment]
    pivot: jax.Array
    offset: jax.Array
    squares: jax.Array  # the sum of squared distances from the mean


def moments(
    x: jax.Array,
    feature_axes: tuple[int, ...],
    mask: jax.Array | None,
    axis_name: AxisName,
    groups: Groups,
) -> Moments:
    """Statistics of `x` where `mask`, which has the rank of `x`, is true."""
    if jnp.iscomplexobj(x):
        real, imag = (
            moments(part, feature_axes, mask, axis_name, groups) for part in (x.real, x.imag)
        )
        return Moments(real.count, lax.complex(real.mean, imag.mean), real.var + imag.var)
    summary = _summarize(x, feature_axes, mask)
    if axis_name is not None:
        devices = lax.axis_size(axis_name)
        merge = _merge_in_one_round if devices <= MAX_BUFFER_ROWS else _merge_in_two_rounds
        summary = merge(summary, axis_name, None if groups is None else _group_of(groups, devices))
    count, pivot, offset, squares = summary
    return Moments(count, pivot + offset, divide_or_zero(jnp.maximum(squares, 0), count))


def _summarize(x: jax.Array, feature_axes: tuple[int, ...], mask: jax.Array | None) -> _Summary:
    axes = tuple(axis for axis in range(x.ndim) if axis not in feature_axes)
    count = jnp.full(
        [x.shape[axis] for axis in feature_axes], values_per_channel(x.shape, feature_axes), x.dtype
    )
    if mask is not None:
        repeats = np.prod([x.shape[axis] for axis in axes if mask.shape[axis] == 1], dtype=float)
        count = jnp.broadcast_to(mask.sum(axes).astype(x.dtype) * float(repeats), count.shape)

    def masked(values: jax.Array) -> jax.Array:
        return values if mask is None else jnp.where(mask, values, 0)

    # Any pivot near the mean gives the same result, so no gradient needs to flow through it.
    pivot = divide_or_zero(masked(lax.stop_gradient(x)).sum(axes), count)
    centred = masked(x - jnp.expand_dims(pivot, axes))
    offset = divide_or_zero(centred.sum(axes), count)
    return _Summary(count, pivot, offset, jnp.square(centred).sum(axes) - count * offset**2)


def _merge_in_one_round(
    own: _Summary, axis_name: AxisName, group_of: np.ndarray | None
) -> _Summary:
    """Each device writes its summary into its own row, so one `pmean` shows all rows to all."""
    devices, device = lax.axis_size(axis_name), lax.axis_index(axis_name)
    # `pmean` divides, which rounds. A short pivot can be rounded back to its exact value.
    pivot = _shorten(own.pivot)
    row = jnp.stack(own._replace(pivot=pivot, offset=own.pivot - pivot + own.offset))
    rows = lax.pmean(_in_row(row, device, devices), axis_name) * devices
    if group_of is not None:
        is_peer = jnp.asarray(group_of[:, None] == group_of)[device]
        rows = jnp.where(jnp.expand_dims(is_peer, range(1, rows.ndim)), rows, 0)
    counts, pivots, offsets, squares = jnp.moveaxis(rows, 1, 0)
    counts, pivots = lax.stop_gradient((jnp.round(counts), _shorten(pivots)))

    count = counts.sum(0)
    pivot = divide_or_zero((counts * pivots).sum(0), count)
    offsets = jnp.where(counts > 0, pivots - pivot + offsets, 0)
    offset = divide_or_zero((counts * offsets).sum(0), count)
    return _Summary(count, pivot, offset, (squares + counts * (offsets - offset) ** 2).sum(0))


def _merge_in_two_rounds(
    own: _Summary, axis_name: AxisName, group_of: np.ndarray | None
) -> _Summary:
    """The first round agrees on a pivot, around which sums can be added as they are."""
    count, total = _sum_over_peers([own.count, own.count * own.pivot], axis_name, group_of)
    count = jnp.round(count)
    pivot = divide_or_zero(total, count)
    own_offset = jnp.where(own.count > 0, own.pivot - pivot + own.offset, 0)
    terms = [own.count * own_offset, own.squares + own.count * own_offset**2]
    total, squares = _sum_over_peers(terms, axis_name, group_of)
    offset = divide_or_zero(total, count)
    return _Summary(count, pivot, offset, squares - count * offset**2)


def _sum_over_peers(
    terms: list[jax.Array], axis_name: AxisName, group_of: np.ndarray | None
) -> jax.Array:
    row, devices = jnp.stack(terms), lax.axis_size(axis_name)
    if group_of is None:
        return lax.pmean(row, axis_name) * devices
    groups = [np.flatnonzero(group_of == group).tolist() for group in range(group_of.max() + 1)]
    if len(groups) > MAX_BUFFER_ROWS:
        return lax.pmean(row, axis_name, axis_index_groups=groups) * len(groups[0])
    # A row for each group, because `axis_index_groups` fails under `vmap` and `shard_map`.
    group = jnp.asarray(group_of)[lax.axis_index(axis_name)]
    return lax.pmean(_in_row(row, group, len(groups)), axis_name)[group] * devices


def _in_row(row: jax.Array, index: jax.Array, rows: int) -> jax.Array:
    return jnp.where(jnp.expand_dims(jnp.arange(rows) == index, range(1, row.ndim + 1)), row, 0)


def _shorten(x: jax.Array) -> jax.Array:
    return lax.reduce_precision(x, exponent_bits=jnp.finfo(x.dtype).nexp, mantissa_bits=12)


def _group_of(groups: Sequence[Sequence[int]], devices: int) -> np.ndarray:
    if sorted(device for group in groups for device in group) != list(range(devices)):
        raise ValueError(
            f"`axis_index_groups={groups}` must name each of the {devices} positions along the "
            "axis exactly once."
        )
    group_of = np.empty(devices, np.int32)
    for number, group in enumerate(groups):
        group_of[list(group)] = number
    return group_of
