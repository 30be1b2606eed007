"""Notices when a Python value changes that traced code may have read.

Python code runs once, when it is traced. So from the traced function and model, this follows
closures, globals, attributes and containers, and keeps a reader for each place that it finds. A
check calls the readers and compares, which takes microseconds.
"""

import collections
import functools
import logging
import operator
import pickle
import random
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxsync._core import is_tensor, is_torch, is_torch_module
from jaxsync._model.code_reads import is_library, is_ours, reads_of
from jaxsync._model.nodes import attributes, dotted, walk
from jaxsync._watch import MISSING

#: Places are found nearest first, and those beyond this many are not watched.
MAX_PLACES = 50_000
#: Of a longer container or a larger array, this many entries are watched, evenly spread.
MAX_ITEMS, MAX_ARRAY_ENTRIES = 2_000, 1 << 16

_SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic)
_OPAQUE = (*_SCALARS, jax.Array, logging.Logger, types.BuiltinFunctionType, type(MISSING))
#: Python calls these without the code naming them.
_IMPLICIT = {
    "__call__",
    "__getitem__",
    "__getattr__",
    "__iter__",
    "__len__",
    "__wrapped__",
    "forward",
}
_TORCH_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_Members = tuple[dict[str, Any], list[str]]


class _Place(NamedTuple):
    name: str
    read: Callable[[], object]
    value: object


class Watch:
    """The Python values that can be reached from some functions and models, as they are now.

    Args:
        roots: Functions and other objects, by the name that messages give them.
        model: An NNX model. The objects that its attributes hold are watched. The attributes
            themselves and its variables are not, since every call reads those anew.
        ignored: Objects whose contents are not watched.

    Of an object of jaxsync's or the bridge's, only its class's `watched_attributes` are followed.
    """

    def __init__(
        self, roots: Mapping[str, object], model: object = None, ignored: Iterable[object] = ()
    ) -> None:
        search = _Search(ignored)
        search.run(roots, model)
        self._places, self._generators = search.places, search.generators
        self._readers = [place.read for place in self._places]
        self._values = [place.value for place in self._places]
        self._summaries = search.summaries
        self._random_states = self._read_generators()

    def changed(self) -> str | None:
        """The name of a value that has changed since, if any has."""
        if not all(map(operator.is_, map(operator.call, self._readers), self._values)):
            for name, read, old in self._places:
                if not _is_same(read(), old):
                    return name
        return next((name for name, read, old in self._summaries if read() != old), None)

    def accept_changes(self) -> None:
        """Takes the present values as the unchanged ones."""
        self._places = [place._replace(value=place.read()) for place in self._places]
        self._values = [place.value for place in self._places]
        self._summaries = [place._replace(value=place.read()) for place in self._summaries]

    def counted(self) -> str | None:
        """The name of a number that has changed since, such as a counter of calls."""
        numbers = (place for place in self._places if isinstance(place.value, int | float))
        return next((name for name, read, old in numbers if not _is_same(read(), old)), None)

    def drawn_from(self) -> str | None:
        """The name of a random generator on the host that has been used since."""
        now = self._read_generators()
        return next((name for name in now if now[name] != self._random_states.get(name)), None)

    def _read_generators(self) -> dict[str, bytes]:
        states: dict[str, object] = {
            "random": random.getstate(),
            "numpy.random": np.random.get_state(),
        }
        if torch := sys.modules.get("torch"):
            states["torch's generator"] = torch.get_rng_state().numpy()
        states |= {name: _state_of(generator) for name, generator in self._generators.items()}
        return {name: pickle.dumps(state) for name, state in states.items()}


def _is_same(new: object, old: object) -> bool:
    return new is old or (type(new) is type(old) and isinstance(new, _SCALARS) and new == old)


def _state_of(generator: Any) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.SystemRandom):
        return None
    state: Any = (
        generator.getstate() if isinstance(generator, random.Random) else generator.get_state()
    )
    return state.numpy() if is_tensor(state) else state


class _Search:
    def __init__(self, ignored: Iterable[object]) -> None:
        #: What is compared by identity, and what by equality.
        self.places: list[_Place] = []
        self.summaries: list[_Place] = []
        self.generators: dict[str, object] = {}
        # For this search only, since classes change.
        self._members_of: Callable[[type], _Members] = functools.cache(_members_of)
        self._seen = {id(value): value for value in ignored}
        self._queue: collections.deque[tuple[str, Any, bool]] = collections.deque()
        #: The attribute names that the code found so far uses, and where to look them up.
        self._names = set(_IMPLICIT)
        self._namespaces: list[tuple[str, Mapping[str, object], set[str], Collection[str]]] = []

    def run(self, roots: Mapping[str, object], model: object) -> None:
        nodes = list(walk(model))
        self._seen.update((id(node), node) for _, node in nodes)
        self._queue.extend((name, root, False) for name, root in roots.items())
        for path, node in nodes:
            self._queue.append((type(node).__name__, type(node), False))
            held = attributes(node).items()
            self._queue.extend(
                (dotted(("model", *path, name)), value, True)
                for name, value in held
                if not isinstance(value, nnx.Variable)
            )
        while self._queue and len(self.places) < MAX_PLACES:
            while self._queue and len(self.places) < MAX_PLACES:
                self._visit(*self._queue.popleft())
            # The functions just found may name more attributes of what was found before.
            for prefix, namespace, done, candidates in self._namespaces:
                for name in self._names.intersection(candidates) - done:
                    done.add(name)
                    self._watch(f"{prefix}.{name}", functools.partial(namespace.get, name, MISSING))

    def _watch(self, name: str, read: Callable[[], object], is_whole: bool = False) -> None:
        self.places.append(_Place(name, read, value := read()))
        self._queue.append((name, value, is_whole))

    def _summarize(self, name: str, read: Callable[[], object]) -> None:
        self.summaries.append(_Place(name, read, read()))

    def _visit(self, name: str, value: Any, is_whole: bool) -> None:
        """`is_whole`: all attributes count, not only those that the user's code names."""
        if isinstance(value, types.BuiltinMethodType | types.MethodType):
            self._queue.append((name, value.__self__, is_whole))
            self._queue.append((name, getattr(value, "__func__", None), False))
        if isinstance(value, _OPAQUE) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, np.ndarray) or is_tensor(value):
            if _contents(value) is not None:
                self._summarize(name, functools.partial(_contents, value))
        elif isinstance(
            value, np.random.Generator | np.random.RandomState | random.Random
        ) or is_torch(value, "Generator"):
            self.generators[name] = value
        elif isinstance(value, nnx.Variable):
            self._watch(name, value.get_raw_value)
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, property | staticmethod | classmethod | functools.partial):
            parts = (
                getattr(value, part, None)
                for part in ("fget", "__func__", "func", "args", "keywords")
            )
            self._queue.extend((name, part, is_whole) for part in parts)
        elif isinstance(value, types.ModuleType):
            if not is_library(value.__name__):
                self._namespaces.append((name, vars(value), set(), vars(value)))
        elif isinstance(value, type):
            own = (kind for kind in value.__mro__ if not is_library(kind.__module__))
            self._namespaces += [(kind.__name__, vars(kind), set(), vars(kind)) for kind in own]
        else:
            self._items(name, value, is_whole)
            self._object(name, value, is_whole)

    def _function(self, function: types.FunctionType) -> None:
        is_users = not is_library(function.__globals__.get("__name__"))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            if is_users:
                self._watch(name, functools.partial(_cell_contents, cell))
            elif callable(inner := _cell_contents(cell)):  # a wrapper around the user's function
                self._queue.append((name, inner, False))
        if is_users:
            reads = reads_of(function.__code__)
            self._names |= reads.attributes
            for name in sorted(reads.globals & function.__globals__.keys()):
                self._watch(name, functools.partial(function.__globals__.get, name, MISSING))
            defaults = function.__defaults__, function.__kwdefaults__
            self._queue.append((f"a default of {function.__name__}", defaults, False))
        self._queue.append((function.__name__, vars(function).get("__wrapped__"), False))

    def _items(self, name: str, value: Any, is_whole: bool) -> None:
        if isinstance(value, tuple | frozenset):
            self._queue.extend((f"{name}[{i}]", x, is_whole) for i, x in _spread(enumerate(value)))
        elif isinstance(value, set):
            self._summarize(
                name, functools.partial(frozenset if len(value) < MAX_ITEMS else len, value)
            )
        elif isinstance(value, list | collections.deque | dict):
            self._summarize(name, functools.partial(len, value))
            for key in _spread(value if isinstance(value, dict) else range(len(value))):
                self._watch(f"{name}[{key!r}]", functools.partial(_item, value, key), is_whole)

    def _object(self, name: str, value: object, is_whole: bool) -> None:
        kind, own = type(value), getattr(value, "__dict__", {})
        self._queue.append((kind.__name__, kind, False))
        members, computed = self._members_of(kind)
        self._namespaces.append((name, _Attributes(value), set(), computed))  # type: ignore[arg-type]
        if is_ours(kind.__module__) and not isinstance(value, nnx.Pytree):
            keys: Iterable[str] = {
                "__wrapped__",
                *members.get("watched_attributes", ()),
            } & own.keys()
        elif isinstance(value, nnx.Pytree):
            keys = attributes(value)
        elif is_torch_module(value):  # its other tables change nothing that `forward` computes
            keys = [k for k in own if k in _TORCH_TABLES or k not in _torch_internals()]
        elif is_whole or any(_is_from_a_library(members.get(key)) for key in _IMPLICIT):
            keys = own
        else:
            return self._namespaces.append((name, own, set(), {*own, *members}))
        self._summarize(name, functools.partial(len, own))
        for key in list(keys):
            self._watch(f"{name}.{key}", functools.partial(own.get, key, MISSING), is_whole=True)


class _Attributes(NamedTuple):
    owner: object

    def get(self, name: str, default: object) -> object:
        return getattr(self.owner, name, default)


def _members_of(kind: type) -> _Members:
    """All of a class's members, and its slots and computed numbers, such as a trainer's steps."""
    members = {key: member for base in kind.__mro__[::-1] for key, member in vars(base).items()}
    return members, [key for key, member in members.items() if _is_stored_or_number(member)]


def _is_stored_or_number(member: object) -> bool:
    if isinstance(member, property):
        return getattr(member.fget, "__annotations__", {}).get("return") in (int, float, bool)
    return isinstance(member, types.MemberDescriptorType) and not member.__name__.startswith("__")


def _is_from_a_library(method: object) -> bool:
    """Its code is not searched, so it may read any attribute."""
    return isinstance(method, types.FunctionType) and is_library(method.__module__)


@functools.cache
def _torch_internals() -> set[str]:
    return set(vars(sys.modules["torch"].nn.Module())) - {"training"}


def _spread(items: Iterable[Any]) -> Iterator[Any]:
    listed = list(items)
    return iter(listed[:: -(-len(listed) // MAX_ITEMS) or 1])


def _cell_contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return MISSING


def _item(container: Any, key: object) -> object:
    if isinstance(container, dict):
        return dict.get(container, key, MISSING)
    return container[key] if key < len(container) else MISSING  # type: ignore[operator]


def _contents(array: Any) -> object:
    if not is_tensor(array):
        step = -(-array.size // MAX_ARRAY_ENTRIES) or 1
        return array.shape, (array if step == 1 else array.flat[::step]).tobytes()
    if type(array).__name__ not in ("Tensor", "Parameter") or array.is_meta or array.is_sparse:
        return None
    # Torch counts the writes to a tensor, except those through `.data` or a NumPy view.
    version = 0 if array.is_inference() else array._version
    sample = array.detach().reshape(-1)[:: -(-array.numel() // 64) or 1] if array.is_cpu else None
    return (
        version,
        array.data_ptr(),
        array.requires_grad,
        sample is not None and repr(sample.tolist()),
    )
