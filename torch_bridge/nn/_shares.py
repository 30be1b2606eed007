"""Cuts a batch of torch tensors into a share for each device, and joins the devices' outputs."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from jaxsync.extend import Flat, chunk_sizes, flatten, is_same
from torch_bridge.nn._capture import Arguments


class Shares(list[Any]):
    """One entry for each device, cut from `whole`. That holds until someone edits them."""

    def __init__(self, shares: Iterable[object], whole: Any) -> None:
        super().__init__(shares)
        self.whole, self._made = whole, flatten(list(self), "shares")

    def is_intact(self) -> bool:
        now = flatten(list(self), "shares")
        is_alike = now.structure == self._made.structure
        return is_alike and all(map(operator.is_, now.leaves, self._made.leaves))


def rows_in(leaves: Iterable[object], dim: int) -> int:
    """The length along `dim` of the first tensor that has such an axis."""
    tensors = (x for x in leaves if isinstance(x, Tensor) and not x.is_nested)
    return next((x.shape[dim] for x in tensors if -x.dim() <= dim < x.dim()), 0)


def cut(flat: Flat, sizes: Sequence[int], dim: int, replicas: int | None = None) -> list[Any]:
    """A tree for each device, with `sizes` rows. What has no rows goes to all of them whole.

    Args:
        replicas: A tensor with this many entries is cut too, into one for each device.
    """

    def pieces(x: Any) -> Sequence[object]:
        if rows_in([x], dim) == sum(sizes) > 0:
            return [x.narrow(dim, sum(sizes[:i]), size) for i, size in enumerate(sizes)]
        return x.split(1, dim) if rows_in([x], dim) == replicas else [x] * len(sizes)

    columns = list(map(pieces, flat.leaves))
    return [flat.structure.unflatten(x[i] for x in columns) for i in range(len(sizes))]


def shares_of(whole: Arguments, devices: int, dim: int, by_replica: bool = False) -> list[Any]:
    """For each device that gets any rows. Without rows, the first gets all that there is."""
    rows = rows_in((flat := flatten(whole, "input")).leaves, dim)
    sizes = chunk_sizes(rows, min(devices, rows) or 1)
    return cut(flat, sizes, dim, devices if by_replica else None)


def joined(outputs: Sequence[object], dim: int, gpu: int | torch.device) -> Any:
    """Tensors are joined along their rows, and scalars become a vector."""
    flats = [flatten(output, "output") for output in outputs]
    if any(flat.structure != flats[0].structure for flat in flats):
        raise ValueError("The devices' outputs cannot be joined: their containers differ.")
    columns = zip(*(on_gpu(flat.leaves, gpu) for flat in flats), strict=True)
    return flats[0].structure.unflatten(
        torch.cat(torch.atleast_1d(column), dim if column[0].dim() else 0)
        if torch.is_tensor(column[0])
        else column[0]
        for column in columns
    )


def recognized(shares: Any, keywords: Any, whole: Arguments, dim: int) -> tuple[Any, Any]:
    """Marks the result of a subclass's `scatter`, if all it did was to cut the batch."""
    flat = flatten(whole, "input")
    parts = [flatten((tuple(a), k), "input") for a, k in zip(shares, keywords, strict=False)]
    columns = zip(flat.leaves, *(part.leaves for part in parts), strict=True)
    is_alike = all(part.structure == flat.structure for part in parts)
    if is_alike and all(_is_cut(leaf, pieces, dim) for leaf, *pieces in columns):
        return Shares(shares, whole[0]), Shares(keywords, whole[1])
    return shares, keywords


def _is_cut(whole: object, pieces: list[Any], dim: int) -> bool:
    if all(is_same(piece, whole) for piece in pieces):
        return not rows_in([whole], dim) or len(pieces) == 1
    if not (isinstance(whole, Tensor) and all(rows_in([piece], dim) for piece in pieces)):
        return False
    sizes = [piece.shape[dim] for piece in pieces]
    return sum(sizes) == rows_in([whole], dim) and all(
        (a.dtype, a.requires_grad) == (b.dtype, b.requires_grad) and torch.equal(a.to(b.device), b)
        for a, b in zip(pieces, whole.split(sizes, dim), strict=True)
    )


def on_gpu(tree: Any, gpu: int | torch.device, also_from_cpu: bool = False) -> Any:
    leaves, _, structure = flatten(tree, "input")
    moved = [
        Tensor.to(x, gpu, non_blocking=True)  # torch's wrapper calls no subclass's own `to`
        if isinstance(x, Tensor) and (x.is_cuda or also_from_cpu)
        else x
        for x in leaves
    ]
    return tree if all(map(operator.is_, moved, leaves)) else structure.unflatten(moved)
