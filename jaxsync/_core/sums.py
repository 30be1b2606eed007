"""The primitives behind `batch_sum` and `batch_mean`, in the trace of a parallel call.

A plain `sum` in that trace covers one device's rows in code that addresses devices, and in a scalar
output of `DataParallel`. `row_sum` always covers the rows of the devices that it is told to.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxsync._core.scope import AXIS, AxisName

row_sum_p = Primitive("jaxsync_row_sum")


class Peers(NamedTuple):
    """The devices that share a statistic: those along an axis, or those in the same group."""

    axis_name: AxisName
    group_of: tuple[int, ...] | None = None


ALL_DEVICES = Peers(AXIS)


def row_sum(x: jax.Array, axes: tuple[int, ...], peers: Peers, spread: bool = False) -> jax.Array:
    """Sums over `axes`, on the real rows of `peers`.

    With `spread`, each entry is replaced by its sum. A device's own sum then has rows, like any
    other value that differs between devices, and derivatives of it stay on that device.
    """
    return row_sum_p.bind(x, axes=axes, peers=peers, spread=spread)


def with_rows_of(values: jax.Array, weights: jax.Array) -> jax.Array:
    """`weights`, made to depend on `values`, so that the planner shards the two alike."""
    return jnp.where(jnp.isnan(values), weights, weights)


def _on_one_device(x: jax.Array, *, axes: tuple[int, ...], peers: Peers, spread: bool) -> jax.Array:
    return jnp.broadcast_to(x.sum(axes, keepdims=True), x.shape) if spread else x.sum(axes)


def _abstract_eval(x: Any, *, axes: tuple[int, ...], peers: Peers, spread: bool) -> Any:
    shape = [size for axis, size in enumerate(x.shape) if spread or axis not in axes]
    return jax.core.ShapedArray(tuple(shape), x.dtype)


def _transpose(cotangent: Any, x: Any, *, axes: tuple[int, ...], peers: Peers, spread: bool) -> Any:
    if type(cotangent) is ad.Zero:
        return [ad.Zero(x.aval)]
    if spread:
        return [row_sum(cotangent, axes, peers, spread)]
    return [jnp.broadcast_to(jnp.expand_dims(cotangent, axes), x.aval.shape)]


def _batch(
    vmapped: Any, operands: Any, dims: Any, *, axes: tuple[int, ...], peers: Peers, spread: bool
) -> tuple[jax.Array, int | None]:
    if dims[0] is None:
        return row_sum(operands[0], axes, peers, spread), None
    axes, is_summed = axes_under_vmap(axes, peers, vmapped.name)
    result = row_sum(jnp.moveaxis(operands[0], dims[0], 0), axes, peers, spread)
    return result, None if is_summed and not spread else 0


def axes_under_vmap(
    axes: tuple[int, ...], peers: Peers, vmap_name: AxisName
) -> tuple[tuple[int, ...], bool]:
    """The axes to reduce once a `vmap` has put its own first, and whether that is among them."""
    is_reduced = peers == ALL_DEVICES and vmap_name == AXIS
    return (0,) * is_reduced + tuple(axis + 1 for axis in axes), is_reduced


row_sum_p.def_impl(_on_one_device)
row_sum_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(row_sum_p, mlir.lower_fun(_on_one_device, multiple_results=False))
ad.deflinear2(row_sum_p, _transpose)
batching.fancy_primitive_batchers[row_sum_p] = _batch

#: Takes values, and weights whose shape fits both their first axes and their last. It is true if
#: the first are meant, as for row weights and values with their rows first. The planner answers it.
weights_lead_p = Primitive("jaxsync_weights_lead")
weights_lead_p.def_impl(lambda values, weights: jnp.array(True))
weights_lead_p.def_abstract_eval(lambda values, weights: jax.core.ShapedArray((), bool))
mlir.register_lowering(weights_lead_p, mlir.lower_fun(lambda *_: True, multiple_results=False))
batching.primitive_batchers[weights_lead_p] = lambda operands, dims: (jnp.array(True), None)
