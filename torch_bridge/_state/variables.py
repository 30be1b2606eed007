"""The Flax variables that hold a converted module's parameters and buffers."""

from typing import Any

import jax
import torch
from flax import nnx

_INSTEAD = (
    "A weight of a converted module has no `{name}`, since it is a Flax variable. Read and write "
    "`weight[...]`, or use `model.apply(fn)`, which gives `fn` the torch layers and keeps edits."
)


class _Parameter(nnx.Variable):
    """Switches between `Param` and `Frozen` in place, so that every layer that shares it does."""

    @property
    def requires_grad(self) -> bool:
        return isinstance(self, nnx.Param)

    def requires_grad_(self, requires_grad: bool = True) -> "_Parameter":
        if isinstance(self.get_raw_value(), jax.core.Tracer):  # Flax would not bring it back
            raise TypeError("Inside `jit` or `grad`, call `requires_grad_` on the layer instead.")
        set_trainable(self, requires_grad)
        return self

    def numel(self) -> int:
        return self.size

    def set_metadata(self, *args: Any, **kwargs: Any) -> None:
        super().set_metadata(*args, **kwargs)
        if self.has_metadata("requires_grad"):
            self.requires_grad_(self.get_metadata("requires_grad"))
            self.del_metadata("requires_grad")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        elif hasattr(torch.Tensor, name):
            raise AttributeError(_INSTEAD.format(name=name))
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or not hasattr(torch.Tensor, name):
                raise
            raise AttributeError(_INSTEAD.format(name=name)) from None


class Param(_Parameter, nnx.Param):
    """A parameter that is trained."""


class Frozen(_Parameter):
    """A parameter with `requires_grad=False`. It is no `nnx.Param`, so optimizers leave it be."""

    #: Tells it from a buffer, which a trainer's moving average leaves alone.
    is_frozen_parameter = True


class Buffer(nnx.Variable):
    """A buffer of any layer but batch norm, whose buffers are `nnx.BatchStat`s."""


def set_trainable(variable: nnx.Variable, is_trainable: bool) -> None:
    if isinstance(variable, nnx.Param) != bool(is_trainable):
        nnx.Variable.__setattr__(variable, "__class__", Param if is_trainable else Frozen)
