"""Views that walk memory with strides of their own: windows, diagonals and `as_strided`."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torch_bridge._base import current_op, register_op
from torch_bridge.ops._axes import along, axis_of
from torch_bridge.ops._promotion import cast, result_shape
from torch_bridge.ops.shapes import register_view, slice_along

# Up to this many slices are cheaper than a gather, above all in the backward pass.
_MAX_SLICES = 16


@register_view("unfold.default")
def unfold(x: Array, dimension: int, size: int, step: int) -> Array:
    if x.ndim == 0:
        return jnp.full(size, x)
    axis = axis_of(x, dimension)
    starts = np.arange(result_shape()[axis]) * step
    if 0 < size <= _MAX_SLICES:
        last = int(starts[-1])
        return jnp.stack([slice_along(x, axis, i, i + last + 1, step) for i in range(size)], -1)
    return jnp.moveaxis(x[along(axis, starts[:, None] + np.arange(size))], axis + 1, -1)


def _diagonal_index(length: int, offset: int) -> tuple:
    return ..., np.arange(length) + max(-offset, 0), np.arange(length) + max(offset, 0)


@register_view("diagonal.default")
def diagonal(x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    matrices = jnp.moveaxis(x, (dim1, dim2), (-2, -1))
    return matrices[_diagonal_index(result_shape()[-1], offset)]


@register_op("aten.diagonal_scatter")
def diagonal_scatter(x: Array, src: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    entries = jnp.moveaxis(x, (dim1, dim2), (-2, -1)).at[_diagonal_index(src.shape[-1], offset)]
    matrices = entries.set(cast(src, x.dtype), unique_indices=True)
    return jnp.moveaxis(matrices, (-2, -1), (dim1, dim2))


@register_view("as_strided.default")
def as_strided(
    x: Array, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Array:
    rows, index = _elements_under(x, size, stride, storage_offset)
    if np.array_equal(index, np.arange(rows.shape[1])):
        return x.reshape(size)
    return rows[:, index].reshape(size)


@register_op("aten.as_strided_scatter")
def as_strided_scatter(
    x: Array,
    src: Array,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None = None,
) -> Array:
    rows, index = _elements_under(x, size, stride, storage_offset)
    if len(np.unique(index)) < len(index):
        raise NotImplementedError("writing to a view whose elements overlap")
    values = cast(src, x.dtype).reshape(len(rows), len(index))
    return rows.at[:, index].set(values, unique_indices=True).reshape(x.shape)


@register_op("aten.resize", "aten.resize_as")
def resize(x: Array, size: object, *, memory_format: torch.memory_format | None = None) -> Array:
    if memory_format not in (None, torch.contiguous_format):
        raise NotImplementedError(f"resizing to {memory_format}")
    count = math.prod(result_shape())
    kept = as_strided(x, [min(count, x.size)], [1])
    return jnp.pad(kept, (0, count - kept.size)).reshape(result_shape())


def _elements_under(
    x: Array, size: Sequence[int], stride: Sequence[int], storage_offset: int | None
) -> tuple[Array, np.ndarray]:
    """Finds a view of torch's memory in `x`, as a matrix of `x` and the columns to read.

    Where the view treats all of `x`'s rows alike they are the matrix's rows, so that the batch
    axis stays an axis. Otherwise the matrix has one row.
    """
    own_stride, own_offset = current_op.get().strides or ((), 0)
    held = _addresses(x.shape, own_stride, own_offset)
    wanted = _addresses(size, stride, own_offset if storage_offset is None else storage_offset)
    element_at = np.full(max(held.max(initial=0), wanted.max(initial=0)) + 1, -1)
    element_at[held] = np.arange(x.size)
    index = element_at[wanted]
    if (index < 0).any():
        raise NotImplementedError(
            "as_strided reads memory outside its input; call it on the tensor that owns the memory"
        )
    if index.size and x.ndim and len(size) and size[0] == len(x):
        width = x.size // len(x)
        in_row = index.reshape(len(x), -1) - width * np.arange(len(x))[:, None]
        if (in_row == in_row[0]).all() and in_row.max() < width:
            return x.reshape(len(x), width), in_row[0]
    return x.reshape(1, x.size), index


def _addresses(size: Sequence[int], stride: Sequence[int], offset: int) -> np.ndarray:
    addresses = np.array([offset])
    for length, step in zip(size, stride, strict=True):
        addresses = np.add.outer(addresses, np.arange(length) * step).ravel()
    return addresses
