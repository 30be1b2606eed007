"""Indexing with a 0-d tensor, which torch would do by reading its value in Python."""

from typing import Any

import torch
from jax import lax
from torch.utils._python_dispatch import _disable_current_modes

from torch_bridge._graph import Cell, Traced, Value, View, index_range
from torch_bridge._record.recorder import Recorder


def narrow_to_scalars(recorder: Recorder, tensor: Any, index: Any) -> tuple[Any, Any]:
    """A view of `tensor`, and an index into it that has 0 in the place of each such tensor."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not any(map(_is_varying_scalar, items)):
        return tensor, index
    dim = 0
    with _disable_current_modes():
        for position, item in enumerate(items):
            if _is_varying_scalar(item):
                tensor, items[position] = _narrow(recorder, recorder.adopt(tensor), item, dim), 0
            dim += tensor.dim() - sum(map(_axes_taken, items)) if item is ... else _axes_taken(item)
    return tensor, tuple(items)


def _is_varying_scalar(item: Any) -> bool:
    if not isinstance(item, Traced) or item.dim() or item.dtype in (torch.bool, torch.uint8):
        return False
    return not item.is_floating_point() and bool(item.cell.read().sources)


def _axes_taken(item: Any) -> int:
    if isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8):
        return item.dim()
    return int(not (item is None or item is ... or isinstance(item, bool)))


def _narrow(recorder: Recorder, tensor: Traced, index: Traced, dim: int) -> Traced:
    meta, position, parent = tensor.meta.narrow(dim, 0, 1), index.cell.read(), tensor.cell.read()
    recorder.require(index_range(position, parent, dim, may_be_negative=True))

    def take(parent: Value, _: Value | None = None) -> Value:
        return recorder.apply(lax.dynamic_index_in_dim, (parent, position, dim), meta)

    def put(parent: Value, new: Value) -> Value:
        return recorder.apply(lax.dynamic_update_index_in_dim, (parent, new, position, dim), parent)

    return Traced(Cell(take(parent), View(tensor.cell, parent, take, put)), meta)
