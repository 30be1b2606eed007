"""What one primitive does to the rows of its operands."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import flax
import jax
import jax.numpy as jnp
import optax
from jax.extend.core import JaxprEqn, Literal

from jaxsync._row_kinds import (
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
_REARRANGING = frozenset(
    [
        "broadcast_in_dim",
        "convert_element_type",
        "copy",
        "copy_p",
        "expand_dims",
        "name",
        "pvary",
        "reshape",
        "squeeze",
        "stop_gradient",
        "transpose",
    ]
)
_MATRIX = frozenset(
    [
        "cholesky",
        "eig",
        "eigh",
        "geqrf",
        "householder_product",
        "lu",
        "qr",
        "schur",
        "svd",
        "triangular_solve",
    ]
)
_ALONG_ONE_AXIS = frozenset(
    ["approx_top_k", "cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "sort", "top_k"]
)
_OUR_FOLDER = os.path.dirname(__file__)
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
        for frame in source.traceback.frames if source.traceback else ():
            if not frame.file_name.startswith(_LIBRARIES):
                return f"`{self.name}`{scopes} ({frame.file_name}:{frame.line_num})"
        return f"`{self.name}`{scopes}"


def shape_of(var: Any) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def result_kind(step: Step, shape: tuple[int, ...]) -> Kind:
    """The kind of the result with this shape. No operand is `Mixed` or `Gathered`."""
    kinds, axes = step.kinds, row_axes(shape, step.rows)
    if any(isinstance(kind, Total) for kind in kinds):
        return _from_totals(step, shape)
    if any(isinstance(kind, RowCount) for kind in kinds):
        if step.name in _REARRANGING and not axes:
            return kinds[0]
        return step.mixed("uses the number of rows on its device")
    if len(axes) > 1:
        return step.mixed("pairs every row with every other")
    if any(isinstance(kind, Never) for kind in kinds):
        return kinds[0] if step.name in _REARRANGING else _by_position(step)
    if not step.with_rows():
        if step.name == "iota" and step.eqn.params["dimension"] in axes:
            return RowIndex(None)
        return Rows(None) if axes else None
    if any(isinstance(kind, RowIndex) for kind in kinds) and not _is_indexing(step):
        return _from_row_index(step, shape)
    if not axes:
        if step.name == "reduce_sum":
            summed = layout_of(kinds[0], step.shape(0), step.rows)
            return Total(False, step.where(), (step.name, tuple(kinds)), summed)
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
        keys = ("axis", "dimension", "reduction_dimension")
        return axis == next((params[key] for key in keys if key in params), -1) % rank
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
    """A total stays one under what commutes with adding or averaging over the devices."""
    name, kinds = step.name, step.kinds
    totals = [kind for kind in kinds if isinstance(kind, Total)]
    first = totals[0]
    is_mean = first.is_mean
    if name == "div" and kinds[0] is first and isinstance(kinds[1], RowCount) and not is_mean:
        is_linear = is_mean = True
    elif any(not isinstance(kind, Total | None) for kind in kinds):
        is_linear = False
    elif name == "convert_element_type":
        is_linear = jnp.issubdtype(step.eqn.params["new_dtype"], jnp.floating)
    elif name in _REARRANGING or name in ("neg", "reduce_sum", "slice"):
        is_linear = True
    elif name in ("add", "add_any", "sub", "concatenate", "stack"):
        is_linear = all(total.is_mean == is_mean for total in totals) and (
            is_mean or len(totals) == len(kinds) or _adds_zero(step)
        )
    else:
        # A sum may not be scaled: the factor could be `1 / rows`, or any other function of them.
        is_scaling = name == "mul" or (name == "div" and kinds[0] is first)
        is_linear = is_scaling and is_mean and len(totals) == 1
    if not is_linear or row_axes(shape, step.rows):
        return Mixed(f"{first.where} adds up the rows of one device only, for {step.where()}")
    in_reach = all(total.origin for total in totals)
    return Total(is_mean, first.where, (name, tuple(kinds)) if in_reach else None)


def _adds_zero(step: Step) -> bool:
    """Python's `sum` starts from 0."""
    return any(isinstance(atom, Literal) and atom.val == 0 for atom in step.eqn.invars)
