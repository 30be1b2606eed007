"""What one primitive does to the rows of its operands."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import flax
import jax
import optax
from jax.extend.core import JaxprEqn, Literal

from jaxsync._rows.kinds import (
    Global,
    Kind,
    Mixed,
    Never,
    RowCount,
    RowIndex,
    Rows,
    Total,
    layout_of,
    row_axes,
)

# These move or copy entries, and compute nothing.
_REARRANGING = {"broadcast_in_dim", "reshape", "squeeze", "transpose"}
_REARRANGING |= {"convert_element_type", "copy", "name", "stop_gradient"}
_REDUCTIONS = {"reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"}
_MATRIX = {"cholesky", "eig", "eigh", "lu", "qr", "schur", "svd", "triangular_solve"}
_ALONG_ONE_AXIS = {"cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "sort", "top_k"}
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = tuple(
    folder + os.sep
    for folder in (
        *(os.path.dirname(str(package.__file__)) for package in (jax, flax, optax)),
        _OUR_FOLDER,
        os.path.join(os.path.dirname(_OUR_FOLDER), "torch_bridge"),
    )
)


@dataclass(frozen=True)
class Step:
    """One equation, and the kinds of its operands."""

    eqn: JaxprEqn
    kinds: Sequence[Kind]
    rows: int

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    def shape(self, operand: int) -> tuple[int, ...]:
        return shape_of(self.eqn.invars[operand])

    def row_axis(self, operand: int) -> int:
        return row_axes(self.shape(operand), self.rows)[0]

    def with_rows(self) -> list[int]:
        return [operand for operand, kind in enumerate(self.kinds) if isinstance(kind, Rows)]

    def mixed(self, how: str = "combines different rows") -> Mixed:
        return Mixed(f"{self.where()} {how}")

    def where(self) -> str:
        """The primitive, and the line of the user's that it came from."""
        source = self.eqn.source_info
        scopes = f" in `{source.name_stack}`" if str(source.name_stack) else ""
        frames: Sequence[Any] = source.traceback.frames if source.traceback else ()
        for frame in frames:
            if not frame.file_name.startswith(_LIBRARIES):
                return f"`{self.name}`{scopes} ({frame.file_name}:{frame.line_num})"
        return f"`{self.name}`{scopes}"


def shape_of(var: Any) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def result_kind(step: Step, shape: tuple[int, ...]) -> Kind:
    """The kind of the result with this shape. No operand is `Mixed` or `Gathered`."""
    kinds, axes = step.kinds, row_axes(shape, step.rows)
    if step.name in _REARRANGING and isinstance(kinds[0], RowCount) and not axes:
        return kinds[0]
    if any(isinstance(kind, Total | RowCount) for kind in kinds):
        return _from_totals(step, shape)
    if len(axes) > 1:
        return step.mixed("pairs every row with every other")
    if any(isinstance(kind, Never) for kind in kinds):
        return kinds[0] if step.name in _REARRANGING else _by_position(step)
    if not step.with_rows():
        if step.name == "iota" and step.eqn.params["dimension"] in axes:
            return RowIndex(None)
        return Rows(None) if axes else Global() if Global() in kinds else None
    if any(isinstance(kind, RowIndex) for kind in kinds) and not _is_indexing(step):
        return _from_row_index(step, shape)
    if not axes:
        if step.name in _REDUCTIONS:
            reduced = layout_of(kinds[0], step.shape(0), step.rows)
            return Total(step.where(), step.name, tuple(kinds), reduced=reduced)
        return step.mixed()
    return _from_rows(step, shape, axes[0])


def common_run(kinds: Iterable[Kind]) -> Rows | None:
    """Rows that line up with all of these, or None if they do not line up."""
    runs = {kind.run for kind in kinds if isinstance(kind, Rows) and kind.run}
    return None if len(runs) > 1 else Rows(next(iter(runs), None))


def _from_rows(step: Step, shape: tuple[int, ...], axis: int) -> Kind:
    joined = common_run(step.kinds)
    if joined is None:
        return step.mixed("joins arrays whose rows were folded in different orders")
    if step.name == "reshape":
        return _reshaped(step, joined, shape, axis)
    block = step.rows * (joined.run or 1)
    if step.name in ("concatenate", "slice", "split", "tile"):
        return joined if all(cut % block == 0 for cut in _cuts(step, axis)) else step.mixed()
    for operand in step.with_rows():
        own_axis = step.row_axis(operand)
        if step.shape(operand)[own_axis] != shape[axis] or _acts_along(step, operand, own_axis):
            return step.mixed()
    return joined


def _reshaped(step: Step, rows: Rows, shape: tuple[int, ...], axis: int) -> Kind:
    if rows.run is None:
        return rows
    order = step.eqn.params.get("dimensions") or range(len(step.shape(0)))
    after = list(order)[list(order).index(step.row_axis(0)) + 1 :]
    stride = rows.run * math.prod(step.shape(0)[other] for other in after)
    run, rest = divmod(stride, math.prod(shape[axis + 1 :]) or 1)
    if 0 in shape:
        return Rows(None)
    return step.mixed() if rest or shape[axis] % (run * step.rows) else Rows(run)


def _cuts(step: Step, axis: int) -> list[int]:
    """The positions along the row axis at which the operands are cut or joined."""
    params = step.eqn.params
    if step.name == "slice":
        strided = params["strides"] and params["strides"][axis] != 1
        return [1] if strided else [params["start_indices"][axis], params["limit_indices"][axis]]
    if step.name == "split":
        return list(params["sizes"]) if params["axis"] == axis else []
    if step.name == "tile":
        return [step.shape(0)[axis]]
    return [step.shape(operand)[axis] for operand in range(len(step.kinds))]


def _acts_along(step: Step, operand: int, axis: int) -> bool:
    """Whether entries along this axis meet or trade places, though its size stays.

    A primitive that is not known here, such as a custom kernel, is taken at its shapes.
    """
    name, params, rank = step.name, step.eqn.params, len(step.shape(operand))
    if name in _ALONG_ONE_AXIS:
        return axis == params.get("axis", params.get("dimension", -1)) % rank
    if name in _MATRIX:
        return axis >= rank - 2
    if name == "fft":
        return axis >= rank - len(params["fft_lengths"])
    if name == "rev":
        return axis in params["dimensions"]
    if name == "pad":
        return any(params["padding_config"][axis])
    if "window_dimensions" in params:
        return params["window_dimensions"][axis] > 1 or any(params["padding"][axis])
    if name == "dot_general":
        return axis in params["dimension_numbers"][0][operand]
    if name == "conv_general_dilated":
        return _convolves_rows(step, operand, axis)
    if name.startswith("jaxsync_conv"):
        numbers = params["geometry"].dimension_numbers
        return (name, operand, axis) not in [
            ("jaxsync_conv", 0, numbers.lhs_spec[0]),
            ("jaxsync_conv", 1, numbers.rhs_spec[0]),
            ("jaxsync_conv_input_grad", 1, numbers.out_spec[0]),
        ]
    if _is_indexing(step):
        return _indexes_other_rows(step, operand, axis)
    return False


def _convolves_rows(step: Step, operand: int, axis: int) -> bool:
    numbers = step.eqn.params["dimension_numbers"]
    if step.eqn.params["feature_group_count"] % step.rows == 0:  # a group for each row
        return axis != (numbers.lhs_spec[1], numbers.rhs_spec[0])[operand]
    return axis != (numbers.lhs_spec[0], numbers.rhs_spec[0])[operand]


def _is_indexing(step: Step) -> bool:
    return step.name == "gather" or step.name.startswith("scatter")


def _indexes_other_rows(step: Step, operand: int, axis: int) -> bool:
    numbers, kind = step.eqn.params["dimension_numbers"], step.kinds[operand]
    indexed = getattr(numbers, "start_index_map", None) or getattr(
        numbers, "scatter_dims_to_operand_dims", ()
    )
    indices = step.kinds[1]
    numbered = set(range(len(indexed))) if isinstance(indices, RowIndex) else set()
    if isinstance(indices, RowIndex) and indices.columns is not None:
        numbered = set(indices.columns)
    if operand != 1 and isinstance(kind, RowIndex):
        return True
    if operand == 1:
        row_axis = step.row_axis(0) if isinstance(step.kinds[0], Rows) else None
        return axis == len(step.shape(1)) - 1 or any(indexed[c] != row_axis for c in numbered)
    if operand == 2 or axis not in indexed or indexed.index(axis) in numbered:
        return False
    # A window as long as the axis can only start at its beginning.
    return step.name != "gather" or step.eqn.params["slice_sizes"][axis] != step.shape(0)[axis]


def _from_row_index(step: Step, shape: tuple[int, ...]) -> Kind:
    index, operands = step.kinds[0], step.eqn.invars
    sizes = [shape[axis] for axis in row_axes(shape, step.rows)]
    if step.name == "concatenate" and step.eqn.params["dimension"] == len(shape) - 1:
        columns, start = set[int](), 0
        for operand, kind in enumerate(step.kinds):
            width = step.shape(operand)[-1]
            if isinstance(kind, RowIndex):
                columns.update(start + column for column in kind.columns or range(width))
            start += width
        if (joined := common_run(step.kinds)) and step.row_axis(0) != len(shape) - 1:
            return RowIndex(joined.run, frozenset(columns))
    if isinstance(index, RowIndex) and sizes == [step.shape(0)[step.row_axis(0)]]:
        if step.name in _REARRANGING and (index.columns is None or shape == step.shape(0)):
            return index
        constant = operands[-1].val if isinstance(operands[-1], Literal) else None
        if step.name == "lt" and constant == 0:
            return Never()
        if (step.name, constant) in [("add", 0), ("mul", 1)]:
            return index
    return _by_position(step)


def _by_position(step: Step) -> Mixed:
    return step.mixed("depends on a row's position on its device")


def _from_totals(step: Step, shape: tuple[int, ...]) -> Kind:
    totals = [kind for kind in step.kinds if isinstance(kind, Total)]
    if row_axes(shape, step.rows) or any(isinstance(kind, Rows | Never) for kind in step.kinds):
        if not totals:
            return step.mixed("uses the number of rows on its device")
        return Mixed(
            f"{totals[0].where} covers one device's rows, and reaches every row in {step.where()}"
        )
    return Total(
        totals[0].where if totals else step.where(),
        step.name,
        tuple(step.kinds),
        is_global=Global() in step.kinds or any(total.is_global for total in totals),
        has_constants=not all(step.kinds) or any(total.has_constants for total in totals),
    )
