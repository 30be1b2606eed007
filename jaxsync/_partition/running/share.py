"""One device's share of the batch, and the moves between its rows and whole arrays.

Gradients follow one convention. The cotangent of an array with rows is complete, and zero on the
padding. That of a whole array is a part: its sum over the devices is the true one.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsync._core import AXIS, chunk_sizes
from jaxsync._partition.planning import Layout

Arrays = list[jax.Array]


class Cut(NamedTuple):
    """How rows are dealt to the devices, each of which pads its own to `size`."""

    counts: jax.Array
    #: The place of each device's first row in the whole batch.
    starts: jax.Array
    #: The rows of the whole batch.
    total: jax.Array | int
    size: int

    @property
    def is_real(self) -> jax.Array:
        return jnp.arange(self.size) < _own(self.counts)

    @property
    def row_numbers(self) -> jax.Array:
        """The place of each of this device's rows. Padding repeats rows, as in `Split.pad`."""
        count, start = _own(self.counts), _own(self.starts)
        return jnp.where(count > 0, start + jnp.arange(self.size) % jnp.maximum(count, 1), 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Share:
    """All but the last two fields are data, so batches of many sizes run through one program."""

    counts: jax.Array
    starts: jax.Array
    total: jax.Array
    #: The program's constants that change with the batch size.
    numbers: Sequence[jax.Array]
    size: int = dataclasses.field(metadata={"static": True})
    #: Whether this device's rows count as the whole batch.
    is_alone: bool = dataclasses.field(metadata={"static": True})

    @property
    def count(self) -> jax.Array:
        return _own(self.counts)

    def alone(self) -> "Share":
        """For a result of this device's own. Without rows it uses padding, to stay finite."""
        return dataclasses.replace(self, counts=jnp.maximum(self.counts, 1), is_alone=True)

    def cut(self, layout: Layout) -> Cut:
        if layout.length is None:
            return Cut(self.counts, self.starts, self.total, self.size)
        counts = jnp.array(chunk_sizes(layout.length, len(self.counts)))
        return Cut(counts, counts.cumsum() - counts, layout.length, self.size_of(layout))

    def size_of(self, layout: Layout) -> int:
        return self.size if layout.length is None else -(-layout.length // len(self.counts))

    def mask(self, layout: Layout, rank: int) -> jax.Array:
        """Which entries are real, in a shape that broadcasts against an array of this rank."""
        is_real = self.cut(layout).is_real[:, None]
        return _along(
            jnp.broadcast_to(is_real, (layout.repeats, len(is_real), layout.run)), layout, rank
        )

    def positions(self, layout: Layout, rank: int) -> jax.Array:
        """The index that each entry has along the whole array's axis, shaped like `mask`."""
        cut = self.cut(layout)
        rows = jnp.arange(layout.repeats)[:, None] * cut.total + cut.row_numbers
        return _along(rows[..., None] * layout.run + jnp.arange(layout.run), layout, rank)

    def take(self, whole: jax.Array, layout: Layout) -> jax.Array:
        if self.is_alone:
            return whole
        cut = self.cut(layout)
        return _on_rows(
            whole, layout, lambda x, axis: jnp.take(x, cut.row_numbers, axis, mode="clip")
        )

    def gather(self, part: jax.Array, layout: Layout, rows: int) -> jax.Array:
        if self.is_alone:
            return part
        cut = self.cut(layout)

        def collect(x: jax.Array, axis: int) -> jax.Array:
            padded = lax.all_gather(x, AXIS, axis=axis, tiled=True)
            if padded.shape[axis] == rows:
                return padded
            is_real = jnp.arange(cut.size) < cut.counts[:, None]
            return padded.take(jnp.flatnonzero(is_real, size=rows), axis, mode="clip")

        return _on_rows(part, layout, collect)

    def sum(self, part: jax.Array) -> jax.Array:
        return part if self.is_alone else lax.psum(part, AXIS)

    def as_part(self, whole: jax.Array) -> jax.Array:
        """The inverse of `sum`: the first device keeps all of it."""
        return whole if self.is_alone else jnp.where(lax.axis_index(AXIS) == 0, whole, 0)


@jax.jit
def _own(by_device: jax.Array) -> jax.Array:
    """This device's entry. XLA takes a sum once, and would repeat an index in each kernel."""
    return by_device.sum(where=jnp.arange(len(by_device)) == lax.axis_index(AXIS))


def _along(values: jax.Array, layout: Layout, rank: int) -> jax.Array:
    return values.reshape([-1 if axis == layout.axis else 1 for axis in range(rank)])


def _on_rows(
    x: jax.Array, layout: Layout, move: Callable[[jax.Array, int], jax.Array]
) -> jax.Array:
    """Applies `move` to the axis of the rows, once that is unfolded."""
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        data = _on_rows(jax.random.key_data(x), layout, move)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    moved = move(x.reshape(layout.unfolded(x.shape, layout.rows_in(x.shape))), layout.axis + 1)
    return moved.reshape(layout.resized(x.shape, moved.shape[layout.axis + 1]))
