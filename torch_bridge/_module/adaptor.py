"""Lets a method other than `forward` be the one that a parallel wrapper calls."""

from typing import Any

import torch


class ForwardAdaptor(torch.nn.Module):
    """A torch module whose call runs `module.<name>`, on the same weights."""

    def __init__(self, module: torch.nn.Module, name: str) -> None:
        if not issubclass(type(module), torch.nn.Module):
            raise TypeError(f"Expected a `torch.nn.Module`, but got a {type(module).__name__}.")
        if not isinstance(name, str) or not callable(getattr(module, name, None)):
            raise ValueError(f"{type(module).__name__} has no method {name!r} to run as `forward`.")
        super().__init__()
        self.training = module.training
        self.module, self.name = module, name

    def forward(self, *args: object, **kwargs: object) -> Any:
        return getattr(self.module, self.name)(*args, **kwargs)

    def extra_repr(self) -> str:
        return f"name={self.name!r}"
