"""What a traced value can be to the rows of its batch.

The program is traced with a prime number of rows that divides none of its other sizes, so a value's
row axis is the one whose size that prime divides. A value that owes nothing to the rows is `None`.
"""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias


@dataclass(frozen=True)
class Rows:
    """Every entry belongs to one row, and depends on no other."""

    #: How many neighbours along the row axis share a row: T after folding to `B*T`, 1 after `T*B`.
    #: None if any will do, as for zeros or noise.
    run: int | None


@dataclass(frozen=True)
class RowIndex(Rows):
    """`arange(rows)`, which may pick each row's own entries but differs with the split."""

    #: Which columns of an array of index vectors hold it. None: all of the array.
    columns: frozenset[int] | None = None


@dataclass(frozen=True)
class Never:
    """`arange(rows) < 0`, from the handling of negative indices."""


@dataclass(frozen=True)
class RowCount:
    """A constant multiple of this device's number of rows."""


@dataclass(frozen=True)
class Global:
    """Comes from `batch_mean` or `batch_sum`. Like None, it is the same on all devices."""

    def __bool__(self) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class Total:
    """A plain reduction over this device's rows, or a value without rows that follows from one.

    It holds the way back to that reduction, along which `_row_totals` computes it again.
    """

    where: str
    primitive: str
    operands: "tuple[Kind, ...]"
    #: Whether it also depends on something `Global`.
    is_global: bool = False
    #: Whether it also depends on a constant, which might come from the number of rows.
    has_constants: bool = False
    #: For the reduction itself, where the rows are in its operand.
    reduced: "Layout | None" = None
    #: For the result of a jitted function, what it is inside that function.
    inner: "Total | None" = None


@dataclass(frozen=True)
class Gathered:
    """Has passed through a collective of the user's, who then decides how rows interact."""

    divided_by_row_count: bool = False


@dataclass(frozen=True)
class Mixed:
    """Depends on which rows share a device."""

    reason: str


Kind: TypeAlias = Rows | Never | RowCount | Global | Total | Gathered | Mixed | None


class Layout(NamedTuple):
    """Where the rows of an array are: `axis` unfolds into `(repeats, rows, run)`."""

    axis: int
    repeats: int
    run: int

    def unfolded(self, shape: tuple[int, ...], rows: int) -> tuple[int, ...]:
        return (*shape[: self.axis], self.repeats, rows, self.run, *shape[self.axis + 1 :])

    def resized(self, shape: tuple[int, ...], rows: int) -> tuple[int, ...]:
        return (*shape[: self.axis], self.repeats * rows * self.run, *shape[self.axis + 1 :])


def row_axes(shape: tuple[int, ...], rows: int) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size and size % rows == 0]


def layout_of(kind: Kind, shape: tuple[int, ...], rows: int) -> Layout | None:
    axes = row_axes(shape, rows)
    if not axes or not isinstance(kind, Rows | Gathered):
        return None
    axis = min(axes, key=lambda axis: shape[axis])  # gathered rows make a longer axis
    entries = shape[axis] // rows
    run = kind.run if isinstance(kind, Rows) and kind.run else entries
    return Layout(axis, entries // run, run)
