"""What running a module did to its own attributes."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from flax import nnx

from torch_bridge._base import CaptureError
from torch_bridge._state.copying import fingerprint
from torch_bridge._state.node import Node, join
from torch_bridge._state.replica import FlatModel, Replica
from torch_bridge._state.variables import Frozen, Param

Snapshot = list[dict[str, Hashable]]


class Change(NamedTuple):
    """An attribute's new value. `node` is a position in the `FlatModel`."""

    node: int
    name: str
    value: Any


def snapshot(replica: Replica) -> Snapshot:
    return [{name: fingerprint(x) for name, x in held.items()} for held in replica.attributes()]


def changes_since(before: Snapshot, replica: Replica) -> Iterator[Change]:
    attributes, after = replica.attributes(), snapshot(replica)
    for number, held in enumerate(attributes):
        for name, value in held.items():
            if before[number].get(name) != after[number][name]:
                yield Change(number, name, value)


def path_of(change: Change, flat: FlatModel) -> str:
    return join(flat.full_path(change.node), change.name)


def check_same_submodules(replica: Replica) -> None:
    flat = replica.flat
    numbers = {id(node): number for number, node in enumerate(flat.nodes)}
    for number, (module, held) in enumerate(zip(replica.modules, flat.contents, strict=True)):
        before = {
            name: replica.modules[numbers[id(child)]]
            for name, child in held.items()
            if isinstance(child, Node)
        }
        for name in {*before, *module._modules}:
            if before.get(name) is not module._modules.get(name):
                path = path_of(Change(number, name, None), flat)
                raise CaptureError(
                    f"The call replaces the submodule `{path}`. "
                    "Do that before `convert`, or assign a torch module to the converted one."
                )


def changed_trainability(replica: Replica) -> list[int]:
    """The positions of the parameters whose `requires_grad` has flipped."""
    pairs = enumerate(zip(replica.flat.weights, replica.tensors, strict=True))
    return [
        position
        for position, (weight, tensor) in pairs
        if isinstance(weight.holder, nnx.Param | Frozen)
        and tensor.requires_grad != weight.is_trained
    ]


def flip_trainability(flat: FlatModel, positions: list[int]) -> None:
    flipped = {}
    for position in positions:
        weight = flat.weights[position]
        kind = Frozen if isinstance(weight.holder, nnx.Param) else Param
        flipped[position] = kind(weight.array)
    for node, held in zip(flat.nodes, flat.positions, strict=True):
        for name, position in held.items():
            if position in flipped:
                setattr(node, name, flipped[position])
