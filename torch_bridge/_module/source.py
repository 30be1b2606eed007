"""The user's own torch module, as the twin of a model that is trained in JAX.

A torch optimizer trains the parameters that it was given, so `net` has to hold the trained weights:

    trainer.step(batch)         # the weights stay on the devices, and `net`'s tensors are deferred
    net.fc.weight.norm()        # this one tensor is copied
    net.fc.weight.data /= 2
    trainer.step(batch)         # only tensors that were looked at can differ, and are pushed first
"""

import itertools
import operator
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from flax import nnx
from torch import nn

from jaxsync.extend import Snapshot
from torch_bridge._module.twin import Twin
from torch_bridge._state import (
    MODULE_INTERNALS,
    OBSTACLE,
    FlatModel,
    Node,
    contents,
    without_loading,
)


class SourceTwin(Twin):
    """The modules that `roots` were converted from, which their owner goes on using."""

    def _source_of(self, node: Node) -> nn.Module | None:
        return node._origin.source() if node._origin.source else None

    def _source_tensor(self, node: Node, name: str) -> torch.Tensor | None:
        if id(node) in self._layers:
            return super()._source_tensor(node, name)
        if (parameter := node._origin.source_parameters.get(name)) is not None:
            return parameter()
        return getattr(self._source_of(node), "_buffers", {}).get(name)

    def _is_edited(self, copy: Any) -> bool:
        """By its values alone, since one host of several may load the weights that it has."""
        return copy.differs()

    def _edits(self, in_use: list[Any]) -> list[Any]:
        """Runs before each step, so it compares identities before any fingerprints."""
        are_same = all(self._identity(c.tensor) == self._identities[id(c.tensor)] for c in in_use)
        are_same &= _are_identical(self._entries(), self._old_entries)
        if are_same and not (self._snapshot.gap or self._snapshot.changed()):
            return []
        if not (edits := super()._edits(in_use)):
            self._look()
        return edits

    def _entries(self) -> list[object]:
        """The modules' classes, and the keys and values of their dicts, listed by C code alone."""
        dicts, chain = self._dicts, itertools.chain.from_iterable
        return [*map(type, self._modules), *chain(dicts), *chain(map(dict.values, dicts))]

    def _look(self) -> None:
        """Notes the present state, for `_edits` to compare with."""
        self._modules = [layer.module for layer in self._layers.values()]
        own = list(map(vars, self._modules))
        tables = [
            x
            for held in own
            for k, x in held.items()
            if k in MODULE_INTERNALS and isinstance(x, dict)
        ]
        tensors = [copy.tensor for copy in self._copies.values()]
        hooks = (
            hooks for x in tensors for hooks in (x._backward_hooks, x._post_accumulate_grad_hooks)
        )
        self._dicts: list[Any] = [*own, *tables, *filter(None, hooks), *map(vars, tensors)]
        self._old_entries = self._entries()
        self._identities = {key: self._identity(copy.tensor) for key, copy in self._copies.items()}
        listed = set(map(id, tables))
        self._snapshot = Snapshot(
            {str(id(x)): x for held in self._dicts for x in held.values()},
            is_leaf=lambda x: id(x) in listed or self._identity(x) is not None,
        )

    def _remember(self, changed: Collection[Any]) -> None:
        super()._remember(changed)
        for layer in changed:
            layer.node._origin.note_source(layer.module)
        if changed:
            self._look()


class TrainedTwin(SourceTwin):
    """The twin of those converted modules in a trainer's `model` that hold `trained` variables.

    Args:
        value_of: Gives the present value of one of the model's variables or arrays.
        refresh: Has the trainer take all edits, and bring `model` up to date.
    """

    def __init__(
        self,
        model: nnx.Module,
        trained: Iterable[nnx.Variable],
        value_of: Callable[[Any], Any],
        refresh: Callable[[], object],
    ) -> None:
        self._value_of, self.refresh = value_of, refresh  # type: ignore[assignment]
        nodes = [node for _, node in nnx.iter_modules(model) if isinstance(node, Node)]
        children = {id(child) for node in nodes for child in contents(node).values()}
        roots, wanted = [node for node in nodes if id(node) not in children], set(map(id, trained))
        super().__init__(
            *(x for x in roots if wanted & {id(w.holder) for w in FlatModel(x).weights})
        )
        with without_loading():
            if any(copy.tensor._backward_hooks for copy in self._copies.values()):
                self._rebuild((), set())
                self._remember(self._layers.values())

    def pull(self) -> None:
        super().pull()
        own = self.converted().values()
        self._configs = Snapshot(
            {str(id(x)): x for x in own if not isinstance(x, Node | nnx.Variable)}
        )

    def push(self, *new: nn.Module) -> bool:
        """Also true if a list or a config of the model was edited, so that the trainer pulls it."""
        return super().push(*new) or self._configs.changed() is not None

    def _remember(self, changed: Collection[Any]) -> None:
        super()._remember(changed)
        _trained.update((id(layer.node), self) for layer in changed)

    def _rebuild(self, new: Iterable[nn.Module], edited: set[int]) -> None:
        """A converted model refuses the gradient of a hooked parameter. A trainer runs the hook."""
        super()._rebuild(new, edited)
        for layer in self._layers.values():
            for name, blank in layer.node._origin.module._parameters.items():
                obstacle, tensor = getattr(blank, OBSTACLE, None), getattr(layer.module, name)
                if obstacle and not (obstacle.forbids_writes or tensor._post_accumulate_grad_hooks):
                    delattr(blank, OBSTACLE)


#: By the id of each node.
_trained: "weakref.WeakValueDictionary[int, TrainedTwin]" = weakref.WeakValueDictionary()


def twin_of(node: Node) -> Twin:
    """The user's module, up to date, if this node is part of a trainer's. Else a throwaway twin."""
    if (twin := _trained.get(id(node))) is not None:
        twin.refresh()
    return twin if twin is not None and id(node) in twin._layers else Twin(node)


def _are_identical(first: list[object], second: list[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
