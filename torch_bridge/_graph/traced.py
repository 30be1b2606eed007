"""Tensors without values, and what writing to one means for those that share its memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torch_bridge._base import CaptureError
from torch_bridge._graph.graph import Value


@dataclass(eq=False, slots=True)
class View:
    """How a tensor's elements relate to those of the tensor that it is a view of."""

    parent: "Cell"
    #: The parent's value when this view was last brought up to date.
    seen: Value
    #: From the parent's new value and the view's old one, the view's new one.
    refresh: Callable[[Value, Value], Value]
    #: From the parent's old value and the view's new one, the parent's new one.
    write_back: Callable[[Value, Value], Value]


@dataclass(eq=False, slots=True)
class Cell:
    """The value that a tensor holds now. In-place operators replace it."""

    value: Value
    view: View | None = None

    def read(self) -> Value:
        if (view := self.view) is not None and (parent := view.parent.read()) is not view.seen:
            self.value, view.seen = view.refresh(parent, self.value), parent
        return self.value

    def root(self) -> "Cell":
        """That of the tensor which owns the memory."""
        return self if self.view is None else self.view.parent.root()

    def write(self, value: Value) -> None:
        self.value = value
        if (view := self.view) is not None:
            view.parent.write(view.write_back(view.parent.read(), value))
            view.seen = view.parent.value


class Traced(torch.Tensor):
    """What a module computes with during capture. It says that it is where its value would be."""

    cell: Cell
    meta: torch.Tensor
    #: Whether this is a parameter that required a gradient when the call began.
    is_trained = False
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, cell: Cell, meta: torch.Tensor) -> "Traced":
        traced = torch.Tensor._make_wrapper_subclass(
            cls,
            meta.shape,
            strides=meta.stride(),
            storage_offset=meta.storage_offset(),
            dtype=meta.dtype,
            device=cell.value.device,
        )
        torch._C._set_throw_on_mutable_data_ptr(traced)  # an extension's kernel would read at 0
        traced.cell, traced.meta = cell, meta
        return traced

    def become(self, other: "Traced") -> None:
        """Takes over the shape and the value of `other`."""
        torch.Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.cell, self.meta = other.cell, other.meta

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced(shape={tuple(self.meta.shape)}, dtype={self.meta.dtype})"

    @classmethod
    def __torch_dispatch__(cls, op: object, *_: object, **__: object) -> bool:  # type: ignore[override]
        if op is torch.ops.aten._has_compatible_shallow_copy_type.default:
            return True  # asked by `become`
        raise CaptureError(
            "This tensor has no values: it was kept, perhaps by a hook, while a converted module's "
            "graph was being captured. Return it from `forward` to get its values."
        )
