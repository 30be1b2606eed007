"""Where an array keeps the rows of its batch."""

from typing import NamedTuple

Shape = tuple[int, ...]


class Layout(NamedTuple):
    """The array is cut among the devices along `axis`, which unfolds to `(repeats, rows, run)`.

    A video batch folded to `(B * T, C)` has `run=T`, and folded time first it has `repeats=T`.
    An array that every device holds whole has no layout: None.
    """

    axis: int
    repeats: int = 1
    run: int = 1
    #: None for the rows of the batch. Else the length of another axis that is cut evenly, such as
    #: that of the examples which `top_k` chose.
    length: int | None = None

    def at(self, axis: int | None) -> "Layout | None":
        """The same fold along another axis."""
        return None if axis is None else self._replace(axis=axis)

    def rows_in(self, shape: Shape) -> int:
        return shape[self.axis] // (self.repeats * self.run)

    def unfolded(self, shape: Shape, rows: int) -> Shape:
        return (*shape[: self.axis], self.repeats, rows, self.run, *shape[self.axis + 1 :])

    def resized(self, shape: Shape, rows: int) -> Shape:
        return (*shape[: self.axis], self.repeats * rows * self.run, *shape[self.axis + 1 :])
