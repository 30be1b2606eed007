"""Torch modules with values, kept equal to a converted model in both directions.

Whatever is not a computation on arrays is left to torch's own code, which runs on a twin:

    twin = Twin(model)                   # torch modules of the source's classes
    twin.root.reset_classifier(10)       # any method, hook or edit
    twin.push()                          # the converted model now has the new head

So nothing here knows what `load_state_dict` or peft's `merge_adapter` do. A trainer with a torch
optimizer takes the user's own module as the twin, for the whole run.
"""

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, cast

import jax
import torch
from flax import nnx
from torch import nn
from torch.utils.hooks import RemovableHandle

from jaxsync.extend import fingerprint, is_immutable, keeps_current_gpu, reachable
from torch_bridge._base import jax_dtype, map_arrays, to_numpy, to_torch
from torch_bridge._module.builder import Builder
from torch_bridge._state import (
    MODULE_INTERNALS,
    Copier,
    Deferred,
    FlatModel,
    Frozen,
    LoadingTable,
    Node,
    NoValues,
    Replica,
    Weight,
    as_tensor,
    contents,
    deferred_class,
    holds,
    loaded,
    set_trainable,
    undeferred,
    without_loading,
)

#: A fingerprint of each attribute, by name.
Summary = dict[str, Hashable]


@dataclass(eq=False)
class _Layer:
    node: Node
    module: nn.Module
    #: The names that the node held, and all that the module held, when they last agreed.
    names: set[str]
    summary: Summary = field(default_factory=dict)


@dataclass(eq=False)
class _Copy:
    variable: nnx.Variable
    tensor: torch.Tensor
    #: The values that both had when they last agreed. Out of date while the tensor is deferred.
    agreed: Any = None
    required_grad: bool = False

    def differs(self) -> bool:
        is_cast = jax_dtype(self.tensor.dtype) != self.agreed.dtype
        return is_cast or not holds(self.tensor, self.agreed)


@keeps_current_gpu
class Twin:
    """`roots` are converted modules. Their twins are made anew, and load their weights on use."""

    watched_attributes = ()

    def __init__(self, *roots: Node) -> None:
        self._roots = roots
        self._layers: dict[int, _Layer] = {}  # by the node's id
        self._copies: dict[int, _Copy] = {}  # by the tensor's id
        self._deferred_class: Callable[[type], type] = functools.cache(
            functools.partial(deferred_class, fill=self._fill)
        )
        self.pull()

    @property
    def root(self) -> nn.Module:
        return self.module_of(self._roots[0])

    def module_of(self, node: Node) -> nn.Module:
        if id(node) not in self._layers:  # from another model
            self._roots += (node,)
            self.pull()
        return self._layers[id(node)].module

    def tensor_of(self, variable: nnx.Variable) -> torch.Tensor:
        tensors = [copy.tensor for copy in self._copies.values() if copy.variable is variable]
        return tensors[0] if tensors else to_torch(variable[...])

    def converted(self) -> dict[int, Any]:
        """What the converted model has for each module, weight and config, by their ids."""
        found: dict[int, Any] = {key: copy.variable for key, copy in self._copies.items()}
        for layer in self._layers.values():
            found[id(layer.module)], origin = layer.node, layer.node._origin
            own = vars(origin.module) | origin.own_attributes | contents(layer.node)
            for name, value in vars(layer.module).items():
                if name in own and not is_immutable(value) and _is_plain(layer.module, name):
                    found[id(value)] = own[name]
        return found

    # From the converted model to torch.

    def pull(self) -> None:
        """Repeats on the torch modules what has been done to the converted model. Push first."""
        with without_loading():
            flat, known = FlatModel(*self._roots), dict[int, Any]()
            tensors = self._pair_weights(flat)
            self._pair_layers(flat, tensors)
            changed = []
            for layer, positions in zip(self._layers.values(), flat.positions, strict=True):
                held = _held(layer) | {name: tensors[i] for name, i in positions.items()}
                deleted = layer.names - held.keys() - vars(layer.node._origin.module).keys()
                layer.names = set(held)
                for name in deleted & {*dir(layer.module), *layer.module._modules}:
                    delattr(layer.module, name)
                assigned = [self._assign(layer, name, x, known) for name, x in held.items()]
                changed += [layer] if deleted or any(assigned) or not layer.summary else []
            self._remember(changed)
        self.expire()

    def refresh(self) -> None:
        """Catches up before torch code runs again. A trainer's twin has more to do for that."""
        self.pull()

    def expire(self) -> None:
        """The variables have new values. Each tensor fetches its own when it is next used.

        A view, a `.detach()` or a NumPy array would read a tensor's memory unnoticed. While the
        user holds one of those, that tensor is filled at once.
        """
        tensors = [loaded(copy.tensor) for copy in self._in_use()]
        with without_loading():
            storages = [c.tensor.untyped_storage() for c in self._copies.values() if tensors]
        sharers = collections.Counter(storage._cdata for storage in storages)
        for tensor in tensors:
            memory = tensor.untyped_storage()._cdata
            tensor.__class__ = self._deferred_class(type(tensor))
            if torch._C._storage_Use_Count(memory) > sharers[memory] + 1:  # 1 for `storages`
                loaded(tensor)

    def _in_use(self) -> list[_Copy]:
        """Those whose tensors may have been edited, since they are not waiting for this twin."""
        fill, copies = self._fill, self._copies.values()
        return [c for c in copies if not (isinstance(c.tensor, Deferred) and c.tensor.fill == fill)]

    def _fill(self, tensor: torch.Tensor) -> None:
        if copy := self._copies.get(id(tensor)):
            copy.agreed = self._value_of(copy.variable)
            if not holds(tensor, copy.agreed):
                tensor.data.copy_(as_tensor(copy.agreed, tensor.device))

    def _value_of(self, holder: nnx.Variable | jax.Array) -> jax.Array:
        return holder[...] if isinstance(holder, nnx.Variable) else holder

    def _source_of(self, node: Node) -> nn.Module | None:
        """An existing torch module to pair with this node."""
        return None

    def _source_tensor(self, node: Node, name: str) -> torch.Tensor | None:
        layer = self._layers.get(id(node))
        return (layer.module._parameters | layer.module._buffers).get(name) if layer else None

    def _pair_weights(self, flat: FlatModel) -> list[torch.Tensor]:
        """A tensor for each weight: its own, else that of the variable it replaced, else a new."""
        own = {id(copy.variable): copy for copy in self._copies.values()}
        found = {i: own[id(w.holder)] for i, w in enumerate(flat.weights) if id(w.holder) in own}
        taken = {id(copy.tensor) for copy in found.values()}
        for node, positions in zip(flat.nodes, flat.positions, strict=True):
            for name, i in positions.items():
                tensor, holder = self._source_tensor(node, name), flat.weights[i].holder
                is_wanted = i not in found and isinstance(holder, nnx.Variable)
                if is_wanted and tensor is not None and id(tensor) not in taken:
                    found[i] = _Copy(cast(nnx.Variable, holder), tensor)
                    taken.add(id(tensor))
        device = next((copy.tensor.device for copy in found.values()), torch.device("cpu"))
        tensors, copies = [], {}
        for i, weight in enumerate(flat.weights):
            if not isinstance(weight.holder, nnx.Variable):
                array = self._value_of(weight.holder)
                tensors.append(as_tensor(array, device).to(weight.dtype, copy=True))
                continue
            copy = found.get(i) or _Copy(weight.holder, _blank(weight, device))
            if (copy.tensor.shape, copy.tensor.dtype) != (weight.shape, weight.dtype):
                copy.tensor.data = _blank(weight, copy.tensor.device)
            if isinstance(weight.holder, nnx.Param | Frozen):
                copy.tensor.requires_grad = weight.is_trained
            copies[id(copy.tensor)], copy.required_grad = copy, copy.tensor.requires_grad
            tensors.append(copy.tensor)
        self._keep(copies)
        return tensors

    def _keep(self, copies: dict[int, _Copy]) -> None:
        """A tensor that leaves the model takes its values along: the user may still hold it."""
        for key in self._copies.keys() - copies.keys():
            with contextlib.suppress(NoValues):
                loaded(self._copies[key].tensor)
        self._copies = copies

    def _pair_layers(self, flat: FlatModel, tensors: list[torch.Tensor]) -> None:
        layers, replica = {}, functools.cache(lambda: Replica(flat, tensors))
        paired = {id(layer.module) for layer in self._layers.values()}
        for number, node in enumerate(flat.nodes):
            if (layer := self._layers.get(id(node))) is None:
                if (module := self._source_of(node)) is not None and id(module) not in paired:
                    paired.add(id(module))
                    tables = module._parameters | module._buffers | module._modules
                    layer = _Layer(node, module, {k for k in tables if tables[k] is not None})
                else:  # a new module, whose submodules `pull` then replaces
                    layer = _Layer(node, replica().modules[number], set())
            layers[id(node)] = layer
        self._layers = layers

    def _assign(self, layer: _Layer, name: str, value: Any, known: dict[int, Any]) -> bool:
        """Whether the module had something else."""
        module = layer.module
        old = (vars(module) | module._parameters | module._buffers | module._modules).get(
            name, self
        )
        if isinstance(value, Node):
            value = self._layers[id(value)].module
        elif not isinstance(value, torch.Tensor):
            summaries = self._summarize({"old": old, "new": value}, known)
            is_same = summaries["old"] == summaries["new"]
            value = old if is_same else Copier(lambda x: x)(map_arrays(to_torch, value))
        if value is not old and id(value) in self._copies and not isinstance(value, nn.Parameter):
            vars(module).pop(name, None)
            module._buffers[name] = value
        elif value is not old:
            setattr(module, name, value)
        return value is not old

    # From torch to the converted model.

    def push(self, *new: nn.Module) -> bool:
        """Repeats on the converted model what has been done to the torch modules, if anything.

        `new` modules are converted too. If this raises, the converted model is as it was.
        """
        in_use = self._in_use()
        values = [(copy, _placed(copy)) for copy in in_use if self._is_edited(copy)]
        with without_loading():
            flipped = self.flipped()
            edits, copier = self._edits(in_use), Copier(lambda tensor: tensor)
            if is_rebuilt := bool(new) or not all(_is_plain(one.module, x) for one, x in edits):
                self._rebuild(new, {id(vars(layer.module).get(name)) for layer, name in edits})
            for layer, name in edits:
                value, node = vars(layer.module).get(name), layer.node
                if _is_plain(layer.module, name) and (is_immutable(value) or not is_rebuilt):
                    Node.__setattr__(node, name, copier(value))
                elif name in contents(node) and name in vars(layer.module):
                    delattr(node, name)  # its new origin has the value
            for copy, array in values:
                copy.variable.set_value(array)
                copy.agreed = array
            for copy in flipped:
                copy.required_grad = copy.tensor.requires_grad
                set_trainable(copy.variable, copy.required_grad)
            changed = self._layers.values() if is_rebuilt else {layer for layer, _ in edits}
            self._remember(changed)
        return bool(values or flipped or edits)

    def _is_edited(self, copy: _Copy) -> bool:
        """A write of equal values counts too: the model may be an out-of-date `trainer.model`."""
        return copy.tensor._version > 0 or copy.differs()

    def flipped(self) -> list[_Copy]:
        """The parameters that have been frozen or unfrozen in torch."""
        with without_loading():
            found = [c for c in self._copies.values() if c.tensor.requires_grad != c.required_grad]
        return [copy for copy in found if isinstance(copy.variable, nnx.Param | Frozen)]

    def _edits(self, in_use: list[_Copy]) -> list[tuple[_Layer, str]]:
        """The attributes of the modules that have changed."""
        edits, known = [], dict[int, Any]()
        for layer in self._layers.values():
            old, new = layer.summary, self._summarize(_attributes(layer.module), known)
            edits += [(layer, name) for name in old | new if old.get(name) != new.get(name)]
        return edits

    def _rebuild(self, new: Iterable[nn.Module], edited: set[int]) -> None:
        """Converts the modules again, into the nodes and variables that they already have."""
        known = {key: value for key, value in self.converted().items() if key not in edited}
        first, modules = self._roots[0], [*map(self.module_of, self._roots), *new]
        builder = Builder(
            modules, first.make, first._origin.axis_name, first._origin.scratch, known
        )
        self._roots = tuple(builder.roots)
        self._layers = {
            id(node): _Layer(node, module, set(contents(node))) for module, node in builder.nodes
        }
        copies = {
            id(tensor): self._copies.get(id(tensor))
            or _Copy(variable, tensor, variable[...], tensor.requires_grad)
            for tensor, variable in builder.variables
        }
        self._keep(copies)

    # Comparing.

    def _remember(self, changed: Collection[_Layer]) -> None:
        known: dict[int, Any] = {}
        for layer in changed:
            for name in ("_parameters", "_buffers"):
                if type(table := vars(layer.module)[name]) is not LoadingTable:
                    vars(layer.module)[name] = LoadingTable(table)
            layer.summary = self._summarize(_attributes(layer.module), known)

    def _summarize(self, values: dict[str, Any], known: dict[int, Any]) -> Summary:
        """`known` spares walking a config that all layers share. Deferring changes no summary."""
        for value in (value for value in values.values() if id(value) not in known):
            is_empty = type(value) is collections.OrderedDict and not value  # no hooks
            tokens = () if is_empty else cast(tuple, fingerprint(value, self._identity))
            known[id(value)] = value, tuple(map(undeferred, tokens))
        return {name: known[id(value)][1] for name, value in values.items()}

    def _identity(self, value: object) -> object:
        """What stands for a layer or a weight, whose contents are compared elsewhere."""
        if isinstance(value, nn.Module | nnx.Module | nnx.Variable | Twin):
            return id(value)
        if not isinstance(value, torch.Tensor):
            return None
        if id(value) in self._copies:
            hooks = *(value._backward_hooks or ()), *(value._post_accumulate_grad_hooks or ())
            return id(value), tuple(value.shape), str(value.dtype), hooks, vars(value)
        return id(value) if id(value._base) in self._copies else None


def _held(layer: _Layer) -> dict[str, Any]:
    """What to copy from a node to its twin: its contents, its mode, and each edited attribute."""
    node, origin = layer.node, layer.node._origin
    names = (layer.names & vars(origin.module).keys()) | dict(origin.edits()).keys()
    edited = {name: origin.attribute(name) for name in names if _is_plain(origin.module, name)}
    return edited | contents(node) | {"training": node.training}


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {**vars(module), "__class__": type(module)}


def _is_plain(module: nn.Module, name: str) -> bool:
    """Whether a node can hold this attribute itself: it is set, and leads to no layer or tensor."""
    if name not in vars(module) or (name in MODULE_INTERNALS and name != "training"):
        return False
    kinds = torch.Tensor, nn.Module, types.MethodType, functools.partial, RemovableHandle
    leaves = reachable(vars(module)[name], lambda x: isinstance(x, kinds))
    return not any(isinstance(x, kinds) or getattr(x, "__closure__", None) for x in leaves)


def _blank(weight: Weight, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        tensor = torch.empty(weight.shape, dtype=weight.dtype, device=device)
    is_parameter = isinstance(weight.holder, nnx.Param | Frozen)
    return nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


def _placed(copy: _Copy) -> jax.Array:
    """The tensor's values. An array that JAX may move must stay so, or `jax.pmap` refuses it."""
    old = copy.variable.get_raw_value()
    return jax.device_put(
        to_numpy(copy.tensor, "A weight"), old.sharding if old.committed else None
    )
