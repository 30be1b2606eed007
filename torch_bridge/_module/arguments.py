"""Repeats on the caller's arguments what torch code has done to its own.

    def forward(self, x, features):
        features.append(self.layer(x))

The code gets a copy of `features`, with tensors in place of arrays. After the run, the edit says:
the object at the path of `features` holds what it held, and then a result of the graph.
"""

import types
from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from flax import nnx

from jaxsync.extend import is_array, is_immutable, is_stand_in
from torch_bridge._graph import Traced

_NOT_OPENED = torch.nn.Module, nnx.Pytree, nnx.Variable, types.MethodType
#: An entry's key or an attribute's name, and whether it is the latter.
Step = tuple[Hashable, bool]


class _Argument:
    """Stands for the caller's own object at the end of these steps from `(args, kwargs)`."""

    __slots__ = ("steps",)

    def __init__(self, *steps: Step) -> None:
        self.steps = steps

    def find(self, value: Any) -> Any:
        for key, is_attribute in self.steps:
            value = getattr(value, str(key)) if is_attribute else value[key]
        return value


class Edit(NamedTuple):
    target: _Argument
    #: All that it holds now.
    contents: dict[Step, object]


class GivenArguments:
    """Notes what every list, dict and object in `(args, kwargs)` holds before the code runs."""

    def __init__(self, arguments: object) -> None:
        self._known: dict[int, tuple[Any, _Argument, dict[Step, Any], object]] = {}
        pending = deque([(arguments, _Argument())])
        while pending:
            value, where = pending.popleft()
            if id(value) not in self._known and not (is_stand_in(value) or is_immutable(value)):
                self._known[id(value)] = value, where, _contents(value), _version(value)
                held = self._known[id(value)][2].items()
                pending += [(x, _Argument(*where.steps, step)) for step, x in held]

    def edits(self) -> list[Edit]:
        """A tensor that was changed in place counts as a new one."""
        old = {key: x[1] for key, x in self._known.items() if _version(x[0]) is x[3]}
        edits = []
        for value, where, before, _ in self._known.values():
            now = _contents(value)
            is_same = list(now) == list(before) and all(
                x is before[step] and (id(x) in old or not isinstance(x, Traced))
                for step, x in now.items()
            )
            if not (is_same or isinstance(value, tuple)):
                edits.append(Edit(where, {step: old.get(id(x), x) for step, x in now.items()}))
        return edits


def apply_edits(edits: list[Edit], arguments: object) -> None:
    """All paths are followed first, since an edit may move what another refers to."""

    def found(value: Any) -> Any:
        return value.find(arguments) if type(value) is _Argument else value

    for target, contents in [(found(x), {k: found(v) for k, v in new.items()}) for x, new in edits]:
        for key, is_attribute in _contents(target).keys() - contents.keys():
            if is_attribute:
                object.__delattr__(target, str(key))
        if isinstance(target, list | deque | dict):
            target.clear()
        for (key, is_attribute), value in contents.items():
            if is_attribute:
                object.__setattr__(target, str(key), value)
            elif isinstance(target, dict):
                target[key] = value
            else:
                target.append(value)


def _contents(value: Any) -> dict[Step, Any]:
    if is_array(value) or isinstance(value, _NOT_OPENED):
        return {}
    entries = enumerate(value) if isinstance(value, list | tuple | deque) else ()
    entries = dict.items(value) if isinstance(value, dict) else entries  # type: ignore[assignment]
    names = *getattr(value, "__dict__", ()), *getattr(value, "__dataclass_fields__", ())
    attributes = {(name, True): getattr(value, name, None) for name in names}
    return {(key, False): x for key, x in entries} | attributes


def _version(value: object) -> object:
    return value.cell.read() if isinstance(value, Traced) else None
