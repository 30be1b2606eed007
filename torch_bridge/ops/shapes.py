"""Views and rearrangements. A functional graph has no aliasing, so a view is a plain value."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_bridge._base import LoweringT, current_op, jax_dtype, register_op
from torch_bridge.ops._axes import along, axis_of
from torch_bridge.ops._promotion import cast, result_dtype, result_shape, widen


def register_view(*names: str) -> Callable[[LoweringT], LoweringT]:
    """Registers view operators, given as `name.overload`, along with their `_copy` forms."""
    copies = [name.replace(".", "_copy.") for name in names]
    return register_op(*(f"aten.{name}" for name in (*names, *copies)))


@register_view("alias.default", "lift_fresh.default")
@register_op("aten.clone", "aten.lift", "aten._lazy_clone")
def identity(x: Array, *, memory_format: torch.memory_format | None = None) -> Array:
    return x


register_view("detach.default")(lax.stop_gradient)


@register_view("view.default", "_reshape_alias.default")
@register_view("squeeze.default", "squeeze.dim", "squeeze.dims")
@register_op("aten._unsafe_view", "aten._reshape_copy")
def reshape(x: Array, *shape_arguments: object) -> Array:
    return x.reshape(result_shape())


@register_view("unsqueeze.default")
def unsqueeze(x: Array, dim: int) -> Array:
    return jnp.expand_dims(x, dim)


@register_view("view.dtype")
def reinterpret(x: Array, dtype: torch.dtype) -> Array:
    target = jax_dtype(dtype)
    source_bytes = x.dtype.itemsize * x.size
    if target.itemsize != dtype.itemsize or source_bytes != target.itemsize * math.prod(
        result_shape()
    ):
        raise NotImplementedError("viewing the bits of a 64-bit type needs jax_enable_x64")
    return lax.stop_gradient(x).view(target)


@register_view("expand.default")
def expand(x: Array, size: Sequence[int], *, implicit: bool = False) -> Array:
    return jnp.broadcast_to(widen(x), result_shape())


@register_view("permute.default")
def permute(x: Array, dims: Sequence[int]) -> Array:
    return jnp.transpose(x, dims)


@register_view("transpose.int", "t.default")
def transpose(x: Array, dim0: int = 0, dim1: int = -1) -> Array:
    return jnp.swapaxes(x, dim0, dim1) if x.ndim else x


@register_view("select.int")
def select(x: Array, dim: int, index: int) -> Array:
    return lax.index_in_dim(x, index, axis_of(x, dim), keepdims=False)


@register_view("slice.Tensor")
def slice_along(
    x: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    if (start, end, step) == (0, x.shape[dim], 1):
        return x
    return lax.slice_in_dim(x, start, max(start, end), min(step, max(end, 1)), axis_of(x, dim))


@register_op("aten.select_scatter")
def select_scatter(x: Array, src: Array, dim: int, index: int) -> Array:
    start = index % x.shape[dim]
    return slice_scatter(x, jnp.expand_dims(src, dim), dim, start, start + 1)


@register_op("aten.slice_scatter")
def slice_scatter(
    x: Array,
    src: Array,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Array:
    src, axis = cast(src, x.dtype), axis_of(x, dim)
    span = range(x.shape[axis])[start:end:step]
    if len(span) == x.shape[axis]:
        return src
    if len(span) == 0:
        return x
    if step == 1 or len(span) == 1:
        before, after = slice_along(x, axis, 0, span[0]), slice_along(x, axis, span[-1] + 1)
        return jnp.concatenate([before, src, after], axis)
    return x.at[along(axis, slice(span.start, span.stop, step))].set(src)


@register_view("split_with_sizes.default")
@register_op("aten.unsafe_split_with_sizes")
def split_with_sizes(x: Array, split_sizes: Sequence[int], dim: int = 0) -> list[Array]:
    # Its gradient is one concatenation, where that of slices is a sum of padded arrays.
    return list(lax.split(x, split_sizes, axis_of(x, dim))) if split_sizes else []


@register_view("split.Tensor")
@register_op("aten.unsafe_split.Tensor")
def split(x: Array, split_size: int, dim: int = 0) -> list[Array]:
    return split_with_sizes(x, [piece.shape[dim] for piece in current_op.get().result], dim)


@register_view("unbind.int")
def unbind(x: Array, dim: int = 0) -> list[Array]:
    return [piece.squeeze(dim) for piece in split_with_sizes(x, [1] * x.shape[dim], dim)]


@register_op("aten.cat.default")
def cat(tensors: Sequence[Array], dim: int = 0) -> Array:
    # Torch skips a tensor of shape (0,) whatever the rank of the others.
    pieces = [cast(x, result_dtype()) for x in tensors if x.shape != (0,)]
    return jnp.concatenate(pieces, dim) if pieces else jnp.zeros(0, result_dtype())


@register_op("aten.stack.default")
def stack(tensors: Sequence[Array], dim: int = 0) -> Array:
    return jnp.stack([cast(x, result_dtype()) for x in tensors], dim)


@register_op("aten.repeat")
def repeat(x: Array, repeats: Sequence[int]) -> Array:
    return jnp.tile(widen(x), tuple(repeats))


@register_op("aten.flip")
def flip(x: Array, dims: Sequence[int]) -> Array:
    return jnp.flip(x, tuple(dims)) if x.ndim else x


@register_op("aten.tril")
def tril(x: Array, diagonal: int = 0) -> Array:
    return jnp.tril(x, max(-x.shape[-2], min(diagonal, x.shape[-1])))


@register_op("aten.triu")
def triu(x: Array, diagonal: int = 0) -> Array:
    return jnp.triu(x, max(-x.shape[-2], min(diagonal, x.shape[-1])))


@register_op("aten.roll")
def roll(x: Array, shifts: Sequence[int], dims: Sequence[int] = ()) -> Array:
    if x.size <= 1:
        return x
    if not dims:
        return roll(x.ravel(), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        x = jnp.concatenate([slice_along(x, dim, cut), slice_along(x, dim, 0, cut)], dim)
    return x
