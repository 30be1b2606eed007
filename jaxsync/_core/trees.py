"""Takes nested containers apart and puts them back exactly as they were.

`jax.tree` sorts dictionary keys, and sees neither plain dataclasses nor subclasses of the
built-in containers. Batches and model outputs are full of those.
"""

import contextlib
import dataclasses
import enum
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from jaxsync._core.stand_ins import is_stand_in
from jaxsync._core.torch_seam import is_tensor, is_torch, is_torch_module

MAX_DEPTH = 100
MAX_ENTRIES = 250_000

_BUILT_IN = (tuple, list, dict, OrderedDict, defaultdict)
_LEAVES = (
    *(type(None), str, bytes, type, enum.Enum, np.ndarray, np.generic, jax.Array, nnx.Pytree),
    *(types.FunctionType, types.MethodType, types.ModuleType),
)


class Shell(NamedTuple):
    """One container without its children."""

    kind: type
    keys: tuple[Hashable, ...] = ()
    attributes: tuple[str, ...] = ()
    #: Keys that are attributes too, as in Hugging Face's `ModelOutput`.
    aliases: tuple[str, ...] = ()
    #: Whether this is a dict that serves as its own `__dict__`.
    is_own_dict: bool = False
    default_factory: Callable[[], object] | None = None
    #: Set if the container is a registered pytree, which JAX puts together.
    treedef: jax.tree_util.PyTreeDef | None = None


def _filled(shell: Shell, children: list[object]) -> object:
    if shell.treedef is not None:
        return shell.treedef.unflatten(children)
    if issubclass(shell.kind, list | tuple):
        return shell.kind(children)
    items = dict(zip(shell.keys, children, strict=False))
    if shell.kind is types.MappingProxyType:
        return types.MappingProxyType(items)
    # A constructor would check and convert values that have been through it already.
    node: Any = shell.kind.__new__(shell.kind)  # type: ignore[call-overload]
    store: Any = OrderedDict.__setitem__ if isinstance(node, OrderedDict) else dict.__setitem__
    for key, child in items.items():
        store(node, key, child)
    if isinstance(node, defaultdict):
        node.default_factory = shell.default_factory
    if shell.is_own_dict:
        object.__setattr__(node, "__dict__", node)
    attributes = zip(shell.attributes, children[len(shell.keys) :], strict=True)
    for name, child in [*((name, items[name]) for name in shell.aliases), *attributes]:
        object.__setattr__(node, name, child)
    return node


class Structure(NamedTuple):
    """A tree without its leaves. Equal for trees that differ only in their leaves."""

    shell: Shell | None = None  # None for a leaf
    children: tuple["Structure", ...] = ()

    def unflatten(self, leaves: Iterable[object]) -> Any:
        return self._fill(iter(leaves))

    def _fill(self, leaves: Iterator[object]) -> object:
        if self.shell is None:
            return next(leaves)
        return _filled(self.shell, [child._fill(leaves) for child in self.children])

    def register_with_jax(self) -> None:
        """Makes pytrees of the containers' classes, so that they can leave `jit` and `pmap`."""
        if self.shell is not None and self.shell.treedef is None:
            _register(self.shell.kind)
        for child in self.children:
            child.register_with_jax()


class Flat(NamedTuple):
    leaves: list[Any]
    paths: list[str]
    structure: Structure


_LEAF = Structure()
#: A container's shell, and its children with the step that leads to each.
_Opened = tuple[Shell, list[tuple[object, object]]]


def is_array(value: object) -> bool:
    """Whether `value` is a JAX, NumPy or torch array of numbers."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OSUTmM"
    return isinstance(value, jax.Array) or is_tensor(value)


def flatten(
    tree: object,
    name: str = "input",
    is_leaf: Callable[[Any], bool] | None = None,
    *,
    objects: bool = False,
) -> Flat:
    """Lists the leaves with their paths, which start with `name`.

    Lists, tuples, mappings, dataclasses, namespaces and registered pytrees are containers.
    Modules, `None` and all other objects are leaves.

    Args:
        objects: Find every array, as is needed where a tree enters or leaves a trace. Beyond lists,
            tuples and dicts, an object of any class is then opened if, and only if, it holds one.

    Raises:
        ValueError: For a cycle, and past `MAX_DEPTH` levels or `MAX_ENTRIES` entries.
    """
    leaves: list[object] = []
    paths: list[str] = []
    ancestors: set[int] = set()
    entries = 0

    def visit(node: object, path: str) -> Structure:
        nonlocal entries
        entries += 1
        if entries > MAX_ENTRIES:
            raise ValueError(
                f"`{name}` has more than {MAX_ENTRIES:,} entries. Stack its values into arrays."
            )
        opened = None if is_leaf is not None and is_leaf(node) else _open(node, objects)
        if objects and opened and not isinstance(node, list | tuple | dict):
            opened = opened if any(map(is_array, reachable(node, is_leaf))) else None
        if opened is None:
            leaves.append(node)
            paths.append(path.removeprefix("."))
            return _LEAF
        if id(node) in ancestors:
            raise ValueError(f"`{path}` contains itself. Remove the cycle from `{name}`.")
        if len(ancestors) >= MAX_DEPTH:
            raise ValueError(
                f"`{name}` is nested more than {MAX_DEPTH} levels deep, at `{path[:60]}...`. "
                "Use a flatter structure."
            )
        shell, children = opened
        ancestors.add(id(node))
        structures = tuple([visit(child, f"{path}{step}") for step, child in children])
        ancestors.remove(id(node))
        return Structure(shell, structures)

    return Flat(leaves, paths, visit(tree, name))


def reachable(value: object, is_leaf: Callable[[Any], bool] | None = None) -> Iterator[object]:
    """The leaves inside `value`, through objects of any class. Cycles and any size are fine."""
    seen: dict[int, object] = {}
    pending = [value]
    while pending:
        node = pending.pop()
        if id(node) in seen:
            continue
        opened = None if is_leaf is not None and is_leaf(node) else _open(node, objects=True)
        if opened is None:
            yield node
        else:
            seen[id(node)] = node  # held, so that its id is not used again
            pending += [child for _, child in reversed(opened[1])]


def _open(node: object, objects: bool) -> _Opened | None:
    if type(node) in _BUILT_IN:
        return _open_object(node)
    if is_stand_in(node) or isinstance(node, _LEAVES) or is_tensor(node) or is_torch_module(node):
        return None
    if not jax.tree_util.all_leaves([node]):
        return _open_pytree(node)
    if isinstance(node, list | tuple | Mapping | types.SimpleNamespace):
        return None if is_torch(node, "Size") else _open_object(node)
    if dataclasses.is_dataclass(node) or (objects and hasattr(node, "__dict__")):
        return _open_object(node)
    return None


def _open_pytree(node: object) -> _Opened:
    is_root = iter([True])
    children, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda _: not next(is_root, False))
    steps: list[tuple[object, object]] = [(key, child) for (key,), child in children]
    return Shell(type(node), treedef=treedef), steps


def _open_object(node: object) -> _Opened:
    if isinstance(node, list | tuple):
        return Shell(type(node)), [(SequenceKey(i), child) for i, child in enumerate(node)]
    items = dict(node.items()) if isinstance(node, dict | types.MappingProxyType) else {}
    attributes = dict(getattr(node, "__dict__", {}))
    if dataclasses.is_dataclass(node):  # its fields may live in slots
        fields = (field.name for field in dataclasses.fields(node))
        attributes.update((name, getattr(node, name)) for name in fields if hasattr(node, name))
    aliases = tuple(
        name for name in attributes if name in items and items[name] is attributes[name]
    )
    names = tuple(name for name in attributes if name not in aliases)
    is_own_dict = getattr(node, "__dict__", None) is node
    default = node.default_factory if isinstance(node, defaultdict) else None
    return Shell(type(node), tuple(items), names, aliases, is_own_dict, default), [
        *((DictKey(key), child) for key, child in items.items()),
        *((GetAttrKey(name), attributes[name]) for name in names),
    ]


def _register(kind: type) -> None:
    if kind in _BUILT_IN:
        return
    # In a record a number is data. In any other object, such as a cache, it is a setting.
    is_record = issubclass(kind, dict | list | tuple) or dataclasses.is_dataclass(kind)
    static = (str, bool, type, enum.Enum, *(() if is_record else (int, float)))

    def is_static(child: object) -> bool:
        return isinstance(child, static) or is_torch(child, "dtype") or is_torch(child, "device")

    def take_apart(node: object) -> tuple[list[tuple[object, object]], Hashable]:
        shell, children = _open_object(node)
        settings = {i: child for i, (_, child) in enumerate(children) if is_static(child)}
        data = [pair for i, pair in enumerate(children) if i not in settings]
        return data, (shell, tuple(settings.items()))

    def put_together(recipe: Any, data: Sequence[object]) -> object:
        shell, settings = recipe
        children = list(data)
        for index, setting in settings:
            children.insert(index, setting)
        return _filled(shell, children)

    with contextlib.suppress(ValueError):  # registered already
        jax.tree_util.register_pytree_with_keys(kind, take_apart, put_together)  # type: ignore[arg-type]
