import dataclasses
import types
from collections import OrderedDict, UserDict, defaultdict, namedtuple

import jax
import numpy as np
import pytest
import torch

from jaxsync._core.trees import flatten, reachable


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: object
    derived: object = dataclasses.field(init=False, default=0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    value: object


class AttributeDict(dict):
    def __init__(self, value):
        super().__init__(value=value)
        self.__dict__ = self


class Items(list):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda v: {"z": v, "a": [v, (v,)], 3: v},
        lambda v: OrderedDict(z=v, a=v),
        lambda v: defaultdict(list, z=v),
        lambda v: UserDict(z=v),
        lambda v: types.MappingProxyType({"z": v}),
        lambda v: types.SimpleNamespace(z=v),
        lambda v: torch.return_types.max([v, v]),
        lambda v: Items([v]),
        namedtuple("One", "value"),
        AttributeDict,
        Registered,
        Slotted,
    ],
)
def test_containers_come_back_as_they_were(make):
    leaves, _, structure = flatten(make(1))
    rebuilt = structure.unflatten(2 if leaf == 1 else leaf for leaf in leaves)
    assert type(rebuilt) is type(make(2))
    assert repr(rebuilt) == repr(make(2))
    assert {structure} == {flatten(rebuilt).structure}


def test_a_tree_that_doubles_at_each_level_is_refused_quickly():
    tree = np.ones(1)
    for _ in range(60):
        tree = [tree, tree]
    with pytest.raises(ValueError, match="more than 250,000 entries"):
        flatten(tree)


class Padded:
    def __init__(self, values, parent=None):
        self.values, self.parent = values, parent


def test_objects_are_opened_on_request_if_they_hold_arrays():
    settings = Padded(1.0)
    settings.parent = settings
    tree = [Padded(np.ones(2), settings)]
    assert flatten(tree).leaves == tree
    leaves, paths, structure = flatten(tree, objects=True)
    assert paths == ["input[0].values", "input[0].parent"] and leaves[1] is settings
    assert vars(structure.unflatten([3, 4])[0]) == {"values": 3, "parent": 4}


def test_reachable_takes_cycles_and_any_size():
    tree = [Padded(list(range(300_000)))]
    tree[0].parent = tree
    assert sum(1 for _ in reachable(tree)) == 300_000
