"""Sums, means, variances and extremes."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from torch_bridge._base import register_op
from torch_bridge.ops._axes import Dims, reduced_axes
from torch_bridge.ops._promotion import as_result, cast, promote, result_shape, widen


def _accumulate(
    reduce: Callable[..., Array], x: Array, dim: Dims = None, keepdim: bool = False, **_: object
) -> Array:
    return reduce(as_result(x), reduced_axes(x, dim), keepdims=keepdim)


for _name in ("sum", "nansum", "mean", "prod"):
    register_op(f"aten.{_name}")(functools.partial(_accumulate, getattr(jnp, _name)))


@register_op("aten.amax", "aten.max.default")
def amax(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return jnp.max(x, reduced_axes(x, dim), keepdims=keepdim)


@register_op("aten.amin", "aten.min.default")
def amin(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return jnp.min(x, reduced_axes(x, dim), keepdims=keepdim)


@register_op("aten.argmax")
def argmax(x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    return _position(lax.argmax, x, dim, keepdim)


@register_op("aten.argmin")
def argmin(x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    return _position(lax.argmin, x, dim, keepdim)


def _position(find: Callable[..., Array], x: Array, dim: int | None, keepdim: bool) -> Array:
    """Without int64, since JAX compiles this later, perhaps with its 64-bit types off."""
    if x.dtype == jnp.int64:
        best = (amax if find is lax.argmax else amin)(x, dim, keepdim=True)
        return _position(lax.argmax, x == best, dim, keepdim)
    if dim is None or not x.ndim:
        return find(x.ravel(), 0, jnp.int32).reshape((1,) * x.ndim * keepdim)
    found = find(x, dim % x.ndim, jnp.int32)
    return jnp.expand_dims(found, dim) if keepdim else found


def selected(x: Array, dim: int, indices: Array) -> tuple[Array, Array]:
    """The values at `indices`, which alone get a gradient, and the indices, in torch's shape."""
    values = jnp.take_along_axis(jnp.atleast_1d(x), jnp.atleast_1d(indices), dim)
    return values.reshape(result_shape()), indices.reshape(result_shape())


@register_op("aten.max.dim")
def max_with_index(x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    return selected(x, dim, argmax(x, dim, keepdim=True))


@register_op("aten.min.dim")
def min_with_index(x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    return selected(x, dim, argmin(x, dim, keepdim=True))


def _logical_axes(x: Array, dim: Dims) -> tuple[int, ...]:
    # Unlike the other reductions, `any` and `all` read an empty `dim` as no axis.
    return () if isinstance(dim, list | tuple) and not dim else reduced_axes(x, dim)


@register_op("aten.any", "aten._is_any_true")
def any_true(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return jnp.any(cast(x, bool), _logical_axes(x, dim), keepdims=keepdim)


@register_op("aten.all", "aten._is_all_true")
def all_true(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return jnp.all(cast(x, bool), _logical_axes(x, dim), keepdims=keepdim)


@register_op("aten.logsumexp")
def logsumexp(x: Array, dim: Dims, keepdim: bool = False) -> Array:
    return jax.nn.logsumexp(promote(x)[0], reduced_axes(x, dim), keepdims=keepdim)


@register_op("aten.var_mean.correction")
def var_mean(
    x: Array, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Array, Array]:
    x, axes = widen(x), reduced_axes(x, dim)
    count = math.prod(x.shape[axis] for axis in axes)
    freedom = max(count - (1 if correction is None else correction), 0)
    mean = jnp.mean(x, axes, keepdims=True)
    variance = jnp.sum(squared_magnitude(x - mean), axes, keepdims=keepdim) / freedom
    return variance, mean.reshape(variance.shape)


@register_op("aten.std_mean.correction")
def std_mean(
    x: Array, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Array, Array]:
    variance, mean = var_mean(x, dim, correction=correction, keepdim=keepdim)
    return root(variance), mean


register_op("aten.var.correction")(lambda *args, **options: var_mean(*args, **options)[0])
register_op("aten.std.correction")(lambda *args, **options: std_mean(*args, **options)[0])


def squared_magnitude(x: Array) -> Array:
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x**2


def root(x: Array, degree: float = 2) -> Array:
    """`x ** (1 / degree)` for a norm or a deviation, which have no gradient at zero."""
    positive = jnp.where(x == 0, 1, x)
    rooted = jnp.sqrt(positive) if degree == 2 else positive ** (1 / degree)
    return jnp.where(x == 0, 0 if degree > 0 else jnp.inf, rooted)
