"""Count, mean and variance over the values of all devices, without cancellation.

`E[x^2] - E[x]^2` loses every digit of a small variance beside a large mean. So each device takes
the mean and the variance of its own values, and those are merged, weighted by their counts:

    mean = sum(share * own_mean)
    var = sum(share * (own_var + (own_mean - mean) ** 2))

A device with `[0]` and one with `[2, 2, 2]` have the shares 1/4 and 3/4. The mean is 1.5, and the
variance `1/4 * 1.5^2 + 3/4 * 0.5^2 = 0.75`.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxsync._core import AXIS, AxisName, Peers, current_tracing, divide_or_zero, in_parallel_call

Groups = Sequence[Sequence[int]] | None
_Operands = tuple[jax.Array, jax.Array | None]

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
        kept, taken = jnp.where(count > 0, 1 - rate, 1), jnp.where(count > 0, rate, 0)

        def move(old: jax.Array, new: jax.Array) -> jax.Array:
            wide = old.astype(jnp.promote_types(old.dtype, new.dtype))
            moved = kept * wide + taken * new
            return moved if jnp.iscomplexobj(moved) else moved.astype(old.dtype)

        return move(mean, batch_mean), move(var, batch_var)


class _Summary(NamedTuple):
    """Some values, summarized. Their mean is `pivot + offset`, with more digits than one float."""

    count: jax.Array  # type: ignore[assignment]
    pivot: jax.Array
    offset: jax.Array
    var: jax.Array


def peers_along(axis_name: AxisName, groups: Groups) -> Peers:
    if axis_name is None or groups is None:
        return Peers(axis_name)
    is_ours = in_parallel_call() and axis_name == AXIS  # traced as the only device
    devices = current_tracing().devices if is_ours else lax.axis_size(axis_name)
    return Peers(axis_name, _group_of(groups, devices))


@functools.partial(jax.jit, static_argnums=(2, 3))  # so that layers of one shape share a trace
def moments(x: jax.Array, mask: jax.Array | None, axes: tuple[int, ...], peers: Peers) -> Moments:
    """Statistics of a real `x` over `axes`, where `mask`, which has the rank of `x`, is true."""
    return _moments(x, mask, axes, peers)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _moments(x: jax.Array, mask: jax.Array | None, axes: tuple[int, ...], peers: Peers) -> Moments:
    summary = _summarize(x, mask, axes)
    if peers.axis_name is not None:
        is_small = lax.axis_size(peers.axis_name) <= MAX_BUFFER_ROWS
        summary = (_merge_in_one_round if is_small else _merge_in_two_rounds)(summary, peers)
    count, pivot, offset, var = summary
    return Moments(count, pivot + offset, jnp.maximum(var, 0))


@_moments.defjvp
def _moments_jvp(
    axes: tuple[int, ...], peers: Peers, primals: _Operands, tangents: _Operands
) -> tuple[Moments, Moments]:
    """Tangents do not suffer from cancellation, so one plain sum over the devices will do."""
    (x, mask), (change, _) = primals, tangents
    batch = _moments(x, mask, axes, peers)
    centred = x - jnp.expand_dims(batch.mean, axes)
    sums = [_sum(change, mask, axes), 2 * _sum(change * centred, mask, axes)]
    mean, var = divide_or_zero(sum_over_peers(sums, peers), batch.count)
    return batch, Moments(jnp.zeros_like(batch.count), mean, var)


@functools.partial(jax.jit, static_argnums=2)
def _summarize(x: jax.Array, mask: jax.Array | None, axes: tuple[int, ...]) -> _Summary:
    """Two passes over `x`: the mean, as its distance from a sample, and the variance around it.

    The passes share no term. XLA on CPU would write a shared one out, at the size of `x`.
    """
    uniform = _uniform_axes(mask, axes)
    # An axis that is sharded over an explicit mesh cannot be sliced, so it is averaged.
    sharded = tuple(axis for axis in uniform if jax.typeof(x).sharding.spec[axis])
    sliced = set(uniform) - set(sharded)
    sample = x[tuple(slice(1 if axis in sliced else None) for axis in range(x.ndim))]
    sample = sample.mean(sharded, keepdims=True) if sharded else sample
    samples = jnp.ones((), x.dtype) if mask is None else mask.sum(axes).astype(x.dtype)
    count = samples * float(math.prod(x.shape[axis] for axis in uniform))

    rough = divide_or_zero(_sum(sample, mask, axes), samples)
    rest = divide_or_zero(_sum(x - jnp.expand_dims(rough, axes), mask, axes), count)
    mean = rough + rest
    squares = _sum(jnp.square(jnp.expand_dims(mean, axes) - x), mask, axes)
    var = divide_or_zero(squares, count) - (rough - mean + rest) ** 2  # less the mean's rounding
    # `pmean` divides, which rounds. A short pivot can be rounded back to its exact value.
    pivot = _shorten(mean)
    return _Summary(jnp.broadcast_to(count, mean.shape), pivot, rough - pivot + rest, var)


def _sum(values: jax.Array, mask: jax.Array | None, axes: tuple[int, ...]) -> jax.Array:
    """Sums first along the axes where the mask is uniform, so that it masks a smaller array."""
    if mask is None:
        return values.sum(axes)
    return values.sum(_uniform_axes(mask, axes), keepdims=True).sum(axes, where=mask)


def _uniform_axes(mask: jax.Array | None, axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis for axis in axes if mask is None or mask.shape[axis] == 1)


@functools.partial(jax.jit, static_argnums=1)
def _merge_in_one_round(own: _Summary, peers: Peers) -> _Summary:
    """Each device writes its summary into its own row, so one `pmean` shows all rows to all."""
    devices, device = lax.axis_size(peers.axis_name), lax.axis_index(peers.axis_name)
    rows = lax.pmean(_in_row(jnp.stack(own), device, devices), peers.axis_name) * devices
    if peers.group_of is not None:
        is_peer = jnp.asarray(np.equal.outer(peers.group_of, peers.group_of))[device]
        rows = jnp.where(jnp.expand_dims(is_peer, range(1, rows.ndim)), rows, 0)
    counts, pivots, offsets, variances = jnp.unstack(rows, axis=1)
    counts, pivots = jnp.round(counts), _shorten(pivots)

    count = counts.sum(0)
    shares = divide_or_zero(counts, count)
    pivot = (shares * pivots).sum(0)
    offsets = jnp.where(counts > 0, pivots - pivot + offsets, 0)
    offset = (shares * offsets).sum(0)
    return _Summary(count, pivot, offset, (shares * (variances + (offsets - offset) ** 2)).sum(0))


def _merge_in_two_rounds(own: _Summary, peers: Peers) -> _Summary:
    """The first round agrees on a pivot, around which sums can be added as they are."""
    count, total = sum_over_peers([own.count, own.count * own.pivot], peers)
    count = jnp.round(count)
    pivot = divide_or_zero(total, count)
    own_offset = jnp.where(own.count > 0, own.pivot - pivot + own.offset, 0)
    terms = [own.count * own_offset, own.count * (own.var + own_offset**2)]
    offset, squares = divide_or_zero(sum_over_peers(terms, peers), count)
    return _Summary(count, pivot, offset, squares - offset**2)


def sum_over_peers(terms: list[jax.Array], peers: Peers) -> jax.Array:
    row, (axis_name, group_of) = jnp.stack(terms), peers
    if axis_name is None:
        return row
    devices = lax.axis_size(axis_name)
    if group_of is None:
        return lax.pmean(row, axis_name) * devices
    groups = [[i for i in range(devices) if group_of[i] == group] for group in set(group_of)]
    if len(groups) > MAX_BUFFER_ROWS:
        return lax.pmean(row, axis_name, axis_index_groups=groups) * len(groups[0])
    # A row for each group, because `axis_index_groups` fails under `vmap` and `shard_map`.
    group = jnp.asarray(group_of)[lax.axis_index(axis_name)]
    return lax.pmean(_in_row(row, group, len(groups)), axis_name)[group] * devices


def _in_row(row: jax.Array, index: jax.Array, rows: int) -> jax.Array:
    return jnp.where(jnp.expand_dims(jnp.arange(rows) == index, range(1, row.ndim + 1)), row, 0)


def _shorten(x: jax.Array) -> jax.Array:
    return lax.reduce_precision(x, exponent_bits=jnp.finfo(x.dtype).nexp, mantissa_bits=12)


def _group_of(groups: Sequence[Sequence[int]], devices: int) -> tuple[int, ...]:
    if sorted(device for group in groups for device in group) != list(range(devices)):
        raise ValueError(
            f"`axis_index_groups={groups}` must name each of the {devices} positions along the "
            "axis exactly once."
        )
    numbers = {device: number for number, group in enumerate(groups) for device in group}
    return tuple(numbers[device] for device in range(devices))
