"""Choose the form of each pass of a convolution on CPU, from its shapes alone."""

import jax
import jax.numpy as jnp

from jaxsync._conv_forms import direct, patches, shifted
from jaxsync._conv_problem import Axis, Form, Problem, padded, rewrite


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
    if p.group_inputs == 1 and p.groups > 1:
        return shifted
    if (
        p.groups > 1
        or p.taps == 1
        or p.rows < p.group_outputs
        or any(a.span > a.size for a in p.axes)
    ):
        return patches
    if p.unknown == "w" and p.group_inputs < 16:
        return patches
    return direct


def mirrored(form: Form, p: Problem) -> jax.Array:
    """Exchange input and output, and with them stride and input dilation.

    A transposed convolution thus becomes the input gradient of a strided one, and never
    multiplies the zeros between its inputs.
    """

    def flip(w: jax.Array) -> jax.Array:
        taps = w.shape[:-2]
        w = jnp.flip(w, range(len(taps))).reshape(*taps, p.group_inputs, p.groups, -1)
        return w.swapaxes(-1, -3).reshape(*taps, p.group_outputs, -1)

    axes = tuple(
        Axis(a.out, a.taps, a.size, a.span - 1 - a.low, a.input_dilation, a.dilation, a.stride)
        for a in p.axes
    )
    unknown = {"x": "y", "w": "w", "y": "x"}[p.unknown]
    return rewrite(form, p.replace(x=p.y, y=p.x, unknown=unknown, axes=axes), w=flip)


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
