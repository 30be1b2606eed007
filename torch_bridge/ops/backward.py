"""Backward operators that a module may call itself, as `torch.nn.grad.conv2d_input` does."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from torch_bridge._base import current_op, register_op
from torch_bridge.ops.convolution import convolution
from torch_bridge.ops.pooling import adaptive_avg_pool, avg_pool


def _pull_back(grad: Array, forward: Callable[..., Array], *inputs: Array) -> tuple[Array, ...]:
    result = jax.ShapeDtypeStruct(grad.shape, grad.dtype)
    token = current_op.set(dataclasses.replace(current_op.get(), result=result))
    try:
        _, pull_back = jax.vjp(lambda *xs: forward(*xs).astype(grad.dtype), *inputs)
    finally:
        current_op.reset(token)
    return pull_back(grad)


@register_op("aten.convolution_backward")
def convolution_backward(
    grad: Array, x: Array, weight: Array, bias_sizes: Sequence[int] | None, *options: Any
) -> tuple[Array, ...]:
    *geometry, _wanted = options
    bias = jnp.zeros(grad.shape[1], grad.dtype)
    return _pull_back(grad, lambda *xs: convolution(*xs, *geometry), x, weight, bias)


@register_op("aten.avg_pool2d_backward")
def avg_pool2d_backward(grad: Array, x: Array, *options: Any) -> Array:
    return _pull_back(grad, lambda x: avg_pool(2, x, *options), x)[0]


@register_op("aten._adaptive_avg_pool2d_backward")
def adaptive_avg_pool2d_backward(grad: Array, x: Array) -> Array:
    return _pull_back(grad, lambda x: adaptive_avg_pool(x, grad.shape[-2:]), x)[0]


@register_op("aten.max_pool2d_with_indices_backward")
def max_pool2d_with_indices_backward(grad: Array, x: Array, *options: Any) -> Array:
    *_geometry, indices = options

    def chosen(x: Array) -> Array:
        flat_x, flat_indices = (lax.collapse(array, -2) for array in (x, indices))
        return jnp.take_along_axis(flat_x, flat_indices, -1).reshape(grad.shape)

    return _pull_back(grad, chosen, x)[0]
