"""One device's share of the batch, and the moves between its rows and whole arrays.

Gradients follow one convention. The cotangent of an array with rows is complete, and zero on the
padding. That of a whole array is partial: its sum over the devices is the true one.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxsync._core import AXIS, chunk_sizes
from jaxsync._partition.planning import Layout, ShardedValue

Arrays = list[jax.Array]
#: The arrays that a device has computed so far.
Known = dict[ShardedValue, jax.Array]

_WIDE_TYPES = set(map(jnp.dtype, ("int64", "uint64", "float64", "complex128")))


def is_wide(sharded: ShardedValue) -> bool:
    return getattr(sharded.value.aval, "dtype", None) in _WIDE_TYPES


def keeping_types(values: Iterable[ShardedValue]) -> contextlib.AbstractContextManager[object]:
    """A trace may hold 64-bit values while `jax_enable_x64` is off. `jnp` would cut them to 32."""
    return jax.enable_x64(True) if any(map(is_wide, values)) else contextlib.nullcontext()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Share:
    """All but the last two fields are data, so batches of many sizes run through one program.

    For 7 rows on 3 devices, `counts` is `[[3, 3, 1]]`, `starts` is `[[0, 3, 6]]` and `size` is 3.
    The last device holds the rows 6, 6, 6, of which only the first is real. With micro-batches the
    two tables have a line for each part, and a device holds its rows of all parts in turn.
    """

    #: The real rows, by part and device.
    counts: jax.Array
    #: The place of the first of them in the whole batch.
    starts: jax.Array
    #: The rows of the whole batch.
    total: jax.Array
    #: The program's constants that change with the batch size.
    numbers: Sequence[jax.Array]
    #: The rows of every device in every part, padding included.
    size: int = dataclasses.field(metadata={"static": True})
    #: Whether this device's rows count as the whole batch.
    is_alone: bool = dataclasses.field(metadata={"static": True})

    @property
    def count(self) -> jax.Array:
        """This device's real rows."""
        return _own(self.counts).sum()

    def part(self, number: jax.Array) -> "Share":
        counts, starts = self.counts[number][None], self.starts[number][None]
        return dataclasses.replace(self, counts=counts, starts=starts)

    def alone(self) -> "Share":
        """For a result of this device's own. Without rows it uses padding, to stay finite."""
        return dataclasses.replace(self, counts=jnp.maximum(self.counts, 1), is_alone=True)

    def along(self, layout: Layout) -> "Share":
        """The share of whichever axis `layout` cuts, which need not be that of the batch."""
        if layout.length is None:
            return self
        sizes = chunk_sizes(layout.length, self.counts.shape[1])
        counts = jnp.array([sizes])
        return Share(counts, counts.cumsum() - counts, counts.sum(), (), max(sizes), self.is_alone)

    def padded_rows(self, layout: Layout) -> int:
        share = self.along(layout)
        return len(share.counts) * share.size

    def mask(self, layout: Layout, rank: int) -> jax.Array:
        """Which entries are real, in a shape that broadcasts against an array of this rank."""
        share = self.along(layout)
        is_real = (jnp.arange(share.size) < _own(share.counts)).reshape(-1, 1)
        shape = layout.repeats, len(is_real), layout.run
        return _on_axis(jnp.broadcast_to(is_real, shape), layout, rank)

    def positions(self, layout: Layout, rank: int) -> jax.Array:
        """The index that each entry has along the whole array's axis, shaped like `mask`."""
        share = self.along(layout)
        rows = jnp.arange(layout.repeats)[:, None] * share.total + share._row_numbers()
        return _on_axis(rows[..., None] * layout.run + jnp.arange(layout.run), layout, rank)

    def slice(self, whole: jax.Array, layout: Layout) -> jax.Array:
        if self.is_alone:
            return whole
        rows = self.along(layout)._row_numbers()
        return _on_rows(whole, layout, lambda x, axis: jnp.take(x, rows, axis, mode="clip"))

    def all_gather(self, part: jax.Array, layout: Layout, rows: int) -> jax.Array:
        if self.is_alone:
            return part
        share = self.along(layout)

        def collect(x: jax.Array, axis: int) -> jax.Array:
            padded = lax.all_gather(x, AXIS, axis=axis, tiled=True)
            if len(share.counts) == 1 and padded.shape[axis] == rows:
                return padded
            offsets = jnp.arange(share.size)
            is_real = offsets < share.counts.T[..., None]
            places = jnp.where(is_real, share.starts.T[..., None] + offsets, rows)
            return padded.take(places.ravel().argsort()[:rows], axis, mode="clip")

        return _on_rows(part, layout, collect)

    def psum(self, partial: jax.Array) -> jax.Array:
        return partial if self.is_alone else lax.psum(partial, AXIS)

    def as_partial(self, whole: jax.Array) -> jax.Array:
        """The inverse of `psum`: the first device keeps all of it."""
        return whole if self.is_alone else jnp.where(lax.axis_index(AXIS) == 0, whole, 0)

    def _row_numbers(self) -> jax.Array:
        """The place of each of this device's rows. Padding repeats rows, as in `Split.pad`."""
        count, start = _own(self.counts), _own(self.starts)
        places = start + jnp.arange(self.size) % jnp.maximum(count, 1)
        return jnp.where(count > 0, places, 0).ravel()


@jax.jit
def _own(table: jax.Array) -> jax.Array:
    """This device's column. XLA takes a sum once, and would repeat an index in each kernel."""
    return table.sum(1, where=jnp.arange(table.shape[1]) == lax.axis_index(AXIS), keepdims=True)


def _on_axis(values: jax.Array, layout: Layout, rank: int) -> jax.Array:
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
