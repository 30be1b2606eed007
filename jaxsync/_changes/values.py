"""Notices which values have changed under some objects, stores them, and puts them back."""

import copy
import enum
import io
import itertools
import operator
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from flax import nnx

from jaxsync._changes.orders import in_order, is_reordering, order_of
from jaxsync._changes.plain import (
    MAX_SIZE,
    SCALARS,
    Stored,
    decode,
    encode,
    has_values,
    refuse,
    to_numpy,
)
from jaxsync._changes.reach import Slot, follow, is_closed, slots_in
from jaxsync._core import is_tensor, package_of
from jaxsync._watch import MISSING, is_generator, is_immutable, is_same

#: How many values of NumPy's and torch's arrays are copied in all. Of the others, a sample is kept.
MAX_COPIED = 2**24
_SAMPLED = 251  # a prime, so that the stride seldom falls in step with the rows
_NOT_COPIED = object()
_COUNTABLE = {itertools.count, type(iter([])), type(iter(())), type(iter(range(0)))}


class ResumeWarning(UserWarning):
    """A resumed run will differ from one that was never interrupted. The message says in what."""


class Change(enum.IntFlag):
    """All that has happened at one path."""

    REORDERED = enum.auto()
    GROWN = enum.auto()  # as a cache or a log does, or a file that is opened on first use
    ALTERED = enum.auto()  # in any other way
    ASSIGNED = enum.auto()  # beside one of those: another object is there now


Changes: TypeAlias = dict[str, int]


def merged(old: Changes, new: Changes) -> Changes:
    return old | {path: old.get(path, 0) | change for path, change in new.items()}


def lost_in(stored: Mapping[str, Stored]) -> list[str]:
    """The paths whose values could only be described, and iterators, which never go back."""
    return [path for path, (form, *_) in stored.items() if form in ("object", "iterator")]


class _Copy(NamedTuple):
    #: The value as it was. Of an array that is too large, `_NOT_COPIED`.
    value: Any
    #: The checksum of a sample of an array, or how far an iterator has come.
    sample: float | None = None


class Values:
    """What some objects hold at one moment, by paths such as `loader.sampler.order`.

    Args:
        roots: Objects, by the names that their paths start with.
        is_skipped: Whether an object is saved in another way. It is then not opened.

    Examples:
        >>> config = {"beta": 1.0, "order": [0, 1, 2]}
        >>> before = Values({"config": config})
        >>> config["beta"] *= 2
        >>> config["order"].reverse()
        >>> after = Values({"config": config})
        >>> stored = after.store(after.changes_since(before))
        >>> fresh = {"beta": 1.0, "order": [1, 0, 2]}
        >>> Values({"config": fresh}).restore(stored), fresh
        ([], {'beta': 2.0, 'order': [2, 1, 0]})
    """

    def __init__(
        self, roots: Mapping[str, object], is_skipped: Callable[[Any], bool] = lambda _: False
    ) -> None:
        self.slots, self._is_skipped = slots_in(roots, is_skipped), is_skipped
        self._opened = {id(slot.holder) for slot in self.slots.values()}
        self._room, self._copies = MAX_COPIED, dict[int, _Copy]()
        self._first_paths: dict[int, str] = {}
        for path, slot in self.slots.items():
            if self._first_paths.setdefault(id(slot.value), path) == path:
                self._copies[id(slot.value)] = self._copy(slot.value)

    def changes_since(self, old: "Values") -> Changes:
        # By holder where there is one, since an object's path may change.
        by_holder = {(id(slot.holder), slot.key): slot for slot in old.slots.values()}
        changes: Changes = {}
        covered: tuple[str, ...] = ()  # the objects that are stored as a whole
        for path, slot in self.slots.items():
            was = by_holder.get((id(slot.holder), slot.key)) or old.slots.get(path)
            before = was.value if was else MISSING
            if path.startswith(covered) or not (change := self._change(slot, before, old)):
                continue
            changes[path] = change
            if id(slot.value) in self._opened and not self._is_copied(slot.value, before, change):
                covered += (f"{path}.", f"{path}[")
        present = {(id(slot.holder), slot.key) for slot in self.slots.values()}
        for path in old.slots.keys() - self.slots.keys():
            holder, key, *_ = old.slots[path]
            is_kept = id(holder) in self._first_paths and not isinstance(holder, list)
            if is_kept and (id(holder), key) not in present and not is_closed(holder):
                changes[path] = Change.ALTERED | Change.ASSIGNED  # it was deleted
        return changes

    def store(self, changes: Changes, named: Mapping[str, object] = {}) -> dict[str, Stored]:
        """The values at those paths, each with whether it goes back in place.

        Args:
            named: Objects that a resumed script has too, such as its functions. Where one was
                assigned, its name is stored.
        """
        names = {id(value): path for path, value in reversed(list(named.items()))}

        def by_name(value: object) -> Stored:
            return ["named", names[id(value)]] if id(value) in names else refuse(value)

        stored = {path: self._stored(path, change, by_name) for path, change in changes.items()}
        if any(hasattr(self.slots[path].value, "shape") for path in lost_in(stored)):
            # Labels must not be put back without the images that they were shuffled with.
            stored |= {p: ["object", "another order"] for p in stored if stored[p][0] == "order"}
        return {path: [*x, not changes[path] & Change.ASSIGNED] for path, x in stored.items()}

    def restore(self, stored: Mapping[str, Stored], named: Mapping[str, object] = {}) -> list[str]:
        """Undoes `store`, in any process. Returns the paths at which that was not possible."""
        replaced: dict[str, object] = {}
        ordered = [path for path, (form, *_) in stored.items() if form == "order"]
        try:
            ready = {path: in_order(self.slots[path].value, *stored[path][1]) for path in ordered}
        except (TypeError, KeyError):
            return ordered  # all or none, since images and labels may have been shuffled together
        failed = []
        for path in sorted(stored, key=lambda p: (stored[p][0] == "same", len(p))):  # holders first
            try:
                slot = follow(path, self.slots, replaced) or refuse(path)
                form, source, _ = stored[path]
                if form == "same":
                    ready[path] = replaced.get(source, self.slots[source].value)
                value = ready[path] if path in ready else _revived(stored[path], slot, named)
                if value is not slot.value and not (stored[path][2] and _refill(slot.value, value)):
                    slot.assign(value)
                    replaced[path] = value
            except (TypeError, KeyError, ValueError, AttributeError, StopIteration):
                failed.append(path)
        return failed

    def _copy(self, value: Any) -> _Copy:
        if isinstance(value, nnx.Variable):
            return _Copy(type(value))  # which changes in place when torch code freezes it
        if is_immutable(value) or self._is_skipped(value) or isinstance(value, jax.Array):
            return _Copy(value)
        if type(value) in _COUNTABLE:
            return _Copy(value, _progress(value))
        if has_values(value):
            size = int(np.prod(value.shape))
            spaced = np.linspace(0, size - 1, min(size, _SAMPLED), dtype=np.int64)
            sample = (
                value.detach().take(value.new_tensor(spaced, dtype=int))
                if is_tensor(value)
                else value.flat[spaced]
            )
            checksum = zlib.crc32(to_numpy(sample).tobytes())
            if size > min(MAX_SIZE, self._room):
                return _Copy(_NOT_COPIED, checksum)
            self._room -= size
            return _Copy(value.detach().clone() if is_tensor(value) else np.array(value), checksum)
        if _are_buckets(value):
            return _Copy(list(map(list, value)))
        kinds = (kind for kind in (list, dict, set, deque) if isinstance(value, kind))
        return _Copy(next(kinds, lambda value: value)(value))

    def _change(self, slot: Slot, before: Any, old: "Values") -> int:
        if (value := slot.value) is before and type(value) in SCALARS:
            return 0
        then, now = old._copies.get(id(before), _Copy(MISSING)), self._copies[id(value)]
        assigned = 0 if is_same(value, before) else Change.ASSIGNED
        if isinstance(value, nnx.Variable) and now.value is not then.value:
            return Change.ALTERED | Change.ASSIGNED
        if self._is_skipped(value) or (isinstance(value, jax.Array) and not has_values(value)):
            return 0
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            return Change.ALTERED  # there is no telling
        if is_generator(value):  # whose state is stored in any case, and needs one to be set in
            return 0 if is_generator(before) else Change.ALTERED
        is_opened = id(value) in self._opened and id(before) in old._opened
        if not assigned and (_are_alike(then, now) or (is_opened and isinstance(value, dict))):
            return 0
        if _has_grown(then.value, now.value) or (_is_empty(before) and _is_loaded(slot, before)):
            return Change.GROWN | assigned
        is_reordered = type(value) is type(before) and is_reordering(then.value, now.value)
        return (Change.REORDERED if is_reordered else Change.ALTERED) | assigned

    def _is_copied(self, value: object, before: object, change: int) -> bool:
        """Whether a resumed run gets this object from a copy of the old one, and its contents."""
        is_like = type(value) is type(before) and change == Change.ALTERED | Change.ASSIGNED
        return is_like and not _is_plain(self._copies[id(value)].value)

    def _stored(self, path: str, change: int, by_name: Callable[[object], Stored]) -> Stored:
        if path not in self.slots:
            return ["missing", None]
        value = self.slots[path].value
        held, progress = self._copies[id(value)]
        first = self._first_paths[id(value)]
        if isinstance(value, Iterator) and progress is not None:
            return ["iterator", progress]
        try:
            if change & ~Change.ASSIGNED == Change.REORDERED:
                return order_of(held)
            if isinstance(value, nnx.Variable) and self._is_skipped(value):
                return ["variable", _name(held)] if first == path else ["same", first]
            return encode(
                held, by_name if change & Change.ASSIGNED or held is not value else refuse
            )
        except (TypeError, RecursionError):
            is_copied = id(value) in self._opened and change == Change.ALTERED | Change.ASSIGNED
            if is_copied and first != path:
                return ["same", first]  # as the layers of a model share their config
            return ["copy" if is_copied else "object", _description(value)]


def _revived(stored: Stored, slot: Slot, named: Mapping[str, object]) -> object:
    """Raises `TypeError` or `KeyError` if there is no way."""
    form, value, _ = stored
    if form == "missing":
        return MISSING
    if form == "variable":
        kind = _variable_class(value) or refuse(value)
        return slot.value if type(slot.value) is kind else kind(slot.value.get_raw_value())
    if form == "iterator":
        while (progress := _progress(slot.value)) < value:
            next(slot.value)
        return slot.value if progress == value else refuse(slot.value)
    if form == "copy" and value == _description(slot.value):
        return copy.copy(slot.value)
    is_named = callable(slot.value) and getattr(slot.value, "__name__", None) != "<lambda>"
    if form == "object" and is_named and value == getattr(slot.value, "__name__", None):
        return slot.value  # the script has set it
    return decode(stored, slot.value, lambda x: named[x[1]] if x[0] == "named" else refuse(x))


def _refill(container: Any, value: Any) -> bool:
    """Gives a container or an array the contents of `value`, if it can take them."""
    if isinstance(container, list | dict | set | deque):
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(value)
    elif has_values(container) and container.shape == getattr(value, "shape", None):
        (container.detach() if is_tensor(container) else container)[...] = value
    else:
        return False
    return True


def _are_alike(first: _Copy, second: _Copy) -> bool:
    old, new = first.value, second.value
    if first.sample is not None:
        are_copied = old is not _NOT_COPIED and new is not _NOT_COPIED
        is_equal = not are_copied or to_numpy(old).tobytes() == to_numpy(new).tobytes()
        return first.sample == second.sample and is_equal
    if isinstance(old, list | dict | deque):
        return len(old) == len(new) and _starts_with(new, old)
    return not isinstance(old, set) or old == new


def _has_grown(old: Any, new: Any) -> bool:
    if type(old) is not type(new) or type(old) not in (list, dict, set, deque):
        return False
    return len(new) > len(old) and (old < new if type(old) is set else _starts_with(new, old))


def _starts_with(new: Any, old: Any) -> bool:
    if isinstance(old, dict):
        return _starts_with(list(new), list(old)) and _starts_with(new.values(), old.values())
    if _are_buckets(old) and _are_buckets(new):
        return new[: len(old)] == old
    return all(map(operator.is_, new, old)) or all(map(is_same, new, old))


def _progress(iterator: Any) -> float:
    """A number that grows with each `next`, for a count or an iterator over a sequence."""
    if type(iterator) is not itertools.count:
        return -operator.length_hint(iterator)
    start, step, *_ = *map(float, re.findall(r"-?\d[\d.e+-]*", repr(iterator))), 1
    return start / step if step else 0


def _is_empty(value: object) -> bool:
    return value is None or value is MISSING


def _is_loaded(slot: Slot, before: object) -> bool:
    """Whether what has appeared here is a cached value, and no counter or indices."""
    is_entry = slot.place is not None and slot.place.path.endswith("]")
    if before is MISSING and is_entry:
        return True
    if has_values(slot.value):
        return bool(slot.value.ndim) and "float" in str(slot.value.dtype)
    return not _is_plain(slot.value)


def _is_plain(value: object) -> bool:
    try:
        encode(value)
    except (TypeError, RecursionError):
        return False
    return True


def _are_buckets(value: object) -> bool:
    """Lists of indices, which a sampler may shuffle one by one."""
    return type(value) is list and all(
        type(x) is list and set(map(type, x)) <= {int} for x in value
    )


def _description(value: object) -> str:
    if isinstance(value, list | tuple | dict):
        return f"a {type(value).__name__} of {len(value)}"
    return (callable(value) and getattr(value, "__name__", None)) or f"a {type(value).__name__}"


def _variable_class(name: str, base: type = nnx.Variable) -> type | None:
    """The class of variable with that name, among those that the program has defined."""
    if _name(base) == name:
        return base
    kinds: list[type] = base.__subclasses__()
    return next(filter(None, (_variable_class(name, kind) for kind in kinds)), None)


def _name(kind: type) -> str:
    """Without the private modules, which may move."""
    return f"{package_of(kind.__module__)}.{kind.__qualname__}"
