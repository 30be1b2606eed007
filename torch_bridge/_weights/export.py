"""The way back to PyTorch."""

from typing import Any, NamedTuple

import torch
from flax import nnx

from torch_bridge._state import Node, Replica


class Entry(NamedTuple):
    variable: nnx.Variable
    #: The source's dtype, unless the variable has been cast since.
    dtype: torch.dtype


def state_entries(model: Node) -> dict[str, Entry]:
    """The variable behind each key of the source's state dict. Tied keys share theirs."""
    replica = Replica.without_values(model)
    entries = {
        id(tensor): Entry(weight.holder, weight.dtype)
        for tensor, weight in zip(replica.tensors, replica.survey.weights, strict=True)
        if isinstance(weight.holder, nnx.Variable)
    }
    state = replica.root.state_dict(keep_vars=True)
    return {key: entries[id(tensor)] for key, tensor in state.items() if id(tensor) in entries}


def state_dict(model: nnx.Module, *, rename: Any = None) -> dict[str, Any]:
    """A torch state dict on the CPU, which the source of `model` loads with `strict=True`.

    Args:
        model: A converted model, a Flax model written by hand, or a `jaxsync` wrapper of either.
        rename: Maps the paths of a Flax model to torch's keys, as in `load_state_dict`.
    """
    while not isinstance(model, Node) and is_wrapper(model):
        model = model.module  # type: ignore[attr-defined]
    if isinstance(model, Node) and rename is None:
        return Replica.with_values(model).root.state_dict()
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"`state_dict` takes a Flax NNX module, but got a {type(model).__name__}. "
            "A trainer's is `trainer.model`."
        )
    from torch_bridge._weights.flax_layout import export_state  # it imports this file

    return export_state(model, rename=rename)


def is_wrapper(model: Any) -> bool:
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    return "jaxsync" in packages and isinstance(getattr(model, "module", None), nnx.Module)
