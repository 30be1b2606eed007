"""Finds the arrays in arguments and results, and rebuilds their containers around others."""

import contextlib
import dataclasses
import enum
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from flax import nnx

MAX_DEPTH = 100

_BUILT_IN = (tuple, list, dict, OrderedDict, defaultdict)
_NEVER_OPENED = (
    *(str, bytes, type, enum.Enum, torch.Size, torch.nn.Module, nnx.Module, nnx.Variable),
    *(types.FunctionType, types.MethodType, types.ModuleType),
)


class Shell(NamedTuple):
    """A container without its children."""

    kind: type
    keys: tuple[Hashable, ...] = ()
    attributes: tuple[str, ...] = ()
    #: Keys that are attributes too, as in Hugging Face's `ModelOutput`.
    mirrored: tuple[str, ...] = ()
    #: The definition of a registered pytree, or a `defaultdict`'s factory.
    extra: Any = None

    def fill(self, children: list[Any]) -> Any:
        if isinstance(self.extra, jax.tree_util.PyTreeDef):
            return self.extra.unflatten(children)
        if issubclass(self.kind, list | tuple):
            return getattr(self.kind, "_make", self.kind)(children)
        # A constructor would check and convert values that have been through it already.
        container: Any = self.kind.__new__(self.kind)  # type: ignore[call-overload]
        items = dict(zip(self.keys, children, strict=False))
        base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        for key, child in items.items():
            base.__setitem__(container, key, child)
        if isinstance(container, defaultdict):
            container.default_factory = self.extra
        attributes = zip(self.attributes, children[len(self.keys) :], strict=True)
        for name, child in [*attributes, *((name, items[name]) for name in self.mirrored)]:
            object.__setattr__(container, name, child)
        return container


class Tree(NamedTuple):
    """A tree without its leaves."""

    shell: Shell | None = None
    children: tuple["Tree", ...] = ()

    def fill(self, leaves: Iterator[Any]) -> Any:
        if self.shell is None:
            return next(leaves)
        return self.shell.fill([child.fill(leaves) for child in self.children])

    def register_with_jax(self) -> None:
        """Lets containers of these types pass through `jit` and `pmap`."""
        if self.shell is not None and not self.shell.extra and self.shell.kind not in _registered:
            _register(self.shell.kind)
        for child in self.children:
            child.register_with_jax()


def is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OSUTmM"
    return isinstance(value, jax.Array | torch.Tensor)


def flatten(tree: Any, name: str) -> tuple[dict[str, Any], Tree]:
    """The leaves by their paths, which start with `name`, and the rest."""
    leaves: dict[str, Any] = {}
    ancestors: list[int] = []

    def visit(node: Any, path: str) -> Tree:
        opened = _open(node) if _is_container(node) else None
        if opened is None:
            leaves[path] = node
            return Tree()
        if id(node) in ancestors:
            raise ValueError(f"`{path}` contains itself. Remove the cycle from `{name}`.")
        if len(ancestors) == MAX_DEPTH:
            raise ValueError(f"`{name}` is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        shell, children = opened
        steps = [*(f"[{key!r}]" for key in shell.keys), *(f".{key}" for key in shell.attributes)]
        steps = steps or [f"[{i}]" for i in range(len(children))]
        ancestors.append(id(node))
        trees = tuple(
            [visit(child, path + step) for step, child in zip(steps, children, strict=True)]
        )
        ancestors.pop()
        return Tree(shell, trees)

    return leaves, visit(tree, name)


def map_arrays(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, rest = flatten(tree, "value")
    return rest.fill(function(x) if is_array(x) else x for x in leaves.values())


def _is_container(node: Any) -> bool:
    if is_array(node) or isinstance(node, _NEVER_OPENED):
        return False
    return isinstance(node, list | tuple | dict) or _holds_arrays(node, set())


def _holds_arrays(node: Any, seen: set[int]) -> bool:
    if is_array(node):
        return True
    if id(node) in seen or isinstance(node, _NEVER_OPENED) or (opened := _open(node)) is None:
        return False
    seen.add(id(node))
    return any(_holds_arrays(child, seen) for child in opened[1])


def _open(node: Any) -> tuple[Shell, list[Any]] | None:
    kind = type(node)
    if isinstance(node, list | tuple):
        return Shell(kind), list(node)
    if node is not None and kind not in _registered and not jax.tree_util.all_leaves([node]):
        is_root = iter([True])
        children, definition = jax.tree.flatten(node, is_leaf=lambda _: not next(is_root, False))
        return Shell(kind, extra=definition), children
    if not (isinstance(node, dict) or hasattr(node, "__dict__") or dataclasses.is_dataclass(node)):
        return None
    items = dict(node.items()) if isinstance(node, dict) else {}
    attributes = dict(getattr(node, "__dict__", {}))
    if dataclasses.is_dataclass(node):  # its fields may live in slots
        names = (field.name for field in dataclasses.fields(node))
        attributes |= {name: getattr(node, name) for name in names if hasattr(node, name)}
    mirrored = tuple(key for key in attributes if key in items and items[key] is attributes[key])
    own = {name: child for name, child in attributes.items() if name not in mirrored}
    shell = Shell(kind, tuple(items), tuple(own), mirrored, getattr(node, "default_factory", None))
    return shell, [*items.values(), *own.values()]


_registered: set[type] = set(_BUILT_IN)


def _register(kind: type) -> None:
    if hasattr(kind, "_fields"):
        return  # JAX knows named tuples
    # In a record a number is data. In any other object, such as a cache, it is a setting.
    is_record = issubclass(kind, dict | list | tuple) or dataclasses.is_dataclass(kind)
    static = (
        str,
        bool,
        type,
        enum.Enum,
        torch.dtype,
        torch.device,
        *([] if is_record else [int, float]),
    )

    def take_apart(node: Any) -> tuple[list[tuple[Any, Any]], Hashable]:
        shell, children = _open(node) or (Shell(kind), [])
        keys = [
            *map(jax.tree_util.DictKey, shell.keys),
            *map(jax.tree_util.GetAttrKey, shell.attributes),
        ]
        keys = keys or [*map(jax.tree_util.SequenceKey, range(len(children)))]
        settings = {i: child for i, child in enumerate(children) if isinstance(child, static)}
        data = [
            pair for i, pair in enumerate(zip(keys, children, strict=True)) if i not in settings
        ]
        return data, (shell, tuple(settings.items()))

    def put_together(recipe: Any, data: Any) -> Any:
        shell, settings = recipe
        children = list(data)
        for index, setting in settings:
            children.insert(index, setting)
        return shell.fill(children)

    with contextlib.suppress(ValueError):  # registered by its owner
        jax.tree_util.register_pytree_with_keys(kind, take_apart, put_together)
    _registered.add(kind)
