"""Reads the arguments of a parallel call: which leaves hold rows, and what the others are."""

import enum
import itertools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsync._batch.signature import DeviceArray, Opaque, RowArray, Signature, Spec
from jaxsync._batch.text import is_row_text, is_text, join_text, text_rows
from jaxsync._core import (
    Array,
    Devices,
    Fixed,
    Flat,
    Split,
    StandIn,
    chunk_sizes,
    flatten,
    is_array,
    is_staging,
    is_tensor,
    narrow,
    reachable,
    tensor_to_jax,
    tensor_to_numpy,
    without_explicit_axes,
)
from jaxsync._deep import deep_chunk

T = TypeVar("T")

_NUMBERS = (bool, int, float, complex)


@dataclass(frozen=True)
class Shared:
    """A part of a batch that has no rows. Every device gets it whole, and the loss sees `value`.

    It is for class weights, a mixup factor, or a flat list of boxes. A new value of the same shape
    costs no compilation. On several hosts, each must pass the same value.

    Attributes:
        value: An array, a number, or a tree of those.
    """

    value: object


class Batch(NamedTuple):
    signature: Signature
    #: For a `RowArray`, all of its rows. For any other leaf, its value on each device, or one value
    #: for them all.
    values: list[Any]
    #: The rows of each part that the batch came in.
    counts: tuple[int, ...]

    @property
    def rows(self) -> int:
        return sum(self.counts)

    def take(self, start: int, stop: int) -> "Batch":
        values = [
            value[(slice(None),) * spec.axis + (slice(start, stop),)]
            if isinstance(spec, RowArray)
            else value
            for spec, value in zip(self.signature.specs, self.values, strict=True)
        ]
        return Batch(self.signature, values, (stop - start,))

    @property
    def has_row_text(self) -> bool:
        return any(isinstance(spec, Opaque) and spec.has_rows for spec in self.signature.specs)

    def value_on(self, device: int, index: int) -> object:
        """A leaf that is no `RowArray`, as one device gets it."""
        return self.values[index][device % len(self.values[index])]

    def shared_checksums(self) -> dict[str, int]:
        """Of each `Shared` array and number, by path."""
        leaves = zip(self.signature.specs, self.signature.paths, self.values, strict=True)
        return {
            path: zlib.crc32(np.asarray(value[0]).tobytes())
            for spec, path, value in leaves
            if isinstance(spec, DeviceArray) and spec.is_shared
        }

    def sample(self) -> "Batch":
        """The first row, in host memory."""
        row = self.take(0, 1)
        return row._replace(values=[np.array(v) if is_array(v) else v for v in row.values])

    def place(self, split: Split, devices: Devices) -> list[jax.Array]:
        """The batch's arrays, padded, with a first axis that runs over the local devices."""
        positions, arrays = devices.local_positions, []
        for spec, value in zip(self.signature.specs, self.values, strict=True):
            if isinstance(spec, RowArray):
                arrays.append(split.pad(value, spec.axis, positions))
            elif isinstance(spec, DeviceArray):
                copies = [value[i % len(value)] for i in range(len(positions))]
                if spec.is_number:
                    arrays.append(np.array(copies, spec.dtype))
                else:
                    # A copy even for one device, since the caller may write to its array again.
                    arrays.append(_concatenate([copy[None] for copy in copies], 0).copy())
        return list(map(devices.shard, arrays))

    def with_settings(self, settings: Sequence[object]) -> "Batch":
        """Adds an argument that holds no rows, given as one tree for each device."""
        flats = _flatten_alike(settings, "")
        columns = zip(
            zip(*(flat.leaves for flat in flats), strict=True), flats[0].paths, strict=True
        )
        read = [_read_whole(leaves, path, may_change=True) for leaves, path in columns]
        structures, specs, paths = self.signature
        signature = Signature(
            (*structures, flats[0].structure),
            (*specs, *(spec for spec, _ in read)),
            (*paths, *flats[0].paths),
        )
        return Batch(signature, [*self.values, *(value for _, value in read)], self.counts)


def read_batch(parts: Sequence[object], name: str, dim: int = 0) -> Batch:
    """Checks a batch that comes whole, as one part, or in one part for each device."""
    flats = _flatten_alike(parts, name)
    counts = tuple(count_rows(flat, name, dim) for flat in flats)
    specs, values = [], []
    for leaves, path in zip(
        zip(*(f.leaves for f in flats), strict=True), flats[0].paths, strict=True
    ):
        if all(isinstance(leaf, Shared) for leaf in leaves):
            spec, value = _read_whole([leaf.value for leaf in leaves], path, may_change=True)
        elif all(map(_has_rows, leaves)):
            spec, value = _read_rows(leaves, path, dim)
        elif any(counts) and all(map(is_row_text, leaves, counts)):
            spec, value = Opaque((type(text := join_text(leaves)),), has_rows=True), [text]
        else:
            spec, value = _read_whole(leaves, path)
        specs.append(spec)
        values.append(value)
    signature = Signature((flats[0].structure,), tuple(specs), tuple(flats[0].paths))
    return Batch(signature, values, counts)


def flatten_batch(tree: object, name: str) -> Flat:
    """A `Shared` tree is opened, and each of its leaves is a `Shared` of its own."""
    flat = _flatten_to_rows(tree, name)
    flat.leaves[:] = map(without_explicit_axes, flat.leaves)
    if not any(type(leaf) is Shared for leaf in flat.leaves):
        return flat

    def opened(leaf: object, path: str) -> object:
        if type(leaf) is not Shared:
            return leaf
        inner = flatten_batch(leaf.value, path)
        return inner.structure.unflatten(
            x if type(x) is Shared else Shared(x) for x in inner.leaves
        )

    return _flatten_to_rows(flat.structure.unflatten(map(opened, flat.leaves, flat.paths)), name)


def _flatten_to_rows(tree: object, name: str) -> Flat:
    """Beside arrays, an object of any other class is a constant. Without any, it holds the rows."""
    flat = flatten(tree, name, _is_leaf)
    if any(map(_has_rows, flat.leaves)) or not any(map(_has_rows, reachable(tree, _is_leaf))):
        return flat
    return flatten(tree, name, _is_leaf, objects=True)


def _is_leaf(value: object) -> bool:
    return type(value) in (StandIn, Shared) or is_text(value)


def scatter(tree: object, name: str, parts: int, dim: int) -> list[Any]:
    """Shares the rows among that many trees. What has no rows goes to each of them whole."""
    flat = flatten_batch(tree, name)
    rows = count_rows(flat, name, dim)
    chunks = deep_chunk([leaf if _has_rows(leaf) else None for leaf in flat.leaves], parts, dim)
    ends = list(itertools.accumulate(chunk_sizes(rows, parts), initial=0))
    return [
        flat.structure.unflatten(
            text_rows(leaf, start, stop)
            if is_row_text(leaf, rows)
            else leaf
            if piece is None
            else piece
            for leaf, piece in zip(flat.leaves, chunk, strict=True)
        )
        for chunk, start, stop in zip(chunks, ends, ends[1:], strict=False)
    ]


def without_rows(tree: object) -> object:
    flat = flatten_batch(tree, "batch")
    rows = count_rows(flat, "batch", 0)
    return flat.structure.unflatten(
        text_rows(leaf, 0, 0) if is_row_text(leaf, rows) else leaf[:0] if _has_rows(leaf) else leaf
        for leaf in flat.leaves
    )


def sharing_odd_arrays(tree: object, dim: int) -> Any:
    """Marks as `Shared` each array that has not as many rows as the first one."""
    flat = flatten_batch(tree, "")
    lengths = [
        x.shape[dim] if is_array(x) and -x.ndim <= dim < x.ndim else None for x in flat.leaves
    ]
    rows = next(filter(None, lengths), None)
    pairs = zip(flat.leaves, lengths, strict=True)
    return flat.structure.unflatten(
        Shared(x) if _has_rows(x) and length != rows else x for x, length in pairs
    )


def without_marks(tree: T) -> T:
    """What a parallel call hands to its function: each `Shared` is its value."""
    flat = flatten_batch(tree, "")
    if not any(type(leaf) is Shared for leaf in flat.leaves):
        return tree
    return flat.structure.unflatten(x.value if type(x) is Shared else x for x in flat.leaves)


def count_rows(flat: Flat, name: str, dim: int) -> int:
    """The length along `dim` that all arrays share."""
    arrays = [
        (leaf, path) for leaf, path in zip(flat.leaves, flat.paths, strict=True) if _has_rows(leaf)
    ]
    if not arrays:
        raise ValueError(
            f"`{name or 'The call'}` holds no array to split among the devices, only "
            f"{', '.join(flat.paths[:5]) or 'empty containers'}. Pass NumPy, JAX or torch arrays "
            "with one row for each example."
        )
    first, first_path = arrays[0]
    for array, path in arrays:
        if not -array.ndim <= dim < array.ndim:
            raise ValueError(
                f"`{path}` has shape {tuple(array.shape)}, so it cannot be split along dim={dim}. "
                "Give every array its rows along that axis."
            )
        if array.shape[dim] != first.shape[dim]:
            raise ValueError(
                f"`{path}` has {array.shape[dim]} rows along axis {dim}, but `{first_path}` has "
                f"{first.shape[dim]}. Every array is split, so all need the same length. Wrap "
                "one that all rows share in `jaxsync.Shared`."
            )
    return first.shape[dim]


def require_rows(batch: Batch) -> Batch:
    if not batch.rows:
        _, specs, paths = batch.signature
        path = next(p for spec, p in zip(specs, paths, strict=True) if isinstance(spec, RowArray))
        raise ValueError(f"`{path}` has zero rows. A batch needs at least one.")
    return batch


def _flatten_alike(parts: Sequence[object], name: str) -> list[Flat]:
    flats = [flatten_batch(part, name) for part in parts]
    for number, flat in enumerate(flats):
        if flat.structure != flats[0].structure:
            odd = sorted(set(flat.paths) ^ set(flats[0].paths)) or [name]
            raise ValueError(
                f"Devices 0 and {number} of this call get differently structured values, at "
                f"`{odd[0]}`. One program runs on all devices, so give them the same structure."
            )
    return flats


def _has_rows(leaf: Any) -> bool:
    return is_array(leaf) and leaf.ndim > 0


def _read_rows(leaves: Sequence[Any], path: str, dim: int) -> tuple[Spec, Any]:
    arrays = [_as_array(leaf, path) for leaf in leaves]
    axis = dim % arrays[0].ndim
    specs = [RowArray(axis, a.shape[:axis] + a.shape[axis + 1 :], a.dtype) for a in arrays]
    _require_alike(specs, arrays, path)
    return specs[0], _concatenate(arrays, axis)


def _read_whole(leaves: Sequence[Any], path: str, may_change: bool = False) -> tuple[Spec, Any]:
    """`may_change`: this is likely to be another value next time, so avoid compiling it in."""
    first = leaves[0]
    if all(is_array(leaf) for leaf in leaves):
        arrays = [_as_array(leaf, path) for leaf in leaves]
        specs = [DeviceArray(array.shape, array.dtype, is_shared=may_change) for array in arrays]
        _require_alike(specs, arrays, path)
        return specs[0], arrays
    agree = not any(map(is_array, leaves)) and all(
        Fixed(leaf) == Fixed(first) for leaf in leaves[1:]
    )
    is_traceable = not agree or (may_change and type(first) is not bool)
    if is_traceable and all(type(leaf) in _NUMBERS for leaf in leaves):
        numbers = np.array(leaves)
        dtype = jax.dtypes.canonicalize_dtype(numbers.dtype) if is_array(numbers) else None
        if dtype is not None and (
            dtype.kind not in "iu" or (numbers.astype(dtype) == numbers).all()
        ):
            return DeviceArray((), dtype, is_number=True, is_shared=may_change), leaves
    is_new_each_time = may_change and type(first).__eq__ is object.__eq__ and not callable(first)
    if (
        not agree
        or is_text(first)
        or (is_new_each_time and not isinstance(first, enum.Enum | None))
    ):
        return Opaque(tuple(map(type, leaves))), leaves
    return Fixed(first), leaves


def _require_alike(specs: Sequence[Spec], arrays: Sequence[Array], path: str) -> None:
    for number, (spec, array) in enumerate(zip(specs, arrays, strict=True)):
        if spec != specs[0]:
            raise ValueError(
                f"`{path}` is {arrays[0].dtype}{list(arrays[0].shape)} on device 0 of this call, "
                f"but {array.dtype}{list(array.shape)} on device {number}. Devices may differ only "
                "in their number of rows, so pad the other axes to one size."
            )


def _as_array(leaf: Any, path: str) -> Array:
    """In a dtype that JAX holds. What is on an accelerator stays there, and the rest is NumPy's."""
    if isinstance(leaf, jax.Array):
        return leaf
    if is_tensor(leaf) and leaf.is_cuda and jax.default_backend() == "gpu":
        return tensor_to_jax(leaf, f"`{path}`")
    return narrow(tensor_to_numpy(leaf) if is_tensor(leaf) else leaf, f"`{path}`")


def _concatenate(arrays: Sequence[Array], axis: int) -> Array:
    if len(arrays) == 1:
        return arrays[0]
    if all(isinstance(array, np.ndarray) for array in arrays):
        return np.concatenate(arrays, axis)
    placed = [a for a in arrays if isinstance(a, jax.Array) and not isinstance(a, jax.core.Tracer)]
    if len({frozenset(array.devices()) for array in placed}) > 1 and not is_staging():
        arrays = jax.device_put(arrays, min(placed[0].devices(), key=lambda device: device.id))
    return jnp.concatenate(arrays, axis)
