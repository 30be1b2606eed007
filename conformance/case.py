"""A model to check, and what is done to it first."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

#: An odd number, so that the batch is padded on two devices.
ROWS = 3


class Sample(NamedTuple):
    model: nn.Module
    #: The model's arguments by keyword, or a tuple of them.
    inputs: dict[str, torch.Tensor] | tuple[torch.Tensor, ...]
    name: str
    #: How the model departs from its published form, beyond the size of its input and head.
    note: str = ""


class Case(NamedTuple):
    group: str
    family: str
    build: Callable[[], Sample]

    @property
    def key(self) -> str:
        return f"{self.group}/{self.family}"


def images(*shape: int) -> tuple[torch.Tensor]:
    return (torch.randn(ROWS, *shape),)


@torch.no_grad()
def randomize(model: nn.Module) -> None:
    """Moves what starts out constant, since a layer that is scaled by zero hides its faults."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        is_statistic = name.endswith(("running_mean", "running_var"))
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 1.5)
        elif (
            (is_statistic or tensor.requires_grad)
            and tensor.numel()
            and tensor.min() == tensor.max()
        ):
            tensor.add_(torch.randn_like(tensor), alpha=0.1)
