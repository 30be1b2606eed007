"""Finds the variables of a converted model that were made from an optimizer's tensors."""

from collections.abc import Iterator, Mapping

import torch
from flax import nnx

from torch_bridge._state import Frozen, Node, Param


def variables_by_source(model: nnx.Module) -> dict[torch.Tensor, list[nnx.Variable]]:
    """A tensor has several only if the model holds several conversions of its module."""
    found: dict[torch.Tensor, dict[int, nnx.Variable]] = {}
    for _, _, variable, tensor in _parameters(model):
        found.setdefault(tensor, {})[id(variable)] = variable
    return {tensor: list(variables.values()) for tensor, variables in found.items()}


def set_trainable(model: nnx.Module, flags: Mapping[torch.Tensor, bool]) -> None:
    """Does to the variables what `requires_grad_` did to their tensors."""
    flipped: dict[int, nnx.Variable] = {}
    for node, name, variable, tensor in list(_parameters(model)):
        if tensor in flags and flags[tensor] != isinstance(variable, nnx.Param):
            kind = Param if flags[tensor] else Frozen
            setattr(node, name, flipped.setdefault(id(variable), kind(variable.get_raw_value())))


def _parameters(model: nnx.Module) -> Iterator[tuple[Node, str, nnx.Variable, torch.Tensor]]:
    for _, node in nnx.iter_modules(model):
        if isinstance(node, Node):
            for name, source in node._origin.source_parameters.items():
                tensor, variable = source(), vars(node).get(name)
                if tensor is None or not isinstance(variable, nnx.Param | Frozen):
                    continue
                if variable.shape == tensor.shape:
                    yield node, name, variable, tensor
