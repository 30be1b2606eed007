"""Opens one Python object of any kind: what it holds, and how to put that back.

An object consists of a few *parts*. A `Counter` has its entries, its attributes and its class; a
function has its code, its defaults and its closure. Each part is read as a plain dict or list, so
the rest of this folder needs to know no other type.
"""

import contextlib
import contextvars
import enum
import functools
import gc
import logging
import operator
import pathlib
import pickle
import sys
import threading
import types
import weakref
from collections import OrderedDict, deque, namedtuple
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsync._core import FRAMEWORKS, is_library, is_tensor, package_of, tensor_to_numpy
from jaxsync._watch.generators import generator_state, is_generator, set_generator_state

#: The value of an attribute, an entry or a variable that is not set.
MISSING: Any = enum.Enum("Missing", "MISSING")["MISSING"]  # type: ignore[index]
#: A method that is replaced for a while keeps the original under this name, and counts as that.
STANDS_FOR = "_jaxsync_stands_for"
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})

ATTRIBUTE, ENTRY, VARIABLE = ".{}", "[{!r}]", ".<{}>"

#: These hold nothing that changes a result.
_INERT = (
    *(jax.Array, jax.core.Tracer, logging.Logger, pathlib.PurePath, types.EllipsisType),
    *(type(threading.Lock()), type(threading.RLock()), type(Iterable._abc_impl)),  # type: ignore[attr-defined]
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType, types.NotImplementedType),
    *(operator.itemgetter, operator.attrgetter, operator.methodcaller),
    type(vars(namedtuple("_", "field"))["field"]),
)
#: Types written in C that are wholly described by these attributes.
_FIELDS: dict[type, tuple[str, ...]] = {
    types.FunctionType: ("__code__", "__defaults__", "__kwdefaults__"),
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__", "__name__"),
    types.MethodWrapperType: ("__self__", "__name__"),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    types.SimpleNamespace: (),
    object: (),
}
#: And these by what the garbage collector finds in them.
_VIEWS: tuple[Any, ...] = (
    types.MappingProxyType,
    *map(type, ({}.keys(), {}.values(), {}.items())),
)
_LRU_CACHE = type(functools.cache(int))
#: What a `@contextmanager` function returns. Once it is entered, it has no `func`.
_DECORATOR = type(contextlib.contextmanager(iter)(()))
_IMMUTABLE_TYPE = 1 << 8  # of `type.__flags__`


class Part(NamedTuple):
    read: Callable[[], Any]
    #: Takes what `read` gave. None if there is no way, or no need.
    write: Callable[[Any], object] | None
    #: How a key continues a path. None for raw contents, such as an array's bytes.
    step: str | None
    #: The objects in which the garbage collector finds all that `read` gives, but for a dict's
    #: keys. Empty if the part never changes, and None if only `read` can tell.
    storage: tuple[Any, ...] | None = None


def is_immutable(value: object) -> bool:
    """Whether this is a plain value, a function or a class, or a tuple of those."""
    if type(value) in ATOMS:
        return True
    if isinstance(value, tuple | frozenset):
        return all(map(is_immutable, value))
    kinds = enum.Enum, range, np.generic, np.dtype, int, float, str, type, types.ModuleType
    is_torch_constant = type(value).__module__ == "torch" and not is_tensor(value)
    is_routine = isinstance(value, types.FunctionType | types.BuiltinFunctionType)
    return isinstance(value, kinds) or is_routine or is_torch_constant


def is_same(first: Any, second: Any) -> bool:
    """The same object, or equal plain values. NaN is itself, 1 is not 1.0, and -0.0 is not 0.0."""
    if first is second or type(first) is not type(second):
        return first is second
    if type(first) is tuple:
        return len(first) == len(second) and all(map(is_same, first, second))
    if isinstance(first, float | complex | np.inexact):
        return repr(first) == repr(second)
    return is_immutable(first) and bool(first == second)


def parts_of(value: Any) -> list[Part] | None:
    """None for an object whose state cannot be read, such as an iterator or an open file."""
    kind: Any = type(value)  # not `isinstance`, which believes a proxy's `__class__`
    if kind in (dict, list, tuple):
        return _native_parts(value, kind)
    if issubclass(kind, type):
        return _class_parts(value)
    if issubclass(kind, types.ModuleType):
        return [] if is_library(vars(value).get("__name__")) else [_namespace(value)]
    if kind in weakref.ProxyTypes:
        return [Part(lambda: [_referent(value)], None, "")]
    base, slots = _layout(kind)
    if base is None or (callable(value) and _is_exported(value)) or _has_no_values(value):
        return []
    if (names := getattr(kind, "watched_attributes", MISSING)) is not MISSING:
        return None if names is None else [_attributes(value, names)]
    if kind is _DECORATOR and hasattr(value, "func"):  # makes a new generator for each call
        return [_attributes(value, ("func", "args", "kwds"))]
    if (parts := _native_parts(value, base)) is None:
        return None
    if kind.__dictoffset__ and base is not threading.local:
        parts.append(_mapping(object.__getattribute__(value, "__dict__"), ATTRIBUTE))
    if slots:
        parts.append(_slots(value, slots))
    return parts if kind is base else [*parts, Part(lambda: [kind], None, "", ())]


def binding(namespace: dict[str, Any], name: str, step: str) -> Part:
    """One of a module's globals."""

    def write(entries: dict[str, object]) -> None:
        if name in entries:
            namespace.update(entries)
        elif not isinstance(namespace.get(name), types.ModuleType):  # no import is undone
            namespace.pop(name, None)

    def read() -> dict[str, object]:
        return {name: namespace[name]} if name in namespace else {}

    return Part(read, write, step)


def appended(items: list[Any]) -> Part:
    """What is added to a list from now on."""
    start = len(items)

    def write(entries: dict[int, object]) -> None:
        items[start:] = entries.values()

    return Part(lambda: dict(enumerate(items[start:], start)), write, ENTRY)


@functools.lru_cache(4096)
def _layout(kind: type) -> tuple[type | None, tuple[str, ...]]:
    """The C type that a class is built on, or None if it is inert; and the names of its slots."""
    is_callable = any("__call__" in vars(base) for base in kind.__mro__)
    is_jax = package_of(kind.__module__) in ("jax", "jaxlib") and not issubclass(kind, jax.Ref)
    is_annotation = kind.__module__ == "typing"  # such as a `TypeVar`, in C since Python 3.12
    is_text = (kind.__module__, kind.__name__) == ("tokenizers", "Encoding")  # of a batch's row
    if issubclass(kind, _INERT) or is_annotation or is_text or (is_jax and not is_callable):
        return None, ()
    members = (vars(base).values() for base in kind.__mro__ if "__slots__" in vars(base))
    slots = (m.__name__ for own in members for m in own if type(m) is types.MemberDescriptorType)
    return next(filter(_is_native, kind.__mro__)), tuple(slots)


def _is_native(kind: type) -> bool:
    has_own_allocator = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return has_own_allocator or bool(kind.__flags__ & _IMMUTABLE_TYPE)


def _is_exported(function: object) -> bool:
    """Whether it is a library's own function, and not one that a library made around a user's."""
    if type(function) is types.MethodType or not is_library(type(function).__module__):
        return False
    home, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
    exports = getattr(sys.modules.get(str(home)), "__dict__", {})
    return is_library(home) and exports.get(name) is function


def _native_parts(value: Any, base: type) -> list[Part] | None:
    if issubclass(base, dict):
        return None if value is sys.modules else [_mapping(value, ENTRY)]
    if issubclass(base, tuple | frozenset | list | set | deque | bytearray):
        refill = None if issubclass(base, tuple | frozenset) else partial(_refill, base, value)
        storage = None if base is bytearray else (value,) if refill else ()
        return [Part(lambda: list(base.__iter__(value)), refill, ENTRY, storage)]  # type: ignore[attr-defined]
    if base is types.FunctionType and value.__closure__:
        cells = dict(zip(value.__code__.co_freevars, value.__closure__, strict=True))
        read, write = partial(_read_cells, cells), partial(_write_cells, cells)
        return [_slots(value, _FIELDS[base]), Part(read, write, VARIABLE, value.__closure__)]
    if base in _FIELDS:
        return [_slots(value, _FIELDS[base])] if _FIELDS[base] else []
    if issubclass(base, _VIEWS):
        return [Part(partial(gc.get_referents, value), None, "")]
    if base is _LRU_CACHE:
        return [Part(partial(_read_cache, value), None, "")]
    if issubclass(base, weakref.ref):
        return [Part(lambda: [weakref.ref.__call__(value)], None, "")]
    if base is threading.local:
        return [_mapping(vars(value), ATTRIBUTE)]
    if base.__name__ == "cython_function_or_method":
        return [] if package_of(value.__module__) in FRAMEWORKS else None
    if base is contextvars.ContextVar:
        return [Part(partial(_read_context_variable, value), None, "")]
    if base is np.ndarray or is_tensor(value):
        return _array_parts(value)
    if is_generator(value):
        return [Part(partial(_read_generator, value), partial(_write_generator, value), None)]
    # By Python's convention, what is hashed by its value never changes.
    kind = type(value) if base.__name__ == "pybind11_object" else base
    is_value = vars(kind).get("__hash__") is not None and "__eq__" in vars(kind)
    is_frameworks = package_of(base.__module__) in FRAMEWORKS and "random" not in base.__module__
    is_empty = base.__basicsize__ == object.__basicsize__ and not base.__itemsize__
    is_constant = is_value or is_empty or (is_frameworks and not hasattr(base, "__next__"))
    return [] if is_constant and base is not memoryview else None


def _class_parts(kind: type) -> list[Part]:
    # `make_dataclass` and `types.new_class` leave their own module's name on a user's class.
    is_made = kind.__module__ in ("types", "abc") and not _is_exported(kind)
    if _is_native(kind) or (is_library(kind.__module__) and not is_made):
        return []
    return [_namespace(kind), Part(lambda: [*kind.__bases__, type(kind)], None, "", ())]


def _namespace(owner: type | types.ModuleType) -> Part:
    """Without what Python keeps there for itself, such as `__annotations__`."""

    def read() -> dict[str, object]:
        return {
            name: vars(member).get(STANDS_FOR, member)
            if type(member) is types.FunctionType
            else member
            for name, member in vars(owner).copy().items()
            if callable(member) or not name.startswith("__")
        }

    put, remove = partial(setattr, owner), partial(delattr, owner)
    # A class shows its dict only through a proxy.
    storage = gc.get_referents(vars(owner)) if isinstance(owner, type) else [vars(owner)]
    return Part(read, partial(_assign, read, put, remove), ATTRIBUTE, tuple(storage))


def _attributes(owner: object, names: Iterable[str]) -> Part:
    def read() -> dict[str, object]:
        found = {}
        for name in names:
            try:  # noqa: SIM105 (`suppress` takes five times as long)
                found[name] = object.__getattribute__(owner, name)
            except AttributeError:
                pass
        return found

    put, remove = partial(object.__setattr__, owner), partial(object.__delattr__, owner)
    return Part(read, partial(_assign, read, put, remove), ATTRIBUTE)


def _slots(owner: object, names: Iterable[str]) -> Part:
    return _attributes(owner, names)._replace(storage=(owner,))


def _assign(read: Callable[[], Any], put: Any, remove: Any, wanted: dict[Any, object]) -> None:
    """Touches only the entries that differ."""
    now = read()
    for key in now.keys() - wanted.keys():
        remove(key)
    for key, value in wanted.items():
        if now.get(key, MISSING) is not value:
            put(key, value)


def _mapping(mapping: dict[Any, Any], step: str) -> Part:
    base: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
    read = mapping.copy if type(mapping) is dict else lambda: dict(base.items(mapping))

    def write(wanted: dict[Any, object]) -> None:
        put, remove = partial(base.__setitem__, mapping), partial(base.__delitem__, mapping)
        _assign(read, put, remove, wanted)
        if not all(map(operator.is_, read(), wanted)):  # the order differs
            for key, value in wanted.items():
                remove(key)
                put(key, value)

    return Part(read, write, step, (mapping,))


def _refill(base: Any, container: Any, items: list[object]) -> None:
    base.clear(container)
    (base.update if base is set else base.extend)(container, items)


def _read_cache(cache: Any) -> list[object]:
    """Its function and results, without its own table, in an order that using it leaves alone."""
    held = gc.get_referents(cache)
    if cache.cache_info().maxsize is None:
        held = [x for part in held for x in (part.values() if type(part) is dict else [part])]
    return sorted((part for part in held if not _holds_only_links(part)), key=id)


def _holds_only_links(part: object) -> bool:
    return type(part) is dict and all(type(x).__name__ == "_lru_list_elem" for x in part.values())


def _read_cells(cells: dict[str, types.CellType]) -> dict[str, object]:
    return {name: held for name, cell in cells.items() for held in gc.get_referents(cell)}


def _write_cells(cells: dict[str, types.CellType], wanted: dict[str, object]) -> None:
    for name, cell in cells.items():
        if name in wanted:
            cell.cell_contents = wanted[name]
        else:
            del cell.cell_contents


def _read_context_variable(variable: contextvars.ContextVar[object]) -> list[object]:
    try:
        return [variable.get()]
    except LookupError:
        return []


def _referent(proxy: Any) -> object:
    try:
        return proxy.__repr__.__self__
    except ReferenceError:
        return None


def _has_no_values(tensor: Any) -> bool:
    if not is_tensor(tensor):
        return False
    return package_of(type(tensor).__module__) == "torch_bridge" or tensor.is_meta


def _array_parts(array: Any) -> list[Part] | None:
    if not is_tensor(array):
        if array.dtype.hasobject:
            return [Part(lambda: list(array.flat), None, ENTRY)]
        array = np.asarray(array)  # the same memory, without the methods of a subclass
        return [Part(partial(_read_array, array), partial(_write_array, array), None)]
    part = Part(partial(_read_tensor, array), partial(_write_tensor, array), None)
    return [part] if is_plain_tensor(array) else None


def is_plain_tensor(value: Any) -> bool:
    if type(value).__name__ not in ("Tensor", "Parameter") or not is_tensor(value):
        return False
    with outside_torch_modes():
        return str(value.layout) == "torch.strided" and not (value.is_nested or value.is_quantized)


def _read_array(array: np.ndarray) -> list[object]:
    return [array.shape, array.dtype, array.tobytes()]


def _write_array(array: np.ndarray, saved: list[Any]) -> None:
    array[...] = np.frombuffer(saved[2], saved[1]).reshape(saved[0])


def _read_tensor(tensor: Any) -> list[object]:
    """By its values, since torch's version counter misses writes through `.data`."""
    with outside_torch_modes():
        values = tensor.detach().resolve_conj().resolve_neg().cpu().reshape(-1).contiguous()
        raw = tensor_to_numpy(values.as_strided(values.shape, [1]).view(sys.modules["torch"].uint8))
        return [tuple(tensor.shape), tensor.dtype, raw.tobytes(), tensor.requires_grad]


def _write_tensor(tensor: Any, saved: list[Any]) -> None:
    with outside_torch_modes():
        values = sys.modules["torch"].frombuffer(bytearray(saved[2]), dtype=saved[1])
        tensor.data.copy_(values.reshape(saved[0]))
        tensor.requires_grad = saved[3]


def _read_generator(generator: Any) -> list[object]:
    """A NumPy generator's `spawn` leaves its state as it is, and counts its children."""
    seeds = getattr(getattr(generator, "bit_generator", None), "seed_seq", None)
    with outside_torch_modes():
        return [pickle.dumps(generator_state(generator)), getattr(seeds, "n_children_spawned", 0)]


def _write_generator(generator: object, saved: list[Any]) -> None:
    with outside_torch_modes():
        set_generator_state(generator, pickle.loads(saved[0]))


@contextlib.contextmanager
def outside_torch_modes() -> Iterator[None]:
    """The bridge may be recording torch's operators, and must not record these."""
    if (torch := sys.modules.get("torch")) is None:
        yield
        return
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield
