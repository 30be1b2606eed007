"""One description for all three passes of a convolution, and the means to rewrite it.

The scalar `sum(conv(x, w) * y)` is linear in each of `x`, `w` and `y`. Its derivative in `y` is
the forward pass, in `x` the input gradient, and in `w` the kernel gradient. So a rewrite that
keeps this scalar is written once and serves every pass.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsync._core import unfused

ROLES = ("x", "w", "y")


class Axis(NamedTuple):
    """A spatial axis: output `o` reads the dilated input at `o * stride + tap * dilation - low`."""

    size: int = 1
    taps: int = 1
    out: int = 1
    low: int = 0
    stride: int = 1
    dilation: int = 1
    input_dilation: int = 1

    @property
    def span(self) -> int:
        """The extent of the dilated kernel."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def reach(self) -> int:
        """The distance from the first window's start to the last one's, inclusive."""
        return (self.out - 1) * self.stride + 1

    @property
    def high(self) -> int:
        """The padding that ends with the last window; negative if input is left unread."""
        return self.reach + self.span - 2 - (self.size - 1) * self.input_dilation - self.low

    def mirrored(self) -> "Axis":
        """The axis of the transposed convolution, whose taps come in reverse order."""
        return self._replace(
            size=self.out,
            out=self.size,
            low=self.span - 1 - self.low,
            stride=self.input_dilation,
            input_dilation=self.stride,
        )


@dataclasses.dataclass(frozen=True)
class Problem:
    """Two arrays of a convolution, and a `ShapeDtypeStruct` in place of the one to compute."""

    x: Any  # (batch, *sizes, inputs)
    w: Any  # (*taps, inputs // groups, outputs)
    y: Any  # (batch, *outs, outputs)
    unknown: str
    axes: tuple[Axis, ...]
    groups: int = 1
    taps_last: bool = False  # The kernel lies in memory as PyTorch's: (outputs, inputs, *taps).
    may_lose_digits: bool = False  # Whether a form may round more than the plain sum does.

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def rows(self) -> int:
        """The number of output positions in the batch."""
        return math.prod(self.y.shape[:-1])

    @property
    def group_inputs(self) -> int:
        return self.w.shape[-2]

    @property
    def group_outputs(self) -> int:
        return self.w.shape[-1] // self.groups

    def replace(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, **changes)


Form = Callable[[Problem], jax.Array]
LinearMap = Callable[[jax.Array], jax.Array]


def rewrite(
    form: Form, problem: Problem, *, fuse: bool = True, **changes: LinearMap | Any
) -> jax.Array:
    """Solve `problem` by `form`, after passing `x`, `w` or `y` through the given linear maps.

    The map of the unknown array is applied to the result, transposed. Other keywords replace the
    problem's fields. With `fuse=False` each map runs as a loop of its own.
    """
    run = (lambda f, array: f(array)) if fuse else unfused
    maps = {role: changes.pop(role) for role in ROLES if role in changes}
    for role, f in maps.items():
        array = getattr(problem, role)
        changes[role] = jax.eval_shape(f, array) if role == problem.unknown else run(f, array)
    result = form(problem.replace(**changes))
    if problem.unknown not in maps:
        return result
    transposed = jax.linear_transpose(maps[problem.unknown], getattr(problem, problem.unknown))
    return run(lambda array: transposed(array)[0], result)


def pad(x: jax.Array, axes: tuple[Axis, ...]) -> jax.Array:
    """Write out the padding and the input dilation, and drop what lies beyond the windows."""
    edges = [(0, 0, 0), *((a.low, a.high, a.input_dilation - 1) for a in axes), (0, 0, 0)]
    return lax.pad(x, jnp.zeros((), x.dtype), edges) if any(map(any, edges)) else x


def padded(form: Form, p: Problem) -> jax.Array:
    """Pad `x`, so that `form` meets neither padding nor input dilation."""
    axes = tuple(a._replace(size=a.reach + a.span - 1, low=0, input_dilation=1) for a in p.axes)
    return rewrite(form, p, x=lambda x: pad(x, p.axes), axes=axes)


def mirrored(form: Form, p: Problem) -> jax.Array:
    """Exchange input and output, and with them stride and input dilation.

    A transposed convolution thus becomes the input gradient of a strided one, and never
    multiplies the zeros between its inputs.
    """

    def flip(w: jax.Array) -> jax.Array:
        taps = w.shape[:-2]
        w = jnp.flip(w, range(len(taps))).reshape(*taps, p.group_inputs, p.groups, -1)
        return w.swapaxes(-1, -3).reshape(*taps, p.group_outputs, -1)

    axes = tuple(a.mirrored() for a in p.axes)
    unknown = {"x": "y", "w": "w", "y": "x"}[p.unknown]
    return rewrite(form, p.replace(x=p.y, y=p.x, unknown=unknown, axes=axes), w=flip)


def in_chunks(form: Form, problem: Problem, limit: int) -> jax.Array:
    """Run `form` on equal chunks of the batch, each of at most `limit` samples but at least one."""
    batch = problem.x.shape[0]
    size = max(n for n in range(1, batch + 1) if batch % n == 0 and n <= max(limit, 1))
    if size == batch:
        return form(problem)

    def split(array: jax.Array) -> jax.Array:
        return array.reshape(-1, size, *array.shape[1:])

    chunks = {role: split(getattr(problem, role)) for role in "xy" if role != problem.unknown}
    whole = getattr(problem, problem.unknown)
    if problem.unknown == "w":
        return lax.scan(
            lambda total, chunk: (total + form(problem.replace(**chunk)), None),
            jnp.zeros(whole.shape, whole.dtype),
            chunks,
        )[0]
    part = {problem.unknown: jax.ShapeDtypeStruct((size, *whole.shape[1:]), whole.dtype)}
    return lax.map(lambda chunk: form(problem.replace(**chunk, **part)), chunks).reshape(
        whole.shape
    )
