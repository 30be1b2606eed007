"""Turns a torch module into a tree of NNX modules with the same shape."""

import weakref
from collections.abc import Callable, Hashable

import jax
import torch
from flax import nnx
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from jaxsync.extend import warn_user
from torch_bridge._base import jax_dtype, to_jax
from torch_bridge._state import (
    DERIVATION,
    GPU,
    OBSTACLE,
    Boxed,
    Buffer,
    CallThrough,
    Copier,
    Frozen,
    Node,
    Origin,
    Ties,
    join,
    named_weights,
    tie_key,
)

MAX_DEPTH = 100

_RANDOM_LAYERS = (
    *(nn.modules.dropout._DropoutNd, nn.RReLU, nn.RNNBase, nn.MultiheadAttention),
    *(nn.FractionalMaxPool2d, nn.FractionalMaxPool3d),
)


#: Makes the node for one module, given its origin and what it holds.
NodeFactory = Callable[[Origin, dict[str, object]], Node]


class Builder:
    """Converts `module`. The result is in `root`."""

    def __init__(
        self,
        module: nn.Module,
        path: str,
        axis_name: str | None,
        scratch: frozenset[str],
        seed: int,
        make_node: NodeFactory,
    ) -> None:
        _check(module, path, [], set())
        self._axis_name, self._scratch, self._make_node = axis_name, scratch, make_node
        self._rngs = nnx.RngStream(jax.random.key(seed), tag="dropout")
        weights = {join(path, name): tensor for name, tensor in named_weights(module).items()}
        self._registered, self._ties = set(map(id, weights.values())), Ties(weights)
        #: The weight that each placeholder stands for, by the placeholder's `id`.
        self._sources: dict[int, torch.Tensor] = {}
        self._variables: dict[Hashable, nnx.Variable] = {}
        self._nodes: dict[int, Node] = {}
        self._copier = Copier(self._without_values)
        self.root = self._node(self._copier(module), path)
        is_narrowed = jax_dtype(torch.float64).itemsize < 8
        if is_narrowed and any(tensor.dtype == torch.float64 for tensor in module.parameters()):
            warn_user(
                "The module's float64 parameters were rounded to float32. To keep them, first "
                'call `jax.config.update("jax_enable_x64", True)`.'
            )

    def _without_values(self, tensor: torch.Tensor) -> torch.Tensor:
        """A placeholder for a weight or a view of one, and a copy of any other tensor."""
        is_weight = id(tensor) in self._registered
        derivation = None if is_weight else self._ties.derivation(tensor)
        if is_weight or (derivation is not None and derivation.view is not None):
            made = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        else:
            made = tensor.detach().to("cpu", copy=True)
        self._copier.memo[id(tensor)] = made
        if tensor.is_cuda:
            setattr(made, GPU, tensor.device)
        if is_weight:
            self._sources[id(made)] = tensor
            vars(made).update(self._copier(vars(tensor)))
            if obstacle := self._ties.obstacle(tensor):
                setattr(made, OBSTACLE, obstacle)
        elif derivation is not None:
            setattr(made, DERIVATION, derivation._replace(weights=self._copier(derivation.weights)))
        return made

    def _node(self, module: nn.Module, path: str) -> Node:
        if id(module) in self._nodes:
            return self._nodes[id(module)]
        held: dict[str, object] = {}
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                held[name] = self._variable(module, name, self._sources[id(tensor)], path)
        for name, child in module._modules.items():
            if child is not None:
                held[name] = self._node(child, join(path, name))
        if _may_be_random(module):
            held["_rngs"] = self._rngs
        origin = Origin(module, path, self._axis_name, self._scratch)
        for name, tensor in module._parameters.items():
            if tensor is not None:
                origin.source_parameters[name] = weakref.ref(self._sources[id(tensor)])
        node = self._nodes[id(module)] = self._make_node(origin, held)
        return node

    def _variable(
        self, module: nn.Module, name: str, tensor: torch.Tensor, path: str
    ) -> nnx.Variable | Boxed:
        kind: type[nnx.Variable] = nnx.BatchStat if isinstance(module, _BatchNorm) else Buffer
        if name in module._parameters:
            kind = nnx.Param if tensor.requires_grad else Frozen
        key = kind, tie_key(tensor)
        if key not in self._variables:
            try:
                self._variables[key] = kind(to_jax(tensor, f"`{join(path, name)}`"))
            except OverflowError:  # such as a hash's primes, which stay whole as a constant
                return Boxed(tensor.detach().to("cpu", copy=True))
        return self._variables[key]


def _may_be_random(module: nn.Module) -> bool:
    """A model made only of torch's deterministic layers needs no random stream in its state."""
    is_torchs = (
        type(module).__module__.startswith("torch.nn.modules.") or type(module) is CallThrough
    )
    is_patched = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return not is_torchs or bool(is_patched) or isinstance(module, _RANDOM_LAYERS)


def _check(module: nn.Module, path: str, ancestors: list[nn.Module], seen: set[int]) -> None:
    title = f"`{path}`" if path else "The module"
    if any(module is ancestor for ancestor in ancestors):
        raise ValueError(f"{title} contains itself. Remove the cycle among the submodules.")
    if len(ancestors) > MAX_DEPTH:
        raise ValueError(f"The module is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    if id(module) in seen:
        return
    seen.add(id(module))
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(f"{title} is TorchScript. Convert the Python module that it was made from.")
    tensors = (*module._parameters.values(), *module._buffers.values())
    if any(tensor is not None and nn.parameter.is_lazy(tensor) for tensor in tensors):
        raise ValueError(f"{title} is lazy and has no weights yet. Call it once, then convert it.")
    if any(module._get_backward_hooks()) or module._get_backward_pre_hooks():
        raise ValueError(
            f"{title} has a backward hook, which JAX would never call. Remove it, or change "
            "gradients with a `torch.autograd.Function`."
        )
    for name in ("deterministic", "use_running_average"):
        if name in (*module._parameters, *module._buffers, *module._modules):
            raise ValueError(f"Flax keeps a layer's mode in `{join(path, name)}`. Rename yours.")
    for name, child in module._modules.items():
        if child is not None:
            _check(child, join(path, name), [*ancestors, module], seen)
