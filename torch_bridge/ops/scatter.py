"""Writing by index. A write out of range is dropped, and `_graph/checks.py` reports it."""

import math

import jax.numpy as jnp
from jax import Array, lax

from torch_bridge._base import register_op
from torch_bridge.ops._axes import along, axis_of
from torch_bridge.ops._promotion import Number, Operand, cast, is_inexact
from torch_bridge.ops.arithmetic import scaled
from torch_bridge.ops.indexing import Indices, is_mask, leading_corner, subscript


def _write(x: Array, where: tuple, values: Operand, *, accumulate: bool = False) -> Array:
    values = cast(values, x.dtype)
    if x.size == 0 or values.size == 0:
        return x
    if accumulate:
        return x.at[where].max(values) if x.dtype == jnp.bool_ else x.at[where].add(values)
    # Torch does not define which of two writes to one place wins, and gives both a gradient.
    # That is what JAX does when told that the indices are unique.
    return x.at[where].set(values, unique_indices=True)


def _combine(x: Array, where: tuple, values: Array, reduce: str, include_self: bool) -> Array:
    if x.size == 0 or values.size == 0:
        return x
    if x.dtype == jnp.bool_:
        as_integers = x.astype(jnp.int32), where, values.astype(jnp.int32)
        return _combine(*as_integers, reduce, include_self) != 0
    if not include_self:
        x = _write(x, where, _neutral(reduce, x))
    if reduce == "amax":
        return x.at[where].max(values)
    if reduce == "amin":
        return x.at[where].min(values)
    if reduce == "prod":
        return _multiply(x, where, values)
    total = x.at[where].add(values)
    if reduce == "sum":
        return total
    count = jnp.full(x.shape, int(include_self), jnp.int32).at[where].add(1)
    count = jnp.maximum(count, 1).astype(x.dtype)
    return total / count if is_inexact(x) else total // count


def _neutral(reduce: str, x: Array) -> Number:
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if is_inexact(x):
        return -math.inf if reduce == "amax" else math.inf
    return jnp.iinfo(x.dtype).min if reduce == "amax" else jnp.iinfo(x.dtype).max


def _multiply(x: Array, where: tuple, factors: Array) -> Array:
    """`x.at[where].multiply(factors)`, which JAX cannot differentiate if indices repeat."""
    if not is_inexact(x):
        return x.at[where].multiply(factors)
    is_zero = factors == 0
    nonzero = jnp.where(is_zero, 1, factors)
    fixed = lax.stop_gradient(nonzero)
    product = jnp.ones_like(x).at[where].multiply(fixed)
    # These terms are zero, but carry the gradient: by the product rule for the nonzero factors,
    # and directly for a zero that is the only one in its product.
    change = jnp.where(jnp.isfinite(fixed), (nonzero - fixed) / fixed, 0)
    relative_change = jnp.zeros_like(x).at[where].add(change)
    zero = jnp.zeros_like(x).at[where].add(jnp.where(is_zero, factors, 0))
    zeros = jnp.zeros(x.shape, jnp.int32).at[where].add(is_zero.astype(jnp.int32))
    return x * product * jnp.where(zeros == 0, 1 + relative_change, zero * (zeros == 1))


@register_op("aten.index_put", "aten._unsafe_index_put", "aten._index_put_impl")
def index_put(
    x: Array, indices: Indices, values: Array, accumulate: bool = False, unsafe: bool = False
) -> Array:
    while values.ndim and values.shape[0] == 1:
        values = values[0]
    if any(map(is_mask, indices)):
        return _put_under_mask(x, indices, cast(values, x.dtype), accumulate)
    return _write(x, subscript(indices), values, accumulate=accumulate)


def _put_under_mask(x: Array, indices: Indices, values: Array, accumulate: bool) -> Array:
    """`x[..., mask] = values` with shapes that do not depend on the mask."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) > 1:
        raise NotImplementedError(
            "assigning through a boolean mask together with another index; use torch.where"
        )
    ((first, mask),) = given
    mask = cast(mask, bool)
    trailing = x.shape[first + mask.ndim :]
    values = jnp.expand_dims(values, range(first + 1 + len(trailing) - values.ndim))
    if values.shape[first] == 1:
        shape = values.shape[:first] + (1,) * mask.ndim + values.shape[first + 1 :]
        values = values.reshape(shape)
    elif values.shape[first] == 0:
        return x
    else:
        values = values.at[along(first, _ranks(mask))].get(mode="fill")
    mask = mask.reshape(mask.shape + (1,) * len(trailing))
    return jnp.where(mask, x + values if accumulate else values, x)


def _ranks(mask: Array) -> Array:
    """For each true entry, how many come before it."""
    return jnp.where(mask, jnp.cumsum(mask.ravel()).reshape(mask.shape) - 1, 0)


@register_op("aten.masked_scatter")
def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    if source.size == 0:
        return x
    return jnp.where(mask, source.ravel().at[_ranks(mask)].get(mode="fill"), x)


@register_op("aten.put")
def put(x: Array, index: Array, source: Array, accumulate: bool = False) -> Array:
    return _write(x.ravel(), (index.ravel(),), source.ravel(), accumulate=accumulate).reshape(
        x.shape
    )


def _slices(x: Array, dim: int, index: Array) -> tuple:
    return along(axis_of(x, dim), jnp.atleast_1d(index))


@register_op("aten.index_copy", "aten.index_fill")
def index_copy(x: Array, dim: int, index: Array, source: Operand) -> Array:
    if isinstance(source, Number) or source.ndim == 0:
        # A mask counts a repeated index once in the value's gradient.
        rows = jnp.atleast_1d(x)
        chosen = _write(jnp.zeros(rows.shape[dim], bool), (index,), True)
        chosen = chosen.reshape(chosen.shape + (1,) * (rows.ndim - 1 - axis_of(x, dim)))
        return jnp.where(chosen, cast(source, x.dtype), rows).reshape(x.shape)
    return _write(jnp.atleast_1d(x), _slices(x, dim, index), source).reshape(x.shape)


@register_op("aten.index_add")
def index_add(x: Array, dim: int, index: Array, source: Array, *, alpha: Number = 1) -> Array:
    where = _slices(x, dim, index)
    return _write(jnp.atleast_1d(x), where, scaled(source, alpha), accumulate=True).reshape(x.shape)


@register_op("aten.index_reduce")
def index_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool = True
) -> Array:
    rows, source = jnp.atleast_1d(x, source)
    return _combine(rows, _slices(x, dim, index), source, reduce, include_self).reshape(x.shape)


def _elements(x: Array, dim: int, index: Array, src: Operand) -> tuple[Array, tuple, Array]:
    """Scatter's arguments as a target, a subscript and values."""
    x, index = jnp.atleast_1d(x, index)
    where = list(jnp.indices(index.shape, index.dtype, sparse=True))
    where[dim] = index
    src = cast(src, x.dtype)
    src = src[leading_corner(src, index.shape)] if src.ndim else jnp.full(index.shape, src)
    return x, tuple(where), src


@register_op("aten.scatter")
def scatter(x: Array, dim: int, index: Array, src: Operand, *, reduce: str | None = None) -> Array:
    if reduce is not None:
        return scatter_reduce(x, dim, index, src, {"add": "sum", "multiply": "prod"}[reduce])
    return _write(*_elements(x, dim, index, src)).reshape(x.shape) if index.size else x


@register_op("aten.scatter_add", "aten.scatter_reduce")
def scatter_reduce(
    x: Array,
    dim: int,
    index: Array,
    src: Operand,
    reduce: str = "sum",
    *,
    include_self: bool = True,
) -> Array:
    if index.size == 0:
        return x
    return _combine(*_elements(x, dim, index, src), reduce, include_self).reshape(x.shape)
