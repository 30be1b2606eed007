"""Finds the variables of a converted model that were made from an optimizer's tensors."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import torch
from flax import nnx

from jaxsync.extend import Watch
from torch_bridge._module import function
from torch_bridge._state import Frozen, Node, without_loading

Hook = Callable[[torch.Tensor], torch.Tensor | None]


def variables_by_source(model: nnx.Module) -> dict[torch.Tensor, list[nnx.Variable]]:
    """A tensor has several only if the model holds several conversions of its module."""
    found: dict[torch.Tensor, dict[int, nnx.Variable]] = {}
    for _, node in nnx.iter_modules(model):
        for name, source in (
            node._origin.source_parameters.items() if isinstance(node, Node) else ()
        ):
            tensor, variable = source(), vars(node).get(name)
            if tensor is None or not isinstance(variable, nnx.Param | Frozen):
                continue
            if variable.shape == tensor.shape:
                found.setdefault(tensor, {})[id(variable)] = variable
    return {tensor: list(variables.values()) for tensor, variables in found.items()}


@contextlib.contextmanager
def gradient_hooks(model: nnx.Module) -> Iterator[None]:
    """Around a loss, this does what `parameter.register_hook` does in PyTorch.

    Each such parameter passes through its hooks once, however often the loss uses it. So they get
    the whole batch's gradient, before it is clipped.
    """
    changed = []
    for tensor, variables in variables_by_source(model).items():
        with without_loading():
            hooks = list((tensor._backward_hooks or {}).values())
        for variable in (x for x in variables if hooks and isinstance(x, nnx.Param)):
            old = variable[...]
            variable.set_value(new := _through(hooks, old))
            changed.append((variable, old, new))
    yield
    for variable, old, new in changed:
        if variable[...] is new:
            variable.set_value(old)


def _through(hooks: Sequence[Hook], weight: jax.Array) -> jax.Array:
    def chain(gradient: torch.Tensor) -> torch.Tensor:
        for hook in hooks:
            gradient = gradient if (result := hook(gradient)) is None else result
        return gradient

    # Traced now, while the loss's Python values are watched, and not in the backward pass.
    with Watch({"hooks": hooks}):
        traced = jax.make_jaxpr(function(chain))(weight)

    def backward(constants: list[Any], gradient: jax.Array) -> tuple[jax.Array, None]:
        (changed,) = jax.core.eval_jaxpr(traced.jaxpr, constants, gradient.conj())
        return changed.conj(), None

    attach = jax.custom_vjp(lambda weight, constants: weight)
    attach.defvjp(lambda weight, constants: (weight, constants), backward)
    return attach(weight, traced.consts)
