"""Reading by index. An index out of range reads NaN, and `_graph/checks.py` reports it."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from torch_bridge._base import register_op
from torch_bridge.ops._axes import along, axis_of
from torch_bridge.ops._promotion import result_shape

Indices = Sequence[Array | None]


def is_mask(index: Array | None) -> bool:
    return index is not None and index.dtype in (jnp.bool_, jnp.uint8)


def subscript(indices: Indices) -> tuple:
    return tuple(slice(None) if index is None else index for index in indices)


def leading_corner(x: Array, shape: Sequence[int], *, except_axis: int | None = None) -> tuple:
    """The part of `x` that gather and scatter touch when their index is smaller than it."""
    return tuple(
        slice(None if axis == except_axis or size == x.shape[axis] else size)
        for axis, size in enumerate(shape)
    )


def _read(x: Array, where: tuple) -> Array:
    if x.size == 0 or 0 in result_shape():
        return jnp.zeros(result_shape(), x.dtype)
    return x.at[where].get(mode="fill").reshape(result_shape())


@register_op("aten.index.Tensor", "aten._unsafe_index.Tensor")
def index(x: Array, indices: Indices) -> Array:
    return _read(x, subscript(indices))


@register_op("aten.index_select")
def index_select(x: Array, dim: int, index: Array) -> Array:
    return _read(jnp.atleast_1d(x), along(axis_of(x, dim), index))


@register_op("aten.take")
def take(x: Array, index: Array) -> Array:
    return _read(x.ravel(), (index,))


@register_op("aten.gather")
def gather(x: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array:
    if index.size == 0:
        return jnp.zeros(index.shape, x.dtype)
    axis, x, index = axis_of(x, dim), jnp.atleast_1d(x), jnp.atleast_1d(index)
    x = x[leading_corner(x, index.shape, except_axis=axis)]
    return jnp.take_along_axis(x, index, axis, mode="fill").reshape(result_shape())


@register_op("aten.repeat_interleave.Tensor")
def repeated_positions(repeats: Array, *, output_size: int | None = None) -> Array:
    return jnp.repeat(jnp.arange(len(repeats)), repeats, total_repeat_length=result_shape()[0])


@register_op("aten.nonzero_static")
def nonzero_static(x: Array, *, size: int, fill_value: int = -1) -> Array:
    if x.size == 0 or x.ndim == 0:
        return jnp.full(result_shape(), fill_value)
    return jnp.argwhere(x, size=size, fill_value=fill_value)


@register_op("aten.one_hot")
def one_hot(labels: Array, num_classes: int = -1) -> Array:
    if num_classes < 0:
        raise NotImplementedError("one_hot's shape depends on data unless num_classes is given")
    return labels[..., None] == jnp.arange(num_classes)
