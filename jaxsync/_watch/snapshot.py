"""All the Python state that some objects reach, as it was at one moment."""

import builtins
import dataclasses
import gc
import itertools
import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxsync._core import is_library, is_tensor
from jaxsync._watch.code_reads import reads_of
from jaxsync._watch.parts import (
    ATOMS,
    ATTRIBUTE,
    MISSING,
    VARIABLE,
    Part,
    appended,
    binding,
    is_same,
    parts_of,
)

#: What one value, and all together, may cost to compare. The unit is one number in a list, or 128
#: bytes of an array: about 25 nanoseconds. Whatever costs more is left out, and is a `gap`.
MAX_COST, MAX_TOTAL_COST = 200_000, 2_000_000
_PART_COST, _ARRAY_COST, _TENSOR_COST = 20, 100, 800
_END = [MISSING]
_CONTAINERS = dict, list, tuple, set, frozenset, deque, bytearray


@dataclasses.dataclass(slots=True)
class _Record:
    """What one part of `holder` held."""

    holder: Any
    part: Part
    saved: Any
    #: How `holder` was reached: a root's name, or a record and the key in it.
    origin: "str | tuple[_Record, object]"


class Place(NamedTuple):
    """One attribute, entry or variable, with the value that it had.

    The contents of an array or a generator are one place, whose key is None.
    """

    record: _Record
    key: Any
    value: Any

    @property
    def holder(self) -> Any:
        return self.record.holder

    @property
    def path(self) -> str:
        """Such as `loader.sampler.generator`, `config['betas'][0]` or `loss.<a_global>`."""
        return _path(self.record.origin if self.key is None else (self.record, self.key))

    @property
    def can_be_assigned(self) -> bool:
        return self.key is not None and self.record.part.write is not None

    def read(self) -> Any:
        return _entries(self.record.part.read()).get(self.key, MISSING)

    def assign(self, value: object) -> None:
        """`MISSING` deletes. Raises `TypeError` if the holder is immutable."""
        part = self.record.part
        if part.write is None:
            raise TypeError(f"`{self.path}` cannot be assigned.")
        entries = _entries(now := part.read()) | {self.key: value}
        kept = {key: held for key, held in entries.items() if held is not MISSING}
        part.write(kept if isinstance(now, dict) else list(kept.values()))


class Snapshot:
    """Copies, one level at a time, every mutable object that can be reached from `roots`.

    That covers attributes, entries, closures, defaults, the user's classes and modules, arrays and
    random generators. Nothing is sampled: what cannot be compared whole is named in `gap`.

    A class can limit what is read of its objects, by listing its `watched_attributes`. If those are
    None, its objects count as a gap.

    Args:
        roots: Objects, by the names that their paths start with.
        is_leaf: Is asked once about each object. A leaf is compared by identity, and not opened.
        ignored: Like leaves, but not opened by a snapshot that includes this one either.
        follows_code: Whether to add the globals that the user's functions and methods name.

    Examples:
        >>> config = {"weights": [1.0, 2.0]}
        >>> snapshot = Snapshot({"config": config})
        >>> config["weights"][1] = 3.0
        >>> snapshot.changed()
        "config['weights'][1]"
        >>> redo = snapshot.undo()
        >>> config
        {'weights': [1.0, 2.0]}
    """

    watched_attributes = ()

    def __init__(
        self,
        roots: Mapping[str, object],
        *,
        is_leaf: Callable[[Any], bool] | None = None,
        ignored: Iterable[object] = (),
        follows_code: bool = False,
    ) -> None:
        #: Why something that the roots reach is not in the snapshot.
        self.gap: str | None = None
        #: Whether `undo` misses nothing that matters, and whether it would miss an iterator.
        self.can_undo, self.has_iterator = True, False
        #: The globals among its places.
        self.globals: list[Place] = []
        self._is_leaf, self._follows_code = is_leaf, follows_code
        #: The oldest first. An included snapshot stands for its own.
        self._records: list[_Record | Snapshot] = []
        #: The storage of the parts that have one, and the records of all others.
        self._storage, self._others = list[Any](), list[_Record | Snapshot]()
        self._keys: list[Iterable[object]] = []
        self._unchanged_look: list[object] = []
        self._seen: dict[object, object] = {id(value): value for value in ignored}
        self._leaves: dict[int, tuple[object, Any]] = {}
        self._pending = deque[tuple[Any, Any]]((value, name) for name, value in roots.items())
        self._cost = 0
        self._walk()

    def add(self, name: str, value: object) -> None:
        self._pending.append((value, name))
        self._walk()

    def include(self, other: "Snapshot") -> None:
        """Takes in another one's places, without walking them again. Its leaves are opened."""
        if id(other) not in self._seen and other is not self:
            self._records.append(other)
            self._others.append(other)
            self._seen |= other._seen | {id(other): other}
            self.gap = self.gap or other.gap
            self.can_undo &= other.can_undo
            self.has_iterator |= other.has_iterator
            self._pending += other._leaves.values()
            self._walk()

    def places(self) -> Iterator[Place]:
        """Every attribute, entry and variable as it was, the nearest to a root first."""
        for record in self._records:
            if isinstance(record, Snapshot):
                yield from record.places()
            elif record.part.step:
                yield from (Place(record, *entry) for entry in _entries(record.saved).items())

    def changes(self) -> Iterator[Place]:
        """The places that hold something else now, each with its old value."""
        for record, now in self._changed_records():
            old, new = _entries(record.saved), _entries(now)
            keys = [k for k in old | new if not is_same(old.get(k, MISSING), new.get(k, MISSING))]
            if keys and record.part.step:
                yield from (Place(record, key, old.get(key, MISSING)) for key in keys)
            else:  # its contents, or its order
                yield Place(record, None, record.saved)

    def changed(self) -> str | None:
        """The path of one of the `changes`, if there are any."""
        return next((place.path for place in self.changes()), None)

    def undo(self) -> Callable[[], None]:
        """Puts back all that has changed. Returns a function that makes the changes again."""
        # Backwards, since the first record of an object has its oldest state.
        changed = [pair for pair in self._changed_records() if pair[0].part.write][::-1]
        for record, _ in changed:
            record.part.write(record.saved)  # type: ignore[misc]

        def redo() -> None:
            for record, now in changed:
                record.part.write(now)  # type: ignore[misc]

        return redo

    def accept(self) -> None:
        """Takes the present state as the unchanged one."""
        for record, now in self._changed_records():
            record.saved = now
            self._note_contents(record)
        self._walk()

    def on_gap(self, reason: str) -> None:
        self.gap = self.gap or reason

    def _changed_records(self) -> list[tuple[_Record, Any]]:
        """Each with what it holds now."""
        changed, look, before = [], self._look(), self._unchanged_look
        looks_as_before = len(look) == len(before) and all(map(operator.is_, look, before))
        for record in self._others if looks_as_before else self._records:
            if isinstance(record, Snapshot):
                changed += record._changed_records()
            elif record.part.storage != () and not _are_alike(
                now := record.part.read(), record.saved
            ):
                changed.append((record, now))
                look = [] if record.part.storage else look
        self._unchanged_look = look
        return changed

    def _look(self) -> list[object]:
        """All that most parts hold, in a few calls of C functions.

        A model from transformers has thousands of dicts and functions, and is compared at each
        step. While this list stays the same, those need not be read one by one.
        """
        keys = itertools.chain.from_iterable(self._keys)
        return [*gc.get_referents(*self._storage), *keys]

    def _walk(self) -> None:
        while self._pending:
            value, origin = self._pending.popleft()
            if type(value) in ATOMS or id(value) in self._seen or id(value) in self._leaves:
                continue
            if self._stays_closed(value, origin):
                self._leaves[id(value)] = value, origin
                continue
            self._seen[id(value)] = value  # held, so that its id is not used again
            try:
                parts = parts_of(value)
                is_too_large = parts and (
                    self._cost > MAX_TOTAL_COST or _estimated_cost(value) > MAX_COST
                )
            except Exception:  # an object may refuse to be looked at
                parts = None
            if parts is None or is_too_large:
                self.can_undo = False
                self.has_iterator |= parts is None and hasattr(type(value), "__next__")
                what = "too large to compare" if parts else f"a {type(value).__name__}"
                self.on_gap(f"`{_path(origin)}` is {what}")
                if type(value) is list:  # a long log, which may get a tracer
                    self._record(value, appended(value), origin)
            elif parts:
                self._cost += _array_cost(value)
                for part in parts:
                    self._note_contents(self._record(value, part, origin))
                if self._follows_code and type(value) is types.FunctionType:
                    self._add_globals(value.__code__, value.__globals__, origin)

    def _stays_closed(self, value: object, origin: Any) -> bool:
        return self._is_leaf is not None and self._is_leaf(value)

    def _record(self, holder: object, part: Part, origin: Any) -> _Record:
        self._records.append(record := _Record(holder, part, part.read(), origin))
        self._cost += _PART_COST + len(record.saved)
        if part.storage is None:
            self._others.append(record)
        elif part.storage:
            # Without the mark, an item could move unseen from one container to the next.
            self._storage += *part.storage, _END
            self._keys += (dict.keys(held) for held in part.storage if issubclass(type(held), dict))
        return record

    def _note_contents(self, record: _Record) -> None:
        if record.part.step is None:
            return
        is_class = issubclass(type(record.holder), type)
        for key, value in _entries(record.saved).items():
            if type(key) not in ATOMS:
                self._pending.append((key, record.origin))
            if type(value) not in ATOMS:
                # What a method reads is named after its object: `dataset.<rng>`.
                is_method = is_class and type(value) is types.FunctionType
                self._pending.append((value, record.origin if is_method else (record, key)))

    def _add_globals(self, code: types.CodeType, namespace: dict[str, Any], origin: Any) -> None:
        """Follows each dotted name of the code through modules, and notes the object at its end."""
        if is_library(namespace.get("__name__")):
            return
        for names, is_import in reads_of(code, namespace.get("__package__")):
            is_builtin = names[0] not in namespace and hasattr(builtins, names[0])
            holder = sys.modules if is_import else vars(builtins) if is_builtin else namespace
            step, at = VARIABLE, origin
            for name in names:
                value = holder.get(name)
                # Of a library's globals only data counts, such as `os.environ`.
                is_function = callable(value) and type(value) is not types.MethodType
                if is_function and is_library(holder.get("__name__")):
                    break
                at = self._global(holder, name, step, at)
                if not issubclass(type(value), types.ModuleType):
                    self._pending.append((value, at))
                    break
                holder, step = vars(value), ATTRIBUTE
            else:  # the module itself is handed on
                self._pending.append((value, at))
        for inner in code.co_consts if self._follows_code else ():
            if isinstance(inner, types.CodeType):
                self._add_globals(inner, namespace, origin)

    def _global(self, namespace: dict[str, Any], name: str, step: str, at: Any) -> Any:
        if (key := (id(namespace), name)) not in self._seen:
            self._seen[key] = record = self._record(namespace, binding(namespace, name, step), at)
            self.globals.append(Place(record, name, namespace.get(name, MISSING)))
        return self._seen[key], name


def _entries(contents: Any) -> dict[Any, Any]:
    return contents if type(contents) is dict else dict(enumerate(contents))


def _are_alike(first: Any, second: Any) -> bool:
    if len(first) != len(second) or not first:
        return len(first) == len(second)
    if type(first) is dict:
        first, second = [*first, *first.values()], [*second, *second.values()]
    return all(map(operator.is_, first, second)) or all(map(is_same, first, second))


def _path(origin: Any) -> str:
    steps = []
    while not isinstance(origin, str):
        record, key = origin
        steps.append((record.part.step or "").format(key))
        origin = record.origin
    return origin + "".join(reversed(steps))


def _array_cost(value: Any) -> int:
    if issubclass(type(value), np.ndarray):
        return _ARRAY_COST + value.nbytes // 128
    if hasattr(type(value), "numel") and is_tensor(value) and not value.is_meta:
        return _TENSOR_COST + value.numel() * value.itemsize // 128
    return 0


def _estimated_cost(value: Any, depth: int = 0) -> int:
    """Judges a long container by its first item, so that a data set is not walked in vain."""
    if cost := 1 if type(value) in ATOMS else _array_cost(value):
        return cost
    if depth and type(value).__dictoffset__ and not callable(value):
        value = object.__getattribute__(value, "__dict__")
    if depth > 3 or not issubclass(type(value), _CONTAINERS):
        return _PART_COST
    items = dict.values(value) if isinstance(value, dict) else value
    if len(items) > 32:
        return len(items) * _estimated_cost(next(iter(items)), depth + 1)
    return _PART_COST + sum(_estimated_cost(item, depth + 1) for item in items if depth)
