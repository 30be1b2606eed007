"""Finds the attributes, entries and variables in which a run may change something, by path."""

import ast
import contextlib
import functools
import itertools
import re
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from flax import nnx

from jaxsync._changes.plain import SCALARS
from jaxsync._core import is_array, package_of
from jaxsync._model import as_users_see
from jaxsync._watch import MISSING, Place, Snapshot, global_generators, is_generator

#: Longer ones hold data. They are compared as a whole, and their items are not opened.
MAX_ITEMS, MAX_KEYS = 128, 1000

#: Their objects change all the time, and have no say in a result.
_UNRELATED = {
    "concurrent",
    "logging",
    "multiprocessing",
    "os",
    "pandas",
    "queue",
    "threading",
    "unittest",
}
#: What a DataLoader notes for itself.
_BOOKKEEPING = re.compile(r"\._iterator\b|\._IterableDataset_len_called")
_LAST_STEP = re.compile(r"(.+?)(?:\.(\w+)|\[('[^']*'|[^\[\]]+)\])")


class Slot(NamedTuple):
    """Where a path leads. The attribute or entry need not exist yet."""

    holder: Any
    key: Any
    value: Any
    place: Place | None = None

    def assign(self, value: object) -> None:
        holder, key = self.holder, self.key
        if isinstance(holder, nnx.Pytree):  # which keeps track of its attributes
            delattr(holder, key) if value is MISSING else setattr(holder, key, value)
        elif self.place:
            self.place.assign(value)
        elif isinstance(holder, dict | list):
            holder[key] = value
        else:
            object.__setattr__(holder, key, value)


def slots_in(
    roots: Mapping[str, object], is_skipped: Callable[[Any], bool] = lambda _: False
) -> dict[str, Slot]:
    """An object's contents are named after the first root that reaches it."""
    unopened: dict[int, dict[str, object]] = {}

    def is_leaf(value: object) -> bool:
        if type(value) in weakref.ProxyTypes or is_skipped(value) or is_closed(value):
            return True
        if (shown := _shown_attributes(value)) is not None:
            unopened[id(value)] = shown
        return shown is not None

    snapshot, done = Snapshot({}, is_leaf=is_leaf, follows_code=True), 0
    slots: dict[str, Slot] = {}
    owners: dict[int, object] = {}
    for name, root in roots.items():
        snapshot.add("", types.SimpleNamespace(**{name: root}))
        for place in itertools.islice(snapshot.places(), done, None):  # which grow meanwhile
            holder, path, done = owners.get(id(place.holder), place.holder), place.path, done + 1
            if id(place.value) in unopened:
                view = types.SimpleNamespace(**unopened.pop(id(place.value)))
                owners[id(view)] = place.value
                snapshot.add(path, view)
            if not (_BOOKKEEPING.search(path) or type(place.value) in weakref.ProxyTypes):
                slot = Slot(
                    holder, place.key, place.value, place if holder is place.holder else None
                )
                slots.setdefault(path[1:] + " of the class" * issubclass(type(holder), type), slot)
    return slots


def generators_in(slots: Mapping[str, Slot]) -> dict[str, Any]:
    """The global random generators, and those in the slots."""
    found = global_generators()
    others = {path: slot.value for path, slot in slots.items() if is_generator(slot.value)}
    return found | {path: x for path, x in others.items() if x not in found.values()}


def follow(path: str, slots: Mapping[str, Slot], replaced: Mapping[str, object]) -> Slot | None:
    """The slot at `path`, now that the objects at some paths have been `replaced`."""
    step, known = _LAST_STEP.fullmatch(path), slots.get(path)
    if not step or not (parent := follow(step[1], slots, replaced)):
        return known
    holder, key = replaced.get(step[1], parent.value), step[2]
    if holder is MISSING or (known and holder is parent.value and known.holder is holder):
        return known
    with contextlib.suppress(ValueError, SyntaxError, TypeError, IndexError):
        key = key or ast.literal_eval(step[3])
        if isinstance(holder, dict):
            return Slot(holder, key, holder.get(key, MISSING))
        if isinstance(holder, list | tuple):
            return Slot(holder, int(key), holder[int(key)])
        return Slot(holder, key, getattr(holder, key, MISSING))
    return known


@functools.cache
def is_third_party(module: str) -> bool:
    """Whether a module belongs to an installed package."""
    return "-packages" in str(getattr(sys.modules.get(module), "__file__", None))


def is_closed(value: Any) -> bool:
    """Whether it is compared as a whole, or not at all."""
    kind = type(value)
    if issubclass(kind, dict):
        return len(value) > MAX_KEYS
    if issubclass(kind, list | tuple):
        return len(value) > MAX_ITEMS or SCALARS.issuperset(map(type, value))
    if issubclass(kind, type) or (kind is types.FunctionType and not value.__closure__):
        return is_third_party(str(value.__module__))  # whose globals are the package's own business
    if issubclass(kind, types.ModuleType):
        return True  # the globals that code names are found all the same
    is_unrelated = package_of(kind.__module__) in _UNRELATED or hasattr(kind, "cache_info")
    is_loading = any(base.__name__ == "_BaseDataLoaderIter" for base in kind.__mro__)
    is_whole = issubclass(kind, set | deque) or is_array(value) or is_generator(value)
    return is_unrelated or is_loading or is_whole


def _shown_attributes(value: Any) -> dict[str, Any] | None:
    """Of the few kinds of object that hold more than matters. None for the others."""
    kind = type(value)
    if issubclass(kind, nnx.Variable):
        return {"_raw_value": value.get_raw_value()}
    if issubclass(kind, nnx.Pytree):
        # The class leads to the globals that its methods read.
        its_class, held = as_users_see(value)
        return held | {"__type__": its_class}
    if package_of(kind.__module__) in ("jaxsync", "torch_bridge", "tqdm"):
        own = getattr(value, "__dict__", {})
        return {name: own[name] for name in ("__wrapped__", "iterable") if name in own}
    return None
