"""Shallow snapshots of Python objects, to see what a trial run changed and to undo it."""

import random
import types
from collections import OrderedDict, deque
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from torch_bridge._state import fingerprint, is_immutable

MISSING = object()
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


class Binding:
    """One name among a Python module's globals or a class's attributes."""

    def __init__(self, owner: dict[str, object] | type, name: str) -> None:
        self.owner, self.name = owner, name
        self.key: Hashable = id(owner), name

    def get(self) -> object:
        names: Mapping[str, object] = (
            self.owner if isinstance(self.owner, dict) else vars(self.owner)
        )
        return names.get(self.name, MISSING)

    def set(self, value: object) -> None:
        if isinstance(self.owner, dict) and value is MISSING:
            del self.owner[self.name]
        elif isinstance(self.owner, dict):
            self.owner[self.name] = value
        elif value is MISSING:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, value)


class SlotOf(NamedTuple):
    """An attribute in `__slots__`."""

    holder: object
    member: types.MemberDescriptorType

    def get(self) -> object:
        return getattr(self.holder, self.member.__name__, MISSING)

    def set(self, value: object) -> None:
        if value is MISSING:
            self.member.__delete__(self.holder)
        else:
            self.member.__set__(self.holder, value)


class Entry(NamedTuple):
    """A mutable object, what it held, and the name under which it was reached."""

    target: Any
    before: list[Any]
    name: str


class Journal:
    def __init__(self) -> None:
        self._entries: dict[int, Entry] = {}
        #: Given to the objects that are noted from now on.
        self.name = ""

    def note(self, target: object) -> None:
        if id(target) not in self._entries:
            self._entries[id(target)] = Entry(target, _contents(target), self.name)

    def __contains__(self, target: object) -> bool:
        return id(target) in self._entries

    def changes(self) -> list[Entry]:
        return [entry for entry in self._entries.values() if _has_changed(entry)]

    def again(self) -> "Journal":
        """A journal of the same objects, as they are now."""
        journal = Journal()
        for entry in self._entries.values():
            journal.name = entry.name
            journal.note(entry.target)
        return journal

    def undo(self) -> None:
        for entry in self.changes():
            _restore(entry.target, entry.before)


def is_same(a: object, b: object) -> bool:
    return a is b or (is_immutable(a) and is_immutable(b) and fingerprint(a) == fingerprint(b))


def as_dict(entry: Entry) -> dict[str, object]:
    """What a dictionary held."""
    return dict(zip(entry.before[::2], entry.before[1::2], strict=True))


def _has_changed(entry: Entry) -> bool:
    now = _contents(entry.target)
    if isinstance(entry.target, (np.ndarray, *GENERATORS)):
        return fingerprint(now) != fingerprint(entry.before)
    return len(now) != len(entry.before) or not all(map(is_same, now, entry.before))


def _contents(target: Any) -> list[Any]:
    if isinstance(target, dict):
        return [part for item in list(target.items()) for part in item]
    if isinstance(target, Binding | SlotOf):
        return [target.get()]
    if isinstance(target, types.CellType):
        return [cell_contents(target)]
    if isinstance(target, np.ndarray):
        return [target.copy()]
    if isinstance(target, np.random.Generator):
        return [target.bit_generator.state]
    if isinstance(target, np.random.RandomState):
        return [target.get_state(legacy=False)]
    if isinstance(target, random.Random):
        return [] if isinstance(target, random.SystemRandom) else [target.getstate()]
    return list(target)


def cell_contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return MISSING


def _restore(target: Any, before: list[Any]) -> None:
    if isinstance(target, dict):
        base: Any = OrderedDict if isinstance(target, OrderedDict) else dict
        base.clear(target)
        for key, value in zip(before[::2], before[1::2], strict=True):
            base.__setitem__(target, key, value)
    elif isinstance(target, Binding | SlotOf):
        target.set(before[0])
    elif isinstance(target, types.CellType) and before[0] is MISSING:
        del target.cell_contents
    elif isinstance(target, types.CellType):
        target.cell_contents = before[0]
    elif isinstance(target, np.ndarray):
        target[...] = before[0]
    elif isinstance(target, np.random.Generator):
        target.bit_generator.state = before[0]
    elif isinstance(target, np.random.RandomState):
        target.set_state(before[0])
    elif isinstance(target, random.Random):
        target.setstate(before[0])
    elif isinstance(target, set):
        target.clear()
        target.update(before)
    elif isinstance(target, list | deque | bytearray):
        target.clear()
        target.extend(before)
