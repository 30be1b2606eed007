"""The result of `x[mask]`, whose length depends on the data.

A graph has fixed shapes, so a selection keeps every candidate entry, and carries the mask beside
them. Entries that were not selected hold a harmless filler. A reduction leaves them out, and so
ends the selection. `selection_rules.py` says what may happen in between.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple, Self

import torch

from torch_bridge._base import CallSite, CaptureError
from torch_bridge._graph import Cell, Traced, Value

_KEEP_ORDER = {"view", "_unsafe_view", "_reshape_alias", "alias", "squeeze", "unsqueeze", "clone"}


class Mask(NamedTuple):
    """Which of the candidates are selected."""

    #: Booleans, one for each candidate.
    flags: torch.Tensor
    #: The value that the flags come from, and how often each of its entries is repeated. Two
    #: selections line up if they agree in both.
    source: Hashable
    repeats: int
    #: Where the selection was made.
    site: CallSite

    @classmethod
    def of(cls, mask: Traced, site: CallSite) -> Self:
        value, repeats = mask.cell.read(), 1
        while value.call is not None and (factor := _repeats_of_input(value)):
            value, repeats = value.call.args[0], repeats * factor
        return cls(mask.reshape(-1).bool(), value, repeats, site)

    def lines_up_with(self, other: "Mask") -> bool:
        return (self.source, self.repeats) == (other.source, other.repeats)

    def regrouped(self, length: int) -> "Mask | None":
        """The same selection over `length` candidates, unless one would be selected in part."""
        groups = len(self.flags) // self.repeats
        if not groups or length % groups:
            return None
        flags = self.flags.reshape(groups, self.repeats)[:, :1].expand(groups, length // groups)
        return self._replace(flags=flags.reshape(-1), repeats=length // groups)


def _repeats_of_input(value: Value) -> int | None:
    """`n` if `value`, flattened, is its call's input with each entry `n` times in a row."""
    if value.call is None or not isinstance(value.call.op, torch._ops.OpOverload):
        return None
    name = value.call.op.overloadpacket.__name__
    if name in _KEEP_ORDER:
        return 1 if value.call.args[0].dtype == value.dtype else None
    if name not in ("expand", "repeat"):
        return None
    before = value.call.args[0].shape
    before = (1,) * (len(value.shape) - len(before)) + before
    kept = max((axis + 1 for axis, size in enumerate(before) if size != 1), default=0)
    return torch.Size(value.shape[kept:]).numel() if before[:kept] == value.shape[:kept] else None


class Selection(Traced):
    """A tensor whose `axis` has a length that depends on the data."""

    padded: Traced
    mask: Mask
    axis: int

    @staticmethod
    def __new__(cls: type, padded: Traced, mask: Mask, axis: int) -> "Selection":
        selection: Selection = torch.Tensor._make_wrapper_subclass(
            cls, padded.shape, strides=padded.stride(), dtype=padded.dtype, device=padded.device
        )
        vars(selection).update(padded=padded, mask=mask, axis=axis, meta=padded.meta)
        return selection

    @property
    def cell(self) -> Cell:  # type: ignore[override]
        """Code that knows nothing of selections must not get at the filler."""
        raise self.refusal("it is returned, stored, or used as a whole")

    @property
    def flags(self) -> torch.Tensor:
        """The mask, shaped to broadcast against the padded tensor."""
        return self.mask.flags.reshape(-1, *[1] * (self.meta.dim() - self.axis - 1))

    def filled(self, value: bool | float) -> torch.Tensor:
        """The padded tensor, with `value` wherever nothing is selected."""
        return self.padded.masked_fill(~self.flags, value)

    def refusal(self, use: str) -> CaptureError:
        return CaptureError(
            f"In {self.mask.site}, the size of a selection by mask depends on the values in a "
            f"tensor, and {use}. A selection must end in a reduction or a loss, as in "
            "`x[mask].mean()`, and may be combined only with others by the same mask. Otherwise "
            "keep a fixed shape, with `torch.where(mask, x, 0)`."
        )


def with_filler(padded: torch.Tensor, mask: Mask, axis: int) -> Selection:
    """Whatever the other entries held, such as a NaN or a label of 255, cannot reach a gradient."""
    selection = Selection(padded, mask, axis)  # type: ignore[arg-type]
    filler = 1 if padded.is_floating_point() or padded.is_complex() else 0
    return Selection(selection.filled(filler), mask, axis)  # type: ignore[arg-type]


def _count(x: Selection, each: int = 1) -> torch.Tensor:
    count = x.mask.flags.sum() * each
    count.stands_for_an_int = True  # type: ignore[attr-defined]
    return count


def _shape(x: Selection) -> tuple[int | torch.Tensor, ...]:
    return _Shape(_count(x) if i == x.axis else n for i, n in enumerate(x.meta.shape))


class _Shape(tuple[int | torch.Tensor, ...]):
    """The lengths of two selections by one mask are known to be equal."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, tuple) or len(other) != len(self):
            return False
        return all(_is_same_value(a, b) or bool(a == b) for a, b in zip(self, other, strict=True))

    def __ne__(self, other: object) -> bool:
        return not self == other


def _is_same_value(a: object, b: object) -> bool:
    return isinstance(a, Traced) and isinstance(b, Traced) and a.cell.read() is b.cell.read()


def _numel(x: Selection) -> torch.Tensor:
    return _count(x, x.meta.numel() // max(x.meta.shape[x.axis], 1))


def _len(x: Selection) -> int:
    if x.axis == 0:
        raise x.refusal("`len` needs a Python number (`.size(0)` gives it as a tensor)")
    return len(x.meta)


#: Where torch gives the number selected as an `int`, these give a 0-d tensor.
SIZE_QUERIES: dict[object, Callable[..., object]] = {
    torch.Tensor.shape.__get__: _shape,  # type: ignore[attr-defined]
    torch.Tensor.size: lambda x, dim=None: _shape(x) if dim is None else _shape(x)[dim],
    torch.Tensor.__len__: _len,
    **dict.fromkeys([torch.Tensor.numel, torch.Tensor.nelement, torch.numel], _numel),
}
