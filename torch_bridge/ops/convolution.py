"""Convolutions of any rank, and the patches they slide over."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

import jaxsync
from torch_bridge._base import register_op
from torch_bridge.ops._promotion import widen
from torch_bridge.ops._windows import (
    Sizes,
    per_axis,
    sliding_windows,
    to_channels_first,
    to_channels_last,
)


@register_op("aten.convolution", "aten._convolution.default")
def convolution(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    *backend_flags: object,
) -> jax.Array:
    rank = weight.ndim - 2
    stride, padding, dilation, output_padding = (
        per_axis(option, rank) for option in (stride, padding, dilation, output_padding)
    )
    ones = (1,) * rank
    if transposed:
        reach = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
        edges = [
            (full - cut, full - cut + extra)
            for full, cut, extra in zip(reach, padding, output_padding, strict=True)
        ]
        weight = _adjoint_kernel(weight, groups)
    else:
        edges = [(amount, amount) for amount in padding]

    spatial = "DHW"[-rank:]
    y = jaxsync.conv_general_dilated(
        to_channels_last(x, rank),
        weight.astype(x.dtype),
        window_strides=ones if transposed else stride,
        padding=edges,
        lhs_dilation=stride if transposed else ones,
        rhs_dilation=dilation,
        dimension_numbers=(f"N{spatial}C", f"OI{spatial}", f"N{spatial}C"),
        feature_group_count=groups,
    )
    return to_channels_first(y if bias is None else y + bias, rank)


def _adjoint_kernel(weight: jax.Array, groups: int) -> jax.Array:
    """Turns a transposed convolution's `(in, out / groups, ...)` into a plain one's kernel."""
    inputs, outputs, *size = weight.shape
    grouped = weight.reshape(groups, inputs // groups, outputs, *size).swapaxes(1, 2)
    kernel = grouped.reshape(groups * outputs, inputs // groups, *size)
    return jnp.flip(kernel, range(2, kernel.ndim))


@register_op("aten.conv_tbc")
def conv_tbc(x: jax.Array, weight: jax.Array, bias: jax.Array, pad: int = 0) -> jax.Array:
    y = convolution(x.transpose(1, 2, 0), weight.T, bias, 1, pad, 1, False, 0, 1)
    return y.transpose(2, 0, 1)


@register_op("aten.im2col")
def unfold(
    x: jax.Array, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> jax.Array:
    *batch, channels, height, width = x.shape
    options = (per_axis(option, 2) for option in (kernel_size, dilation, padding, stride))
    counts = [
        (length + 2 * pad - gap * (size - 1) - 1) // step + 1
        for length, size, gap, pad, step in zip((height, width), *options, strict=True)
    ]
    rows, columns = sliding_windows((height, width), counts, kernel_size, stride, padding, dilation)
    x = jnp.stack(rows.taps(x, x.ndim - 2), axis=-3)
    x = jnp.stack(columns.taps(x, x.ndim - 1), axis=-3)
    return x.reshape(*batch, channels * rows.size * columns.size, math.prod(counts))


@register_op("aten.col2im")
def fold(
    patches: jax.Array,
    output_size: Sequence[int],
    kernel_size: Sizes,
    dilation: Sizes,
    padding: Sizes,
    stride: Sizes,
) -> jax.Array:
    """Adds overlapping patches back into an image: the transpose of `unfold`."""
    patches = widen(patches)
    channels = patches.shape[-2] // math.prod(per_axis(kernel_size, 2))
    image = lax.full_like(patches, 0, shape=(*patches.shape[:-2], channels, *output_size))
    _, transpose = jax.vjp(lambda x: unfold(x, kernel_size, dilation, padding, stride), image)
    return transpose(patches)[0]
