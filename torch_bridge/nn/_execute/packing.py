"""Joins many tensors into a few flat ones, since each copy to an accelerator has a fixed cost.

There is one buffer for each dtype that every device gets whole, and one for each dtype that is
split. A split buffer holds the first device's share of each tensor, then the second's, and so on:

    w (2, 3), b (3,)         on each device    [w b]
    x (4, 5), noise (4, 2)   on two devices    [x[:2] noise[:2] | x[2:] noise[2:]]

The compiled program takes them apart again.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import torch

T = TypeVar("T")

#: Copying a longer vector takes more time than handling it alone.
_LARGEST_BUNDLED = 2**13


class Slot(NamedTuple):
    """Where a tensor lies in each share of its buffer."""

    start: int
    stop: int
    shape: tuple[int, ...]
    position: int


class Group(NamedTuple):
    """The tensors of one buffer, which are each cut into `shares` along `axis`."""

    shares: int
    axis: int
    slots: tuple[Slot, ...]

    @property
    def size(self) -> int:
        return self.shares * self.slots[-1].stop

    def joined(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """A new tensor with a row for each share, on a GPU if any of `tensors` is."""
        device = next((x.device for x in tensors if x.is_cuda), "cpu")
        rows = []
        for start, stop, _, position in self.slots:
            x = tensors[position].detach().to(device, non_blocking=True)
            x = (
                x.unflatten(self.axis, (self.shares, -1)).movedim(self.axis, 0)
                if self.shares > 1
                else x
            )
            rows.append(x.reshape(self.shares, stop - start))
        return torch.cat(rows, 1)

    def taken_apart(self, buffer: jax.Array) -> dict[int, jax.Array]:
        rows, arrays = buffer.reshape(self.shares, self.slots[-1].stop), {}
        for start, stop, shape, position in self.slots:
            x = rows[:, start:stop]
            if self.shares > 1:
                share = (
                    *shape[: self.axis],
                    shape[self.axis] // self.shares,
                    *shape[self.axis + 1 :],
                )
                x = jnp.moveaxis(x.reshape(self.shares, *share), 0, self.axis)
            arrays[position] = x.reshape(shape)
        return arrays


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    buffers: list[Any]
    groups: tuple[Group, ...] = dataclasses.field(metadata={"static": True})


def grouped(arrays: Sequence[Any], shares: Sequence[int], axis: int) -> tuple[Group, ...]:
    """`arrays` are tensors or their JAX types, and `shares` how many parts each is cut into."""
    found: dict[tuple[Hashable, int], list[Slot]] = {}
    for position, (x, count) in enumerate(zip(arrays, shares, strict=True)):
        slots = found.setdefault((x.dtype, count), [])
        start = slots[-1].stop if slots else 0
        slots.append(Slot(start, start + math.prod(x.shape) // count, tuple(x.shape), position))
    return tuple(Group(count, axis, tuple(slots)) for (_, count), slots in found.items())


def unpacked(operands: Packed | list[jax.Array]) -> list[jax.Array]:
    if not isinstance(operands, Packed):
        return operands
    arrays: dict[int, jax.Array] = {}
    for group, buffer in zip(operands.groups, operands.buffers, strict=True):
        arrays |= group.taken_apart(buffer)
    return [arrays[position] for position in range(len(arrays))]


class Bundles:
    """Joins the small ones among some arrays into a vector for each dtype, and parts them again.

    Each array costs a collective, and a call of DLPack, whatever its size. Two thirds of a
    convolutional network's are batch norm's vectors.

    Args:
        types: Those of the arrays. With None in its place, an array is left alone.
    """

    def __init__(self, types: Sequence[jax.ShapeDtypeStruct | None]) -> None:
        by_dtype: dict[Hashable, dict[int, tuple[int, ...]]] = {}
        for position, x in enumerate(types):
            if x is not None and len(x.shape) < 2 and x.size <= _LARGEST_BUNDLED:
                by_dtype.setdefault(x.dtype, {})[position] = x.shape
        self._bundles = [members for members in by_dtype.values() if len(members) > 1]
        self.count = len(types)
        #: The positions of the other arrays, which come first.
        self._loose = [i for i in range(len(types)) if not any(i in x for x in self._bundles)]

    def joined(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        vectors = (jnp.concatenate([arrays[i].ravel() for i in x]) for x in self._bundles)
        return [*(arrays[i] for i in self._loose), *vectors]

    def parted(self, arrays: Sequence[Any], split: Callable[..., Any] = jax.lax.split) -> list[Any]:
        found = dict(zip(self._loose, arrays, strict=False))
        for members, vector in zip(self._bundles, arrays[len(self._loose) :], strict=True):
            parts = split(vector, [math.prod(shape) for shape in members.values()])
            for (position, shape), part in zip(members.items(), parts, strict=True):
                found[position] = part if shape else part.reshape(())
        return [found[position] for position in range(len(found))]

    def index(self, position: int) -> int:
        """Where an array that is left alone stands among the joined ones."""
        return self._loose.index(position)

    def places(self, places: Sequence[T]) -> list[T]:
        """For each of the joined arrays, what `places` has for its first member."""
        return [places[i] for i in (*self._loose, *map(min, self._bundles))]
