"""Turns a torch module into a tree of NNX modules with the same shape."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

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
    Param,
    Ties,
    join,
    loaded,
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
    """Converts `modules`, and lists the results in `roots`.

    Each node gets an origin: a copy of its module with meta tensors in place of the weights.

    Args:
        known: What an earlier conversion made, by the `id` of a module, a weight or a plain value.
            Such a node is updated in place, such a variable is kept, and such a value is shared.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        make_node: NodeFactory,
        axis_name: str | None,
        scratch: frozenset[str],
        known: Mapping[int, Any],
        seed: int = 0,
    ) -> None:
        self._axis_name, self._scratch, self._make_node = axis_name, scratch, make_node
        self._known, self._seed = known, seed
        paths = [known[id(x)]._origin.path if id(x) in known else "" for x in modules]
        weights: dict[str, torch.Tensor] = {}
        for number, (module, path) in enumerate(zip(modules, paths, strict=True)):
            _check(module, path, [], set())
            path = join(f"({number})" * bool(number), path)
            weights |= {join(path, name): x for name, x in named_weights(module).items()}
        self._registered, self._ties = set(map(id, weights.values())), Ties(weights)
        self._copier = Copier(self._without_values)
        shared = ((key, x) for key, x in known.items() if not isinstance(x, Node | nnx.Variable))
        self._copier.memo.update(shared)
        self._copier(list(modules))
        #: Each torch module and weight, with what it became.
        self.nodes: list[tuple[nn.Module, Node]] = []
        self.variables: list[tuple[torch.Tensor, nnx.Variable]] = []
        self._made: dict[Hashable, Any] = {}
        self._renewals: list[tuple[Node, Origin, dict[str, object]]] = []
        self.roots = list(map(self._node, modules, paths))
        for node, origin, held in self._renewals:  # last, when nothing can fail any more
            node._renew(origin, held)
        new = (x for x in weights.values() if isinstance(x, nn.Parameter) and id(x) not in known)
        if jax_dtype(torch.float64).itemsize < 8 and any(x.dtype == torch.float64 for x in new):
            warn_user(
                "The module's float64 parameters were rounded to float32. To keep them, first "
                'call `jax.config.update("jax_enable_x64", True)`.'
            )

    @functools.cached_property
    def _rngs(self) -> nnx.RngStream:
        return nnx.RngStream(jax.random.key(self._seed), tag="dropout")

    def _without_values(self, tensor: torch.Tensor) -> torch.Tensor:
        """A placeholder for a weight or a view of one, and a copy of any other tensor."""
        is_weight = id(tensor) in self._registered
        derivation = None if is_weight else self._ties.derivation(tensor)
        if is_weight or (derivation is not None and derivation.view is not None):
            made = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        else:
            made = loaded(tensor).detach().to("cpu", copy=True)  # such as a replaced layer's
        self._copier.memo[id(tensor)] = made
        if tensor.is_cuda:
            setattr(made, GPU, tensor.device)
        if is_weight:
            vars(made).update(self._copier(vars(tensor)))
            if obstacle := self._ties.obstacle(tensor):
                setattr(made, OBSTACLE, obstacle)
        elif derivation is not None:
            setattr(made, DERIVATION, derivation._replace(weights=self._copier(derivation.weights)))
        return made

    def _node(self, source: nn.Module, path: str) -> Node:
        if id(source) in self._made:
            return self._made[id(source)]
        module, held = self._copier.memo[id(source)], dict[str, object]()
        for name, tensor in (source._parameters | source._buffers).items():
            if tensor is not None:
                held[name] = self._variable(source, name, tensor, path)
        for name, child in module._modules.items():
            if child is not None:
                held[name] = self._node(source._modules[name], join(path, name))  # type: ignore[arg-type]
        if (node := self._known.get(id(source))) is not None:
            self._renewals.append((node, node._origin.renewed(module), held))
        else:
            origin = Origin(module, path, self._axis_name, self._scratch)
            origin.note_source(source)
            rngs = {"_rngs": self._rngs} if _may_be_random(module) else {}
            node = self._make_node(origin, held | rngs)
        self._made[id(source)] = node
        self.nodes.append((source, node))
        return node

    def _variable(
        self, module: nn.Module, name: str, tensor: torch.Tensor, path: str
    ) -> nnx.Variable | Boxed:
        kind: type[nnx.Variable] = nnx.BatchStat if isinstance(module, _BatchNorm) else Buffer
        if name in module._parameters:
            kind = Param if tensor.requires_grad else Frozen
        key = kind, tie_key(tensor)
        if id(tensor) in self._known:
            self._made[key] = self._known[id(tensor)]
        elif key not in self._made:
            try:
                self._made[key] = kind(to_jax(loaded(tensor), f"`{join(path, name)}`"))
            except OverflowError:  # such as a hash's primes, which stay whole as a constant
                return Boxed(tensor.detach().to("cpu", copy=True))
        self.variables.append((tensor, self._made[key]))
        return self._made[key]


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
    if isinstance(module, Node):
        raise TypeError(
            f"{title} is converted already. Put its torch module there, and convert all."
        )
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
