"""Finds the variables of a converted model that were made from an optimizer's tensors."""

from collections.abc import Iterator

import torch
from flax import nnx

from torch_bridge._state import Frozen, Node


def variables_by_source(model: nnx.Module) -> dict[torch.Tensor, list[nnx.Variable]]:
    """A tensor has several only if the model holds several conversions of its module."""
    found: dict[torch.Tensor, dict[int, nnx.Variable]] = {}
    for _, _, variable, tensor in _parameters(model):
        found.setdefault(tensor, {})[id(variable)] = variable
    return {tensor: list(variables.values()) for tensor, variables in found.items()}


def _parameters(model: nnx.Module) -> Iterator[tuple[Node, str, nnx.Variable, torch.Tensor]]:
    for _, node in nnx.iter_modules(model):
        if isinstance(node, Node):
            for name, source in node._origin.source_parameters.items():
                tensor, variable = source(), vars(node).get(name)
                if tensor is None or not isinstance(variable, nnx.Param | Frozen):
                    continue
                if variable.shape == tensor.shape:
                    yield node, name, variable, tensor
