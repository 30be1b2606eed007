"""Choose the form of each pass of a convolution on CPU, from its shapes alone."""

import functools
import math

import jax
import jax.numpy as jnp

from jaxsync._conv.depthwise import shifted
from jaxsync._conv.forms import direct, patches, split_patches
from jaxsync._conv.problem import Axis, Form, Problem, mirrored, padded, rewrite
from jaxsync._conv.winograd import TAPS, TILE, tiles_along, winograd


def solve(p: Problem) -> jax.Array:
    """Compute the unknown array of `p`."""
    if any(a.input_dilation > 1 for a in p.axes):
        strided = any(a.stride > 1 for a in p.axes)
        return padded(solve, p) if strided else mirrored(solve, p)
    live = [_live_taps(a) for a in p.axes]
    if not all(live):
        result = getattr(p, p.unknown)
        return jnp.zeros(result.shape, result.dtype)
    if any(len(taps) < a.taps for taps, a in zip(live, p.axes, strict=True)):
        return _trimmed(solve, p, live)
    return choose(p)(p)


def choose(p: Problem) -> Form:
    """The fastest form for a problem without input dilation. Patches are never far from it."""
    if p.groups > 1 and p.group_inputs == 1 and p.group_outputs < 8:
        return shifted  # Depthwise: there is no matrix product to be had, only vectors.
    if _suits_winograd(p):
        return winograd
    if _suits_xla(p):
        return direct
    if _is_bound_by_copying(p):
        return split_patches
    if p.taps > 1 and all(a.stride == 1 for a in p.axes) and _outputs_make_better_patches(p):
        return functools.partial(mirrored, patches)
    return patches


def _suits_winograd(p: Problem) -> bool:
    """Whether the multiplications that it saves outweigh its transforms."""
    tiles = p.x.shape[0] * math.prod(map(tiles_along, p.axes))
    return (
        p.may_lose_digits
        and p.groups == 1
        and [(a.taps, a.stride) for a in p.axes] == [(TAPS, 1)] * 2
        # Transforming the maps costs about as much as a product with 64 channels.
        and min(p.group_inputs, p.group_outputs) >= 64
        # Transforming the kernel, which grows fourfold, costs as much as some tens of tiles.
        and tiles >= 48
        # Tiles that overhang the map are computed in full.
        and p.rows >= 0.7 * tiles * TILE**2
    )


def _suits_xla(p: Problem) -> bool:
    """Whether XLA's convolution runs near the matrix-product rate, and so saves copying patches."""
    return (
        # Its kernel gradient is a convolution with a map-sized kernel, at half that rate or less.
        p.unknown != "w"
        # A strided input gradient with few channels is up to 45 times slower than patches.
        and (p.unknown == "y" or all(a.stride == 1 for a in p.axes))
        # Groups and a third axis each cost a factor of 3 to 6.
        and p.groups == 1
        and len(p.axes) <= 2
        # A single tap is a matrix product as it stands.
        and p.taps > 1
        # A kernel that is larger than its map falls to a loop up to 100 times slower.
        and all(a.span <= min(a.size, a.out * a.stride) for a in p.axes)
        # With 16 channels or fewer on both sides it does not use its fast kernels either.
        and max(p.group_inputs, p.group_outputs) > 16
        # It reorders the kernel, which costs more than patches once the kernel is the larger.
        and p.rows > p.group_outputs
    )


def _is_bound_by_copying(p: Problem) -> bool:
    """Whether a copied entry would serve few outputs, and split patches copy far fewer."""
    first = p.axes[0]
    whole = p.taps * p.group_inputs
    split = p.taps // first.taps * p.group_inputs + first.taps * p.group_outputs
    return first.stride == 1 and p.group_outputs <= 32 and split < 0.7 * whole


def _outputs_make_better_patches(p: Problem) -> bool:
    """With stride 1, patches of `y` serve as well as patches of `x`, and may be smaller."""
    if p.rows <= p.group_outputs:
        return False  # Mirroring copies the kernel, here the largest array.
    if p.unknown == "x":  # Gathering patches is cheaper than adding them back.
        return p.group_outputs <= 2 * p.group_inputs
    return 2 * p.group_outputs < p.group_inputs


def _live_taps(a: Axis) -> range:
    """The taps from the first to the last whose path crosses the input, not padding alone."""
    first = -((a.reach - 1 - a.low) // a.dilation)
    last = (a.size - 1 + a.low) // a.dilation
    return range(max(first, 0), min(last + 1, a.taps))


def _trimmed(form: Form, p: Problem, live: list[range]) -> jax.Array:
    """Drop dead taps: a 3x3 kernel on a 1x1 map, or dilated beyond its map, is a 1x1 kernel."""
    axes = tuple(
        a._replace(taps=len(taps), low=a.low - taps.start * a.dilation)
        for taps, a in zip(live, p.axes, strict=True)
    )
    return rewrite(form, p, w=lambda w: w[tuple(slice(t.start, t.stop) for t in live)], axes=axes)
