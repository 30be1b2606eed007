"""Takes nested containers apart and puts them back exactly as they were.

`jax.tree` sorts dictionary keys, and sees neither plain dataclasses nor subclasses of the
built-in containers. Batches and model outputs are full of those.
"""

import dataclasses
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxsync._core.torch_seam import is_tensor, is_torch_module

MAX_DEPTH = 100
MAX_ENTRIES = 250_000


class Structure(NamedTuple):
    """A tree without its leaves. Equal for trees that differ only in their leaves."""

    build: Callable[[Any, list[Any]], Any] | None  # None for a leaf
    recipe: Hashable = None
    children: tuple["Structure", ...] = ()

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        return self._fill(iter(leaves))

    def _fill(self, leaves: Iterator[Any]) -> Any:
        if self.build is None:
            return next(leaves)
        return self.build(self.recipe, [child._fill(leaves) for child in self.children])


class Flat(NamedTuple):
    leaves: list[Any]
    paths: list[str]
    structure: Structure


_LEAF = Structure(None)


def is_array(value: Any) -> bool:
    """Whether `value` is a JAX, NumPy or torch array of numbers."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OSUTmM"
    return isinstance(value, jax.Array) or is_tensor(value)


def flatten(tree: Any, name: str = "input", is_leaf: Callable[[Any], bool] | None = None) -> Flat:
    """Lists the leaves with their paths, which start with `name`.

    Modules and `None` are leaves. Raises `ValueError` for a cycle, and past `MAX_DEPTH` levels or
    `MAX_ENTRIES` entries.
    """
    leaves: list[Any] = []
    paths: list[str] = []
    ancestors: set[int] = set()
    entries = 0

    def visit(node: Any, path: str) -> Structure:
        nonlocal entries
        entries += 1
        if entries > MAX_ENTRIES:
            raise ValueError(
                f"`{name}` has more than {MAX_ENTRIES:,} entries. Stack its values into arrays."
            )
        opened = None if is_leaf is not None and is_leaf(node) else _open(node)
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
        build, recipe, children = opened
        ancestors.add(id(node))
        structures = tuple([visit(child, path + step) for step, child in children])
        ancestors.remove(id(node))
        return Structure(build, recipe, structures)

    return Flat(leaves, paths, visit(tree, name))


_Opened = tuple[Callable[[Any, list[Any]], Any], Hashable, list[tuple[str, Any]]]


def _open(node: Any) -> _Opened | None:
    """One level of a container: how to build it again, and its children."""
    kind = type(node)
    if isinstance(node, np.ndarray | jax.Array | nnx.Pytree) or node is None:
        return None
    if is_tensor(node) or is_torch_module(node) or isinstance(node, type):
        return None
    if kind in (list, tuple):
        return _open_sequence(node)
    if kind in (dict, OrderedDict, defaultdict):
        return _open_object(node)
    if not jax.tree_util.all_leaves([node]):
        return _open_pytree(node)
    if isinstance(node, list | tuple):
        return _open_sequence(node)
    if kind is types.MappingProxyType:
        return _build_mapping_proxy, None, [("", dict(node))]
    if isinstance(node, Mapping | types.SimpleNamespace) or dataclasses.is_dataclass(node):
        return _open_object(node)
    return None


def _open_sequence(node: list[Any] | tuple[Any, ...]) -> _Opened:
    return _build_sequence, type(node), [(f"[{i}]", child) for i, child in enumerate(node)]


def _build_sequence(kind: type, children: list[Any]) -> Any:
    return kind(children)


def _build_mapping_proxy(_: None, children: list[Any]) -> Any:
    return types.MappingProxyType(children[0])


def _open_pytree(node: Any) -> _Opened:
    is_root = iter([True])
    children, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda _: not next(is_root, False))
    return _build_pytree, treedef, [(jax.tree_util.keystr(key), child) for key, child in children]


def _build_pytree(treedef: Any, children: list[Any]) -> Any:
    return treedef.unflatten(children)


def _open_object(node: Any) -> _Opened:
    items = dict(node.items()) if isinstance(node, dict) else {}
    attributes = dict(getattr(node, "__dict__", {}))
    if dataclasses.is_dataclass(node):  # its fields may live in slots
        fields = (field.name for field in dataclasses.fields(node))
        attributes.update((name, getattr(node, name)) for name in fields if hasattr(node, name))
    # Hugging Face's ModelOutput holds each value both as an item and as an attribute.
    aliases = tuple(
        name for name in attributes if name in items and items[name] is attributes[name]
    )
    names = tuple(name for name in attributes if name not in aliases)
    is_own_dict = getattr(node, "__dict__", None) is node
    default = node.default_factory if isinstance(node, defaultdict) else None
    children = [(f"[{key!r}]", child) for key, child in items.items()]
    children += [(f".{name}", attributes[name]) for name in names]
    recipe: Any = type(node), tuple(items), names, aliases, is_own_dict, default
    return _build_object, recipe, children


def _build_object(recipe: Any, children: list[Any]) -> Any:
    kind, keys, names, aliases, is_own_dict, default = recipe
    # Constructors check and convert their arguments, which the original has been through already.
    node = kind.__new__(kind)
    items = dict(zip(keys, children, strict=False))
    store = OrderedDict.__setitem__ if isinstance(node, OrderedDict) else dict.__setitem__
    for key, child in items.items():
        store(node, key, child)  # type: ignore[operator]
    if isinstance(node, defaultdict):
        node.default_factory = default
    if is_own_dict:
        object.__setattr__(node, "__dict__", node)
    for name in aliases:
        object.__setattr__(node, name, items[name])
    for name, child in zip(names, children[len(keys) :], strict=True):
        object.__setattr__(node, name, child)
    return node
