"""The user's own torch module, as the twin of the model that a trainer trains.

A torch optimizer trains the parameters that it was given, so `net` has to hold the trained weights.
They stay on the trainer's devices, and each is copied when the user next looks at it. Whatever the
user then does to `net` is pushed to the trainer before its next step.
"""

import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from flax import nnx
from torch import nn

from jaxsync.extend import Snapshot
from torch_bridge._module.twin import Twin
from torch_bridge._state import FlatModel, Node, contents

#: By the id of each node.
_twins: "weakref.WeakValueDictionary[int, SourceTwin]" = weakref.WeakValueDictionary()


def twin_of(node: Node) -> Twin:
    """The user's module if this node is a trainer's, up to date. Else a throwaway twin."""
    if (twin := _twins.get(id(node))) is not None:
        twin.refresh()
    return twin if twin is not None and id(node) in twin._layers else Twin(node)


class SourceTwin(Twin):
    """The twin of those converted modules in `model` that hold `trained` variables.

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
            *(
                root
                for root in roots
                if any(id(w.holder) in wanted for w in FlatModel(root).weights)
            )
        )

    def _source_of(self, node: Node) -> nn.Module | None:
        return node._origin.source and node._origin.source()

    def _source_tensor(self, node: Node, name: str) -> torch.Tensor | None:
        if id(node) in self._layers:
            return super()._source_tensor(node, name)
        if (parameter := node._origin.source_parameters.get(name)) is not None:
            return parameter()
        return getattr(self._source_of(node), "_buffers", {}).get(name)

    def _edits(self, in_use: list[Any]) -> list[Any]:
        """This runs before each step, where a snapshot is far quicker than the fingerprints."""
        are_same = all(self._identity(c.tensor) == self._identities[id(c.tensor)] for c in in_use)
        if are_same and not (self._snapshot.gap or self._snapshot.changed()):
            return []
        if not (edits := super()._edits(in_use)):
            self._snapshot.accept()
        return edits

    def _remember(self, changed: Collection[Any]) -> None:
        if not changed:
            return
        super()._remember(changed)
        self._identities = {key: self._identity(copy.tensor) for key, copy in self._copies.items()}
        self._snapshot = Snapshot(
            {"net": ([layer.module for layer in self._layers.values()], self._identities)},
            is_leaf=lambda x: isinstance(x, torch.Tensor) and self._identity(x) is not None,
        )
        for key, layer in self._layers.items():
            _twins[key] = self
            layer.node._origin.note_source(layer.module)
