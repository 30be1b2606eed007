"""Given where one array of an operation has its rows, where all the others must have theirs."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from jaxsync._partition.planning.graph import Op
from jaxsync._partition.planning.layout import Layout
from jaxsync._partition.planning.rules import CONVOLUTIONS, convolution_axes, links

#: A layout for each operand and then for each result of an operation.
Placement = tuple[Layout | None, ...]

#: The parameters with an entry for each axis of the first operand (0) or of the result (-1).
_SHAPE_PARAMETERS = {
    **dict.fromkeys(
        ["broadcast_in_dim", "iota", "empty", "random_bits", "random_split"], (-1, ["shape"])
    ),
    **dict.fromkeys(["dynamic_slice", "gather"], (0, ["slice_sizes"])),
    "reshape": (-1, ["new_sizes"]),
    "slice": (0, ["start_indices", "limit_indices"]),
}


def placements(op: Op, position: int, layout: Layout) -> Iterator[Placement]:
    """The ways to run `op` in pieces in which its array at `position` has `layout`."""
    values = [*op.inputs, *op.outputs]
    if any(0 in value.shape for value in values):
        return
    rows = layout.rows_in(values[position].shape)
    if op.name == "reshape":
        yield from _reshaped(op, position, layout, rows)
    elif _cuts_or_joins(op, layout.axis):
        yield from _in_blocks(op, layout, rows)
    else:
        yield from (
            tuple(map(layout.at, link)) for link in links(op) if link[position] == layout.axis
        )
        if op.name in CONVOLUTIONS:
            yield from _by_group(op, position, layout, rows)


def _reshaped(op: Op, position: int, layout: Layout, rows: int) -> Iterator[Placement]:
    """In memory, rows are a fixed stride apart. The other shape must have an axis to hold that.

    The rows of `(B, 5, 3)` are 15 entries apart. In `(B * 5, 3)` that is 5 steps along axis 0, so
    its layout has `run=5`. `(15, B)` has no such axis, and needs the rows gathered.
    """
    if op.params["dimensions"] is not None:
        return
    own, other = (op.inputs[0], op.outputs[0])[:: 1 if position == 0 else -1]
    stride = layout.run * math.prod(own.shape[layout.axis + 1 :])
    # With a single row, several axes would do.
    for axis in sorted(range(other.ndim), key=lambda axis: axis not in other.growing_axes):
        run, rest = divmod(stride, math.prod(other.shape[axis + 1 :]))
        if run and not rest and other.shape[axis] % (run * rows) == 0:
            found = Layout(axis, other.shape[axis] // (run * rows), run, layout.length)
            yield (layout, found) if position == 0 else (found, layout)


def _cuts_or_joins(op: Op, axis: int) -> bool:
    sizes = {value.shape[axis] for value in (*op.inputs, *op.outputs) if value.ndim > axis}
    return op.name in ("concatenate", "split", "slice", "tile") and len(sizes) > 1


def _in_blocks(op: Op, layout: Layout, rows: int) -> Iterator[Placement]:
    """Whole copies of the batch can be joined and taken apart, as two views of it are."""
    axis, block = layout.axis, rows * layout.run
    sizes = [value.shape[axis] for value in (*op.inputs, *op.outputs)]
    if op.name == "slice":
        strides = op.params["strides"]
        if op.params["start_indices"][axis] % block or (strides and strides[axis] > 1):
            return
    if all(size % block == 0 for size in sizes):
        yield tuple(layout._replace(repeats=size // block) for size in sizes)


def _by_group(op: Op, position: int, layout: Layout, rows: int) -> Iterator[Placement]:
    """A convolution with groups of its own for each row, as a modulated one has."""
    specs, order, groups = convolution_axes(op)
    axes = [specs[role][role != "w"] for role in order]
    is_plain = op.params.get("batch_group_count", 1) == 1
    if is_plain and groups % rows == 0 and (layout.axis, layout.repeats) == (axes[position], 1):
        pairs = zip(axes, (*op.inputs, *op.outputs), strict=True)
        yield tuple(Layout(axis, 1, v.shape[axis] // rows, layout.length) for axis, v in pairs)


def resized_params(op: Op, placement: Placement, local_rows: int) -> dict[str, Any]:
    """The parameters of `op` for a piece with `local_rows` rows."""
    params, name = dict(op.params), op.name
    values = [*op.inputs, *op.outputs]
    rows = next(lay.rows_in(v.shape) for v, lay in zip(values, placement, strict=True) if lay)

    def scaled(size: int) -> int:
        return size // rows * local_rows

    position, shapes = _SHAPE_PARAMETERS.get(name, (0, []))
    has_a_key_for_each_row = name.startswith("random_") and placement[0]
    has_indices_for_each_row = "indices_are_sorted" in params and placement[1]
    if (layout := placement[position]) and not (has_a_key_for_each_row or has_indices_for_each_row):
        for key in shapes:
            params[key] = tuple(
                scaled(n) if i == layout.axis else n for i, n in enumerate(params[key])
            )
    if has_indices_for_each_row:  # padding repeats rows
        params.update(indices_are_sorted=False, unique_indices=False)
    elif name == "split" and layout and params["axis"] == layout.axis:
        params["sizes"] = tuple(map(scaled, params["sizes"]))
    elif name == "scan":
        params["length"] = scaled(params["length"])
    elif name == "conv_general_dilated" and all(placement):
        params["feature_group_count"] = scaled(params["feature_group_count"])
    elif name in CONVOLUTIONS and all(placement):
        geometry = params["geometry"]
        params["geometry"] = dataclasses.replace(geometry, groups=scaled(geometry.groups))
    return params
