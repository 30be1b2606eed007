"""The links of `gather` and `scatter`, including those of `x[arange(len(x)), labels]`."""

from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jaxsync._partition.planning.graph import Op, SymbolicArray

_Link = tuple[int | None, ...]


def gather_links(op: Op) -> Iterator[_Link]:
    numbers, (operand, _), (result,) = op.params["dimension_numbers"], op.inputs, op.outputs
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windowed = [axis for axis in range(operand.ndim) if axis not in dropped]
    yield from ((a, None, to) for a, to in zip(windowed, numbers.offset_dims, strict=True))
    pairs = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    for index_axis, to in enumerate(a for a in range(result.ndim) if a not in numbers.offset_dims):
        for axis in _own_row_axes(op, index_axis, lambda a: op.params["slice_sizes"][a] == 1):
            yield axis, index_axis, to
        yield pairs.get(index_axis), index_axis, to


def scatter_links(op: Op) -> Iterator[_Link]:
    numbers, (operand, _, updates) = op.params["dimension_numbers"], op.inputs
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windowed = [axis for axis in range(operand.ndim) if axis not in dropped]
    windows = dict(zip(windowed, numbers.update_window_dims, strict=True))
    yield from ((axis, None, source, axis) for axis, source in windows.items())
    pairs = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    sources = (axis for axis in range(updates.ndim) if axis not in numbers.update_window_dims)
    for index_axis, source in enumerate(sources):
        for axis in _own_row_axes(
            op, index_axis, lambda a: a not in windows or updates.shape[windows[a]] == 1
        ):
            yield axis, index_axis, source, axis
        if index_axis in pairs or op.name == "scatter-add":  # without a pair, a `segment_sum`
            yield pairs.get(index_axis), index_axis, source, pairs.get(index_axis)


def indexed_axes(op: Op) -> Sequence[int]:
    """The axis of the operand that each column of the indices points along."""
    numbers = op.params["dimension_numbers"]
    return numbers.start_index_map if op.name == "gather" else numbers.scatter_dims_to_operand_dims


def _own_row_axes(op: Op, index_axis: int, is_single: Callable[[int], bool]) -> Iterator[int]:
    """The axes of the operand along which each row of the indices points at itself."""
    for column, axis in enumerate(indexed_axes(op)):
        if is_single(axis) and _counts_along(_column(op.inputs[1], column), index_axis):
            yield axis


def _column(indices: SymbolicArray, column: int) -> SymbolicArray:
    """The array that one column of index vectors was joined from."""
    op = indices.producer
    if op is not None and op.name == "concatenate" and op.params["dimension"] == indices.ndim - 1:
        return [piece for piece in op.inputs for _ in range(piece.shape[-1])][column]
    return indices


def _counts_along(value: SymbolicArray, axis: int) -> bool:
    """Whether each entry of `value` is known to be its own position along `axis`."""
    if (op := value.producer) is None:
        return False
    if op.name == "iota":
        return op.params["dimension"] == axis and _can_count(value, axis)
    if op.name == "select_n":  # `where(i < 0, i + n, i)`, as JAX and the bridge wrap indices
        test = op.inputs[0].producer
        is_wrap = test is not None and test.name == "lt" and is_zero(test.inputs[1])
        return is_wrap and all(_counts_along(v, axis) for v in (test.inputs[0], op.inputs[1]))  # type: ignore[union-attr]
    if op.name not in ("convert_element_type", "broadcast_in_dim", "reshape", "squeeze"):
        return False
    (operand,) = op.inputs
    if op.name == "broadcast_in_dim":
        sources = [i for i, to in enumerate(op.params["broadcast_dimensions"]) if to == axis]
    else:
        inner = np.prod(value.shape[axis + 1 :])
        sources = [i for i in range(operand.ndim) if np.prod(operand.shape[i + 1 :]) == inner]
    is_in_order = op.name != "reshape" or op.params["dimensions"] is None
    return (
        is_in_order
        and _can_count(value, axis)
        and any(
            operand.shape[i] == value.shape[axis] and _counts_along(operand, i) for i in sources
        )
    )


def _can_count(value: SymbolicArray, axis: int) -> bool:
    dtype = value.aval.dtype
    return np.issubdtype(dtype, np.integer) and value.shape[axis] <= np.iinfo(dtype).max


def is_zero(value: SymbolicArray) -> bool:
    """Whether every entry is known to be zero, at every batch size."""
    op = value.producer
    if op is not None and op.name == "broadcast_in_dim":
        return is_zero(op.inputs[0])
    if op is None or op.name != "constant" or isinstance(op.params["value"], jax.core.Tracer):
        return False
    return op.number is None and not np.any(op.params["value"])
