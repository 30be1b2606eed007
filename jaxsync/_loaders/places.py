"""Finds the places where a loader may keep state: attributes, entries and closed-over variables."""

import contextlib
import functools
import inspect
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxsync._core import is_array
from jaxsync._loaders.generators import Generator, global_generators, is_generator
from jaxsync._loaders.sources import is_dataloader

#: The search goes breadth first, and ends after this many places.
MAX_PLACES = 10_000
#: A longer list or dict holds data. It is watched as a whole, and its entries are not searched.
MAX_ENTRIES = 128

#: Packages whose objects change all the time, and have no say in the order of the rows.
_UNRELATED = {"jaxsync", "torch_bridge", "logging", "threading", "multiprocessing", "concurrent"}
_READING_METHODS = ("__iter__", "__next__", "__getitem__", "__call__")


class Place(NamedTuple):
    """`holder[key]` for a dict, a list or a tuple, and else the attribute `key` of `holder`."""

    holder: Any
    key: Any
    value: Any
    #: False for a global or closed-over variable, and all below it. The loader may only read those.
    is_own: bool

    def assign(self, value: object) -> None:
        if isinstance(self.holder, dict | list):
            self.holder[self.key] = value
        else:
            object.__setattr__(self.holder, self.key, value)


def places_in(root: object, name: str) -> dict[str, Place]:
    """The places under `root`, by paths such as `loader.sampler.generator`."""
    found = {name: Place(None, None, root, is_own=True)}
    pending, seen = deque([name]), set[int]()
    while pending and len(found) < MAX_PLACES:
        parent = found[path := pending.popleft()]
        if id(parent.value) not in seen:
            seen.add(id(parent.value))
            for suffix, place in _children(parent.value):
                found[path + suffix] = place._replace(is_own=place.is_own and parent.is_own)
                pending.append(path + suffix)
    return found


def place_at(places: dict[str, Place], path: str) -> Place | None:
    """The place at `path`, which may be an attribute that its holder does not have yet."""
    parent, _, name = path.rpartition(".")
    if path not in places and parent in places and name.isidentifier():
        return Place(places[parent].value, name, None, is_own=True)
    return places.get(path)


def generators_in(places: dict[str, Place]) -> dict[str, Generator]:
    """The global generators, and those in the places."""
    own = {path: place.value for path, place in places.items() if is_generator(place.value)}
    return global_generators() | own


def _children(value: object) -> Iterator[tuple[str, Place]]:
    package = str(type(value).__module__).partition(".")[0]
    if package in _UNRELATED or isinstance(value, type | types.ModuleType | str | int | float):
        return
    if is_array(value) or is_generator(value):
        return
    if isinstance(value, dict | list | tuple):
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        for key, entry in list(entries) if len(value) <= MAX_ENTRIES else ():
            if isinstance(key, str | int):
                yield f"[{key!r}]", Place(value, key, entry, is_own=True)
    elif isinstance(value, types.FunctionType):
        yield from _variables(value)
    else:
        for name, attribute in _attributes(value, package).items():
            yield f".{name}", Place(value, name, attribute, is_own=True)
        for name in _READING_METHODS:
            if isinstance(method := getattr(type(value), name, None), types.FunctionType):
                yield from _variables(method)


def _attributes(value: object, package: str) -> dict[str, object]:
    if isinstance(value, types.MethodType):
        return {"__self__": value.__self__, "__func__": value.__func__}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    attributes = dict(getattr(value, "__dict__", {}))
    for name in _slot_names(type(value)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):
            attributes[name] = object.__getattribute__(value, name)
    if package == "tqdm":  # a progress bar around the loader
        return {"iterable": attributes.get("iterable")}
    if is_dataloader(value):
        skipped = ["_iterator", "_IterableDataset_len_called"]
        if attributes["persistent_workers"]:  # these run in the workers alone
            skipped += ["collate_fn", "worker_init_fn"]
        return {name: held for name, held in attributes.items() if name not in skipped}
    return attributes


@functools.lru_cache(maxsize=1024)
def _slot_names(kind: type) -> list[str]:
    members = inspect.getmembers_static(kind, inspect.ismemberdescriptor)
    return [name for name, _ in members if not name.startswith("__")]


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Place]]:
    """What a function closes over, and the globals that it names, if it is no library's."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the cell is empty
            yield f".<{name}>", Place(cell, "cell_contents", cell.cell_contents, is_own=False)
    if "site-packages" not in function.__code__.co_filename:
        for name in _names(function.__code__):
            if name in (namespace := function.__globals__):
                yield f".<{name}>", Place(namespace, name, namespace[name], is_own=False)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
