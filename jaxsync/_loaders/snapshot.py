"""Notices what changed in a loader, and stores such values so that another process can set them.

Numbers, strings, indices and the order of a list can be stored. None is stored as a difference, so
it does not matter what state the loader is in when they are set.
"""

import enum
import functools
import hashlib
import io
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxsync._core import is_array, is_tensor
from jaxsync._loaders.contents import (
    SCALARS,
    digest,
    is_key,
    is_on_host,
    sample_checksum,
    to_numpy,
)
from jaxsync._loaders.generators import is_generator
from jaxsync._loaders.places import Place, places_in

#: How many integers a snapshot copies from arrays. Of other arrays it keeps a sample's checksum.
MAX_INDICES = 2**22
#: An array on a device is copied only if it is as small as a random key.
_KEY_SIZE = 4

#: A form's name, and the value in that form.
Stored: TypeAlias = list[Any]


class LoaderChange(enum.StrEnum):
    """From the easiest to repeat to the hardest."""

    FILLED = "filled"  # a cache or a log that grew, or a file that was opened on first use
    EDITED = "edited"  # in place, and can be stored
    ASSIGNED = "assigned"  # to a value that can be stored
    HIDDEN = "hidden"  # in any other way, as an iterator does


class _Copy(NamedTuple):
    """What a container or an array held. `form` says what was kept of it."""

    form: str | None
    content: Any


class LoaderSnapshot:
    def __init__(self, loader: object) -> None:
        self.places = places_in(loader, "loader")
        self._room = MAX_INDICES
        self._copies = {path: self._copy(place.value) for path, place in self.places.items()}
        self._orders: dict[str, Stored | None] = {}

    def changes_since(self, old: "LoaderSnapshot") -> dict[str, LoaderChange]:
        # Places are matched by their holder, since shuffling a list changes the paths below it.
        old_paths = {(id(place.holder), place.key): path for path, place in old.places.items()}
        old_objects = {id(place.value) for place in old.places.values()}
        index_lists = {
            id(self.places[path].value)
            for path, copy in self._copies.items()
            if copy and copy.form == "indices"
        }
        changes = {}
        for path, place in self.places.items():
            if (old_path := old_paths.get((id(place.holder), place.key))) is not None:
                before, copy = old.places[old_path].value, old._copies[old_path]
            elif id(place.holder) in old_objects and not isinstance(place.holder, dict | list):
                before, copy = None, None  # a new attribute
            else:
                continue
            is_in_list = isinstance(place.holder, list)
            if is_in_list and (before is not place.value or id(place.holder) in index_lists):
                continue  # the list's own change says so
            change = self._change(path, before, copy)
            if change and _matters(place, change):
                changes[path] = change
        return changes

    def store(self, path: str) -> Stored | None:
        """The value at `path` as it was when the snapshot was taken. None if there is no way."""
        if path not in self.places:
            return None
        value, copy = self.places[path].value, self._copies[path]
        if isinstance(value, (*SCALARS, np.integer, np.floating)):
            return ["scalar", value.item() if isinstance(value, np.generic) else value]
        if copy is None or copy.form in (None, "size"):
            return None
        if copy.form == "order":
            if path not in self._orders:
                self._orders[path] = _order_of(copy.content)
            return self._orders[path]
        return [copy.form, copy.content]

    def _change(self, path: str, before: object, copy: _Copy | None) -> LoaderChange | None:
        value, now = self.places[path].value, self._copies[path]
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            return LoaderChange.HIDDEN
        if is_generator(value):  # whose state is always stored, and needs a generator to be set in
            return None if is_generator(before) else LoaderChange.HIDDEN
        if value is before and (now is None or _are_alike(now, copy)):
            return None
        if isinstance(value, SCALARS) and type(value) is type(before) and value == before:
            return None
        if _has_grown(now, copy) or (before is None and now is None and not self.store(path)):
            return LoaderChange.FILLED
        if now and now.form == "order" and not _is_reordered(now, copy):
            return LoaderChange.HIDDEN
        if not self.store(path):
            return LoaderChange.HIDDEN
        if now and now.form != "order" and _were_other_indices(before, copy, now):
            return LoaderChange.HIDDEN
        return LoaderChange.EDITED if value is before else LoaderChange.ASSIGNED

    def _copy(self, value: Any) -> _Copy | None:
        if isinstance(value, list):
            indices = _copy_of_indices(value)
            return _Copy("order", list(value)) if indices is None else _Copy("indices", indices)
        if isinstance(value, deque):
            return _Copy(None, list(value))
        if isinstance(value, dict | set):
            return _Copy("size", len(value))
        if not (is_array(value) or isinstance(value, np.ndarray)) or isinstance(value, np.generic):
            return None
        is_small = (size := int(np.prod(value.shape))) <= (
            self._room if is_on_host(value) else _KEY_SIZE
        )
        if is_small and (is_key(value) or "int" in str(value.dtype)):
            self._room -= size
            form = "torch" if is_tensor(value) else "numpy" if is_on_host(value) else "jax"
            return _Copy(form, np.array(to_numpy(value)))
        return _Copy(None, sample_checksum(value))


def restorer(place: Place, stored: Stored, in_place: bool) -> Callable[[], None] | None:
    """A function that undoes `LoaderSnapshot.store`. None if the place holds other data."""
    form, value = stored
    current = place.value
    if form == "order":
        value = _in_order(current, *value) if isinstance(current, list) else None
        if value is None:
            return None
    elif form != "scalar":
        if _are_other_indices(current, value):
            return None
        value = _revived(form, value, current)
    if not in_place:
        return functools.partial(place.assign, value)
    if isinstance(current, list):
        return functools.partial(current.__setitem__, slice(None), value)
    if getattr(current, "shape", None) == value.shape:
        return functools.partial(current.__setitem__, ..., value)
    return None


def _revived(form: str, indices: Any, like: Any) -> object:
    if form == "indices":
        return _copy_of_indices(indices)
    if form == "torch":
        return sys.modules["torch"].tensor(indices)
    if is_key(like):
        return jax.random.wrap_key_data(indices, impl=jax.random.key_impl(like))
    return jax.numpy.asarray(indices) if form == "jax" else indices.copy()


def _are_other_indices(first: Any, second: Any) -> bool:
    """Whether they differ in more than their order. They may be labels, which must not be mixed up.

    Indices may replace nothing at all, and the few integers of a random key may change freely.
    """

    def ordered(indices: Any) -> np.ndarray:
        if isinstance(indices, list):
            return np.sort(np.hstack(indices) if indices and type(indices[0]) is list else indices)
        return np.sort(to_numpy(indices), axis=None)

    if first is None or not len(held := ordered(first)):
        return False
    is_short_array = not isinstance(first, list) and len(held) <= _KEY_SIZE
    return not is_short_array and not np.array_equal(held, ordered(second))


def _matters(place: Place, change: LoaderChange) -> bool:
    if place.is_own:  # `set_epoch` sets its attribute again
        return not (place.key in ("epoch", "_epoch") and hasattr(place.holder, "set_epoch"))
    # The program's counters and logs are no part of the loader, but what it shuffles is.
    if isinstance(place.value, list):
        return change in (LoaderChange.EDITED, LoaderChange.ASSIGNED)
    return isinstance(place.value, Iterator) or is_array(place.value)


def _are_alike(first: _Copy, second: _Copy | None) -> bool:
    if second is None or first.form != second.form:
        return False
    if isinstance(first.content, list) and first.form != "indices":
        same = map(operator.is_, first.content, second.content)
        return len(first.content) == len(second.content) and all(same)
    if isinstance(first.content, np.ndarray):
        return np.array_equal(first.content, second.content)
    return first.content == second.content


def _has_grown(now: _Copy | None, before: _Copy | None) -> bool:
    if now is None or before is None:
        return False
    if now.form == before.form == "size":
        return now.content > before.content
    if not (isinstance(now.content, list) and isinstance(before.content, list)):
        return False
    start = _Copy(now.form, now.content[: len(before.content)])
    is_longer = len(now.content) > len(before.content)
    return is_longer and (not before.content or _are_alike(start, before))


def _were_other_indices(before: object, copy: _Copy | None, now: _Copy) -> bool:
    if before is None:
        return False
    return copy is None or copy.form != now.form or _are_other_indices(copy.content, now.content)


def _is_reordered(now: _Copy, before: _Copy | None) -> bool:
    return (
        before is not None
        and before.form == "order"
        and sorted(map(id, now.content)) == sorted(map(id, before.content))
    )


def _copy_of_indices(values: list[Any]) -> list[Any] | None:
    """A deep copy of a list of integers, or of such lists. None for any other list."""
    if all(type(value) is int for value in values):
        return list(values)
    if all(type(value) is list and all(type(i) is int for i in value) for value in values):
        return [list(value) for value in values]
    return None


def _order_of(examples: list[object]) -> Stored | None:
    if (ranked := _sorted_by_content(examples)) is None:
        return None
    positions, checksum = ranked
    return ["order", [np.argsort(positions), checksum]]


def _in_order(examples: list[object], ranks: np.ndarray, checksum: str) -> list[object] | None:
    if (ranked := _sorted_by_content(examples)) is None or ranked[1] != checksum:
        return None
    return [examples[ranked[0][rank]] for rank in ranks]


def _sorted_by_content(examples: list[object]) -> tuple[list[int], str] | None:
    """The positions of the examples in an order that every process agrees on, and a checksum."""
    try:
        digests = list(map(digest, examples))
    except TypeError:
        return None
    positions = sorted(range(len(digests)), key=digests.__getitem__)
    return positions, hashlib.blake2b(b"".join(sorted(digests)), digest_size=16).hexdigest()
