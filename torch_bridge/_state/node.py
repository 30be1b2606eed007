"""What a converted module stores: its weights, its mode, and where it came from."""

import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
import torch
from flax import nnx
from torch.nn.modules.batchnorm import _BatchNorm

from jaxsync.extend import LRU, is_immutable
from torch_bridge._base import leaves_in, to_jax
from torch_bridge._state.copying import Copier, fingerprint
from torch_bridge._state.variables import Frozen, set_trainable

MODULE_INTERNALS = {*vars(torch.nn.Module()), "_compiled_call_impl"}
_BOXED = "_boxed_"
_MODES = ("deterministic", "use_running_average")
_OWN = {"_origin", "_rngs", *_MODES}


class Origin:
    """A torch module without its weights, and the graphs that have been captured from it.

    Flax treats it as a constant. A deep copy shares the module and the graphs, but has mutable
    attributes, such as a config, of its own.
    """

    watched_attributes = ("module", "own_attributes")

    def __init__(
        self, module: torch.nn.Module, path: str, axis_name: str | None, scratch: frozenset[str]
    ) -> None:
        self.module, self.path, self.axis_name, self.scratch = module, path, axis_name, scratch
        #: The attribute through which Flax switches such a layer to eval mode.
        self.mode_name = _MODES[isinstance(module, _BatchNorm)]
        #: The fingerprints that the attributes which can be edited in place had at first.
        self._unedited = {
            name: fingerprint(value)
            for name, value in vars(module).items()
            if name not in MODULE_INTERNALS and is_editable(value)
        }
        #: In a deep copy, the mutable attributes that stand in for the module's.
        self.own_attributes: dict[str, object] = {}
        #: The same object in all deep copies.
        self.lineage = object()
        self.captures = LRU[Hashable, Any](64)
        #: The module and the parameters that it was converted from, which a torch optimizer trains.
        self.source: weakref.ref[torch.nn.Module] | None = None
        self.source_parameters: dict[str, weakref.ref[torch.Tensor]] = {}
        #: Torch weights that were assigned since its last capture, with digests of their values.
        self.just_assigned: dict[int, tuple[weakref.ref[Any], Hashable]] = {}
        #: The modules of this node's earlier origins, to which its parents may still refer.
        self.earlier: tuple[torch.nn.Module, ...] = ()
        #: What its node's mutable attributes held when Flax last took the node apart.
        self.version: object = []
        #: And which of its parameters were frozen then.
        self.frozen: set[str] = set()

    def note_source(self, source: torch.nn.Module) -> None:
        parameters = ((name, x) for name, x in source._parameters.items() if x is not None)
        self.source = weakref.ref(source)
        self.source_parameters = {name: weakref.ref(x) for name, x in parameters}

    def renewed(self, module: torch.nn.Module) -> "Origin":
        """For the same node, whose module has changed in more than its plain attributes."""
        made = Origin(module, self.path, self.axis_name, self.scratch)
        made.source, made.source_parameters = self.source, self.source_parameters
        made.just_assigned = self.just_assigned
        made.earlier = (*self.earlier, self.module) if self.path else ()
        return made

    def attribute(self, name: str) -> object:
        return self.own_attributes.get(name, vars(self.module)[name])

    def edits(
        self, summarize: Callable[[object], Hashable] = fingerprint
    ) -> list[tuple[str, Hashable]]:
        """The attributes that have been changed in place, with their fingerprints."""
        now = [(name, summarize(self.attribute(name))) for name in self._unedited]
        return [(name, found) for name, found in now if found != self._unedited[name]]

    def __eq__(self, other: object) -> bool:
        """Copies are equal until one is edited, so that they share compiled programs."""
        if not isinstance(other, Origin) or self.lineage is not other.lineage:
            return False
        is_alike = (self.version, self.frozen) == (other.version, other.frozen)
        return self is other or (is_alike and not (self.edits() or other.edits()))

    def __hash__(self) -> int:
        return hash(self.lineage)

    def __deepcopy__(self, memo: dict[int, object]) -> "Origin":
        if not self._unedited:
            return self
        # One copier for the whole model, whose layers may share an attribute.
        copier = memo.setdefault(id(Origin), _PlainValueCopier(lambda tensor: tensor))
        own = {name: copier(self.attribute(name)) for name in self._unedited}  # type: ignore[operator]
        return self.replaced(own_attributes=own)

    def replaced(self, **changes: object) -> "Origin":
        made = object.__new__(Origin)
        vars(made).update(vars(self), **changes)
        return made

    def __reduce__(self) -> tuple[object, ...]:
        state = {"own_attributes": self.own_attributes, "earlier": self.earlier}
        return Origin, (self.module, self.path, self.axis_name, self.scratch), state

    def __repr__(self) -> str:
        return f"Origin({type(self.module).__name__}, {self.path!r})"


class _PlainValueCopier(Copier):
    def _module(self, module: torch.nn.Module) -> torch.nn.Module:
        return module


def is_editable(value: object) -> bool:
    """Whether this is a plain value, such as a list or a config, that can be changed in place."""
    if is_immutable(value) or isinstance(value, types.MethodType | functools.partial):
        return False
    return not any(isinstance(x, torch.Tensor | torch.nn.Module) for x in leaves_in(value))


class Boxed:
    """Makes a list or any other mutable value fit for a graph definition, which is hashed."""

    watched_attributes = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Boxed) and fingerprint(self.value) == fingerprint(other.value)

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __repr__(self) -> str:
        return repr(self.value)


class Node(nnx.Module):
    """Holds submodules, variables, and the plain attributes assigned since the conversion."""

    def __init__(self, origin: Origin, contents: dict[str, object]) -> None:
        nnx.Module.__setattr__(self, "_origin", origin)
        nnx.Module.__setattr__(self, origin.mode_name, not origin.module.training)
        for name, value in contents.items():
            self._put(name, value)
        origin.frozen = self._frozen()

    @classmethod
    def make(cls, origin: Origin, contents: dict[str, object]) -> "Node":
        """A node of the class that suits this origin."""
        return cls(origin, contents)

    @property
    def training(self) -> bool:
        return not vars(self)[self._origin.mode_name]

    @training.setter
    def training(self, mode: bool) -> None:
        nnx.Module.__setattr__(self, self._origin.mode_name, not mode)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "training":
            object.__setattr__(self, name, value)
        elif name in _OWN or name.startswith(("_pytree__", "__", _BOXED)):
            nnx.Module.__setattr__(self, name, value)
        else:
            self._put(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(_BOXED + name if _BOXED + name in vars(self) else name)

    # `jit` compares a module with the one in its cache, which holds the very same lists.
    # So an edit of one of those has to give the node another origin, before it is taken apart.

    def _versioned(self) -> Any:
        origin, own = self._origin, vars(self)
        boxed = [(k, fingerprint(own[k].value)) for k in sorted(own) if k.startswith(_BOXED)]
        version, frozen = origin.edits() + boxed, self._frozen()
        if (version, frozen) != (origin.version, origin.frozen):
            own["_origin"] = origin.replaced(version=version, frozen=frozen)
        return super()

    def _frozen(self) -> set[str]:
        return {name for name, x in vars(self).items() if type(x) is Frozen}

    def _graph_node_flatten(self) -> Any:
        return self._versioned()._graph_node_flatten()

    def _pytree__flatten(self) -> Any:
        return self._versioned()._pytree__flatten()

    def _pytree__flatten_with_paths(self) -> Any:
        return self._versioned()._pytree__flatten_with_paths()

    # After a transformation, Flax rebuilds a module from the graph definition in its cache, which
    # may be an equal copy's. These two steps of that keep the module's own mutable values.
    # Flax brings back a variable's value but not its class, so the origin says what was frozen.

    def _graph_node_clear(self) -> None:
        own = {name: x for name, x in vars(self).items() if isinstance(x, Origin | Boxed)}
        super()._graph_node_clear()
        vars(self)["__before"] = own

    def _graph_node_init(self, attributes: Iterable[tuple[str | int, object]]) -> None:
        own = vars(self).pop("__before", {})
        super()._graph_node_init(
            (name, own[name] if name in own and own[name] == x else x) for name, x in attributes
        )
        rebuilt_in_grad_mode[self] = torch.is_grad_enabled()
        for name in own["_origin"].frozen ^ self._origin.frozen if own else ():
            if isinstance(variable := vars(self).get(name), nnx.Param | Frozen):
                set_trainable(variable, name not in self._origin.frozen)

    def _renew(self, origin: Origin, held: dict[str, object]) -> None:
        """Takes another origin, with these weights and submodules. Plain attributes stay."""
        plain = vars(origin.module).keys() - MODULE_INTERNALS
        for name in contents(self).keys() - held.keys() - plain:
            delattr(self, name)
        self._origin = origin
        for name, value in held.items():
            if vars(self).get(name) is not value:
                self._put(name, value)

    def __foreign_module__(self) -> tuple[type, dict[str, object]]:
        """See `jaxsync.extend.ForeignNode`."""
        origin = self._origin
        editable = {name: origin.attribute(name) for name in origin._unedited}
        return type(origin.module), editable | self._assigned() | {"_origin": None}

    def _assigned(self) -> dict[str, object]:
        """All that the node holds itself, by the torch module's names."""
        held = {
            name: x for name, x in vars(self).items() if not name.startswith(("_pytree__", _BOXED))
        }
        boxed = {name: x.value for name, x in vars(self).items() if isinstance(x, Boxed)}
        return {name.removeprefix(_BOXED): x for name, x in boxed.items()} | held

    def _put(self, name: str, value: Any) -> None:
        if isinstance(value, dataclasses.Field):  # `nnx.data` or `nnx.static`
            value = value.metadata["nnx_value"]
        if isinstance(value, torch.Tensor | np.ndarray):
            value = to_jax(value, f"`{name}`")
        if isinstance(value, jax.Array) and isinstance(old := vars(self).get(name), nnx.Variable):
            old.set_value(value)
            return
        self._check_valid_context(lambda: f"Cannot set `{name}` inside this transformation.")
        if name in vars(self) or _BOXED + name in vars(self):
            delattr(self, name)
        if isinstance(value, Node | nnx.Variable | nnx.RngStream | jax.Array) or is_immutable(
            value
        ):
            nnx.Module.__setattr__(self, name, value)
        else:
            boxed = value if isinstance(value, Boxed) else Boxed(value)
            nnx.Module.__setattr__(self, _BOXED + name, boxed)


#: Torch's grad mode when a transformation last rebuilt each node.
rebuilt_in_grad_mode = weakref.WeakKeyDictionary[Node, bool]()


def contents(node: Node) -> dict[str, Any]:
    """What the node holds for its torch module, by the module's names and in its order."""
    held = {
        name: x for name, x in node._assigned().items() if name not in _OWN and name[:2] != "__"
    }
    module = node._origin.module
    known = (*module._parameters, *module._buffers, *module._modules)
    ordered = {name: held.pop(name) for name in known if name in held}
    return ordered | dict(sorted(held.items(), key=lambda item: (len(item[0]), item[0])))


def walk(*roots: Node) -> Iterator[tuple[str, Node, dict[str, Any]]]:
    """Each node once, parents first, with its torch path from its root and its contents."""
    seen: set[int] = set()
    pending = [("", root) for root in reversed(roots)]
    while pending:
        path, node = pending.pop()
        if id(node) not in seen:
            seen.add(id(node))
            held = contents(node)
            yield path, node, held
            children = [(join(path, key), x) for key, x in held.items() if isinstance(x, Node)]
            pending += reversed(children)


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name
