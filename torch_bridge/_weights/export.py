"""The way back to PyTorch."""

from collections import OrderedDict
from collections.abc import Hashable

import numpy as np
import torch
from flax import nnx

from jaxsync.extend import keeps_current_gpu
from torch_bridge._base import to_torch
from torch_bridge._state import Node, Replica
from torch_bridge._weights.flax_layout import (
    COUNTER,
    Rename,
    TorchEntry,
    find_entries,
    require_model,
    unwrapped,
)


@keeps_current_gpu
def state_dict(model: nnx.Module, *, rename: Rename | None = None) -> dict[str, torch.Tensor]:
    """A torch state dict on the CPU, which the source of `model` loads with `strict=True`.

    Args:
        model: A converted model, a Flax model written by hand, or a `jaxsync` wrapper of either.
        rename: Maps the paths of a Flax model to torch's keys, as in `load_state_dict`.
    """
    model = unwrapped(model)
    if isinstance(model, Node) and rename is None:
        return Replica.with_values(model).root.state_dict()
    require_model(model)
    tensors: dict[Hashable, torch.Tensor] = {}
    state = OrderedDict()
    for key, entry in find_entries(model, rename).items():
        if isinstance(entry, TorchEntry):
            state[key] = entry.value.detach() if torch.is_tensor(entry.value) else entry.value
            continue
        tie = (key if entry.variable is None else id(entry.variable), entry.layout)
        if tie not in tensors:
            tensor = to_torch(entry.layout.to_torch(np.asarray(entry.value)))
            tensors[tie] = tensor.long() if key.rpartition(".")[2] == COUNTER else tensor
        state[key] = tensors[tie]
    return state
