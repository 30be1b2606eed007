"""Vector norms and distances."""

import math

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torch_bridge._base import register_op
from torch_bridge.ops._axes import Dims, axis_of, reduced_axes
from torch_bridge.ops._promotion import compute_dtype, promote, result_dtype
from torch_bridge.ops.arithmetic import absolute
from torch_bridge.ops.reductions import root, squared_magnitude


@register_op("aten.linalg_vector_norm", "aten.norm")
def vector_norm(
    x: Array,
    ord: float | None = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Array:
    x = x.astype(jnp.promote_types(x.dtype, compute_dtype(result_dtype())))
    axes = reduced_axes(x, dim)
    if ord is None or ord == 2:
        return root(jnp.sum(squared_magnitude(x), axes, keepdims=keepdim))
    size = absolute(x)
    if ord == 0:
        return jnp.sum(size != 0, axes, size.dtype, keepdims=keepdim)
    if ord == 1:
        return jnp.sum(size, axes, keepdims=keepdim)
    if ord == math.inf:
        return jnp.max(size, axes, keepdims=keepdim, initial=0)
    if ord == -math.inf:
        return jnp.min(size, axes, keepdims=keepdim, initial=math.inf)
    return root(jnp.sum(root(size, 1 / ord), axes, keepdims=keepdim), ord)


@register_op("aten._cdist_forward")
def cdist(x1: Array, x2: Array, p: float, compute_mode: int | None = None) -> Array:
    x1, x2 = promote(x1, x2)
    return vector_norm(x1[..., :, None, :] - x2[..., None, :, :], p, -1)


@register_op("aten._euclidean_dist")
def euclidean_dist(x1: Array, x2: Array) -> Array:
    x1, x2 = promote(x1, x2)
    lengths = jnp.sum(x1**2, -1)[..., :, None] + jnp.sum(x2**2, -1)[..., None, :]
    # A difference of large terms, of which TF32 would leave nothing for points that are close.
    return root(jnp.maximum(lengths - 2 * jnp.matmul(x1, x2.mT, precision="highest"), 0))


@register_op("aten._pdist_forward")
def pdist(x: Array, p: float = 2) -> Array:
    first, second = np.triu_indices(len(x), 1)
    return vector_norm(x[first] - x[second], p, -1)


@register_op("aten.renorm")
def renorm(x: Array, p: float, dim: int, maxnorm: float) -> Array:
    norm = vector_norm(x, p, [axis for axis in range(x.ndim) if axis != axis_of(x, dim)], True)
    return x * jnp.where(norm > maxnorm, maxnorm / (norm + 1e-7), 1)
