"""Shares the rows of a batch among devices, and pads the shares to one size."""

import itertools
from collections.abc import Sequence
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
    """Which rows each device has, in each of the parts that a batch runs in.

    Examples:
        >>> split = Split.of(counts=[4, 3], hosts=[0, 0], parts=2)
        >>> split.counts.tolist(), split.pad(np.arange(7), axis=0, positions=[0, 1]).tolist()
        ([[2, 2], [2, 1]], [[0, 1, 4, 5], [2, 3, 6, 6]])
    """

    #: The real rows, by part and device.
    counts: np.ndarray
    #: The place of the first of them in the whole batch.
    starts: np.ndarray
    #: The rows of every device in every part, padding included.
    size: int

    @classmethod
    def of(cls, counts: Sequence[int], hosts: Sequence[int], parts: int = 1) -> "Split":
        """Cuts each host's rows evenly into parts, and drops those that are left without any.

        `counts` and `hosts` are by device.
        """
        if parts == 1:
            table = np.array([counts], np.int32)
            return cls(table, _starts(table), max(counts))
        tables, starts = list[np.ndarray](), list[np.ndarray]()
        for _, group in itertools.groupby(range(len(counts)), hosts.__getitem__):
            own = [counts[device] for device in group]
            sizes = [sum(own) // parts + (part < sum(own) % parts) for part in range(parts)]
            table = np.array([chunk_sizes(size, len(own)) for size in sizes], np.int32)
            starts.append(_starts(table) + sum(map(np.sum, tables)))
            tables.append(table)
        table, places = np.hstack(tables), np.hstack(starts).astype(np.int32)
        return cls(table[table.any(1)], places[table.any(1)], int(table.max()))

    def pad(self, array: Array, axis: int, positions: list[int]) -> Array:
        """Stacks the shares of the devices at `positions`, whose rows `array` holds in order.

        A share is its parts in turn. Padding repeats real rows, so whatever is finite on them is
        finite on it.
        """
        # NumPy's arrays are always copied: the step is asynchronous, and a loader may reuse them.
        is_numpy, shape = isinstance(array, np.ndarray), array.shape
        if len(self.counts) == 1 and shape[axis] == len(positions) * self.size:
            stacked = array.reshape(*shape[:axis], len(positions), self.size, *shape[axis + 1 :])
            stacked = stacked.copy() if is_numpy else stacked
        else:
            counts = self.counts[:, positions].T[..., None]
            starts = np.where(counts > 0, _starts(self.counts[:, positions]).T[..., None], 0)
            rows = (starts + np.arange(self.size) % np.maximum(counts, 1)).reshape(len(counts), -1)
            stacked = array.take(rows if is_numpy else jax.device_put(rows), axis, mode="clip")  # type: ignore[arg-type]
        return (np if is_numpy else jnp).moveaxis(stacked, axis, 0) if axis else stacked


def _starts(counts: np.ndarray) -> np.ndarray:
    return counts.cumsum(dtype=np.int32).reshape(counts.shape) - counts
