"""The type of a batch: its structure, and each leaf without its rows and values."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsync._core import Fixed, Structure


@dataclass(frozen=True)
class RowArray:
    """An array that is split among the devices."""

    axis: int
    row_shape: tuple[int, ...]
    dtype: np.dtype


@dataclass(frozen=True)
class DeviceArray:
    """An array that each device gets whole, though not always the same one."""

    shape: tuple[int, ...]
    dtype: np.dtype
    is_number: bool = False
    #: Whether it came as `Shared`, which promises that all hosts have the same.
    is_shared: bool = False


@dataclass(frozen=True)
class Opaque:
    """Text and other objects, which matter only if the program looks at them."""

    types: tuple[type, ...]
    #: Whether it is a list of strings with one entry per row, which follows the rows.
    has_rows: bool = False


Spec = RowArray | DeviceArray | Opaque | Fixed


def describe(spec: object) -> str:
    """An array's dtype and shape, or another leaf's value."""
    if isinstance(spec, RowArray):
        return f"rows of {spec.dtype}{list(spec.row_shape)}"
    return f"{spec.dtype}{list(spec.shape)}" if isinstance(spec, DeviceArray) else str(spec)


class Signature(NamedTuple):
    """What batches that run through the same program have in common."""

    structures: tuple[Structure, ...]
    specs: tuple[Spec, ...]
    paths: tuple[str, ...]

    def abstract_arrays(self, rows: int) -> list[jax.ShapeDtypeStruct]:
        def shape(spec: RowArray | DeviceArray) -> tuple[int, ...]:
            if isinstance(spec, DeviceArray):
                return spec.shape
            return *spec.row_shape[: spec.axis], rows, *spec.row_shape[spec.axis :]

        return [jax.ShapeDtypeStruct(shape(spec), spec.dtype) for spec in self.array_specs()]

    def array_specs(self) -> list[RowArray | DeviceArray]:
        return [spec for spec in self.specs if isinstance(spec, RowArray | DeviceArray)]

    def describe_arrays(self) -> str:
        leaves = zip(self.specs, self.paths, strict=True)
        arrays = [(spec, path) for spec, path in leaves if isinstance(spec, RowArray | DeviceArray)]
        return ", ".join(f"`{path}` with {describe(spec)}" for spec, path in arrays)

    def unflatten(self, arrays: Sequence[jax.Array], others: Mapping[int, object]) -> list[object]:
        """One device's arguments. `others` are leaves to put in by their index."""
        leaves = self._leaves(iter(arrays), others)
        return [structure.unflatten(leaves) for structure in self.structures]

    def _leaves(
        self, arrays: Iterator[jax.Array], others: Mapping[int, object]
    ) -> Iterator[object]:
        for index, spec in enumerate(self.specs):
            leaf: Any = spec.value if isinstance(spec, Fixed) else None
            if isinstance(spec, RowArray | DeviceArray):
                leaf = next(arrays)
            if isinstance(spec, DeviceArray) and spec.is_number:
                # Weakly typed like the number itself, so that it widens nothing it is added to.
                leaf = jax.lax.full_like(spec.dtype.type(0).item(), leaf)
            yield others.get(index, leaf)
