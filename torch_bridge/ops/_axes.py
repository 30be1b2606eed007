"""Torch's conventions for `dim` arguments."""

from collections.abc import Sequence

import jax

Dims = int | Sequence[int] | None


def axis_of(x: jax.Array, dim: int) -> int:
    """`dim` counted from the front. A 0-d tensor accepts 0 and -1."""
    return dim % max(x.ndim, 1)


def reduced_axes(x: jax.Array, dim: Dims) -> tuple[int, ...]:
    """The axes that a reduction covers. No `dim`, or an empty one, means all."""
    dims = [dim] if isinstance(dim, int) else dim
    if not dims or x.ndim == 0:
        return tuple(range(x.ndim))
    return tuple(sorted(axis_of(x, dim) for dim in dims))


def along(axis: int, index: object) -> tuple:
    """A subscript that applies `index` to one axis."""
    return (slice(None),) * axis + (index,)
