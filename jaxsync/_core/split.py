"""Shares the rows of a batch among devices, and pads the shares to one size."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Array = jax.Array | np.ndarray


def chunk_sizes(rows: int, chunks: int) -> tuple[int, ...]:
    """`torch.chunk`'s sizes where it makes that many pieces, else as even as can be."""
    largest = -(-rows // chunks)
    last = rows - largest * (chunks - 1)
    if last > 0:
        return (largest,) * (chunks - 1) + (last,)
    return tuple(rows // chunks + (i < rows % chunks) for i in range(chunks))


class Split(NamedTuple):
    counts: tuple[int, ...]  # the real rows of each device
    rows: int  # the rows of every device, padding included

    def pad(self, array: Array, axis: int, positions: list[int]) -> Array:
        """Stacks the shares of the devices at `positions`, whose rows `array` holds in order.

        Padding repeats real rows, so whatever is finite on them is finite on it.
        """
        counts = np.array(self.counts)[positions, None]
        starts = np.where(counts > 0, np.cumsum(counts)[:, None] - counts, 0)
        sources = starts + np.arange(self.rows) % np.maximum(counts, 1)
        if isinstance(array, np.ndarray):
            # Always a copy: the step is asynchronous, and a loader may reuse its buffer.
            return np.moveaxis(array.take(sources, axis), axis, 0)
        if (counts == self.rows).all():
            stacked = array.reshape(*array.shape[:axis], *sources.shape, *array.shape[axis + 1 :])
        else:
            stacked = jnp.take(array, sources, axis, mode="clip")
        return jnp.moveaxis(stacked, axis, 0)
