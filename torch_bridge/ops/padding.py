"""Padding. Torch lists the amounts from the last axis backwards, and negative ones crop."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from torch_bridge._base import register_op


def _widths(pad: Sequence[int], ndim: int) -> list[tuple[int, int]]:
    pairs = list(zip(pad[::2], pad[1::2], strict=True))
    return [(0, 0)] * (ndim - len(pairs)) + pairs[::-1]


@register_op("aten.constant_pad_nd")
def constant_pad(x: jax.Array, pad: Sequence[int], value: float = 0) -> jax.Array:
    widths = [(before, after, 0) for before, after in _widths(pad, x.ndim)]
    return lax.pad(x, jnp.asarray(value).astype(x.dtype), widths)


def _crop(x: jax.Array, pad: Sequence[int]) -> jax.Array:
    return constant_pad(x, [min(amount, 0) for amount in pad]) if min(pad) < 0 else x


def _extend(x: jax.Array, pad: Sequence[int], mode: str) -> jax.Array:
    """Axis by axis, since `jnp.pad` also slices those it leaves alone, the rows among them."""
    for axis, (before, after) in enumerate(_widths([max(amount, 0) for amount in pad], x.ndim)):
        if before or after:
            extend = functools.partial(jnp.pad, pad_width=(before, after), mode=mode)
            x = jnp.apply_along_axis(extend, axis, x)
    return x


def _extend_then_crop(x: jax.Array, pad: Sequence[int], *, mode: str) -> jax.Array:
    return _crop(_extend(x, pad, mode), pad)


@register_op("aten._pad_circular")
def circular_pad(x: jax.Array, pad: Sequence[int]) -> jax.Array:
    return _extend(_crop(x, pad), pad, "wrap")


for _name, _mode in (("reflection", "reflect"), ("replication", "edge")):
    register_op(*(f"aten.{_name}_pad{rank}d" for rank in (1, 2, 3)))(
        functools.partial(_extend_then_crop, mode=_mode)
    )
