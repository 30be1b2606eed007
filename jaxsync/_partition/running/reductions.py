"""A reduction over rows, in two steps: each device's partial result, and the all-reduce.

A partial result has a first axis of length 1, along which those of micro-batches are joined.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsync._core import ALL_DEVICES, AXIS
from jaxsync._norm import sum_over_peers
from jaxsync._partition.planning import Op, Step
from jaxsync._partition.running.share import Arrays, Share

#: The reductions over rows that are not sums.
EXTREMES: dict[str, Callable[..., jax.Array]] = {
    "reduce_max": lax.reduce_max,
    "reduce_min": lax.reduce_min,
    "reduce_or": lax.reduce_or,
    "reduce_and": lax.reduce_and,
}
_OF_INTEGERS = {"reduce_max": lax.pmax, "reduce_min": lax.pmin}


def partial_result(
    step: Step, args: Arrays, share: Share, bind: Callable[[Arrays], Arrays]
) -> jax.Array:
    """`bind` applies the operation to operands with this device's rows."""
    op, layout = step.op, next(filter(None, step.layouts))
    masked = [
        jnp.where(share.mask(its, x.ndim), x, _identity(op.name, x.dtype)) if its else x
        for its, x in zip(step.layouts, args, strict=False)
    ]
    if op.name == "scatter-add" and not share.is_alone:
        # Its operand is whole, and must be added once: where the first row is.
        rank = layout.axis + 1
        is_first = jnp.any(share.positions(layout, rank) == 0, where=share.mask(layout, rank))
        masked[0] = jnp.where(is_first, masked[0], jnp.zeros_like(masked[0]))
    if op.name in EXTREMES and jnp.issubdtype(args[0].dtype, jnp.floating):
        return _extreme_and_ties(op, masked[0])[None]
    return bind(masked)[0][None]


def all_reduce(op: Op, partials: jax.Array, share: Share) -> jax.Array:
    dtype = partials.dtype
    if op.name in _OF_INTEGERS and jnp.issubdtype(dtype, jnp.integer) and not share.is_alone:
        return _OF_INTEGERS[op.name](EXTREMES[op.name](partials, (0,)), AXIS)
    if op.name in EXTREMES:  # JAX has no collective for the others, or no derivative of it
        partials = partials if share.is_alone else lax.all_gather(partials, AXIS, tiled=True)
        if not jnp.issubdtype(dtype, jnp.floating):
            return EXTREMES[op.name](partials, (0,))
        values, ties = partials[:, 0], lax.stop_gradient(partials[:, 1])
        best = EXTREMES[op.name](lax.stop_gradient(values), (0,))
        return _with_shared_gradient(best, values, jnp.where(values == best, ties, 0))
    # Half-precision parts are added in float32, as XLA adds within one device.
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    own = partials.sum(0, jnp.float32 if is_narrow else dtype)
    if op.name != "jaxsync_row_sum":
        return share.psum(own).astype(dtype)
    peers = op.params["peers"]
    total = lax.psum(own, AXIS) if peers == ALL_DEVICES else sum_over_peers([own], peers)[0]
    return total.astype(dtype)


def _identity(name: str, dtype: np.dtype) -> np.ndarray:
    """The value that leaves this reduction unchanged."""
    if name not in ("reduce_max", "reduce_min") or dtype == np.bool_:
        zero = np.zeros((), dtype)
        return ~zero if name in ("reduce_and", "reduce_min") else zero
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    limits = (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max) if is_integer else (-np.inf, np.inf)
    return np.array(limits[name == "reduce_min"], dtype)


def _extreme_and_ties(op: Op, x: jax.Array) -> jax.Array:
    """Ties share the gradient equally, on whichever devices they are, so they are counted."""
    axes = op.params["axes"]
    x = lax.collapse(jnp.moveaxis(x, axes, range(len(axes))), 0, len(axes))
    fixed = lax.stop_gradient(x)
    best = EXTREMES[op.name](fixed, (0,))
    # XLA may compute `x` twice and round it differently, so the winner is also found by its place.
    winner = fixed.argmax(0) if op.name == "reduce_max" else fixed.argmin(0)
    is_tie = (lax.broadcasted_iota(winner.dtype, x.shape, 0) == winner) | (fixed == best)
    ties = (is_tie & jnp.isfinite(fixed)).astype(x.dtype)
    return jnp.stack([_with_shared_gradient(best, x, ties), ties.sum(0)])


def _with_shared_gradient(best: jax.Array, values: jax.Array, weights: jax.Array) -> jax.Array:
    """`best`, with the derivative of the weighted mean of `values` along their first axis."""
    zeros = jnp.where(weights > 0, values - lax.stop_gradient(values), 0)
    return best + (zeros * weights).sum(0) / jnp.maximum(weights.sum(0), 1)
