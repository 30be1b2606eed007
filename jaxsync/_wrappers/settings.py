"""What hooks set on a module's copies, carried to each device as part of its input."""

import contextlib
import types
from collections.abc import Iterator, Sequence
from typing import Any

from flax import nnx

from jaxsync._core import Fixed, is_array, is_converted
from jaxsync._model import as_users_see, dotted, put, walk
from jaxsync._watch import MISSING


class Settings(types.SimpleNamespace):
    """The values on one copy, named by their paths, as in `module.head.offset`."""


def settings_of(module: nnx.Module, copies: Sequence[nnx.Module]) -> list[Settings]:
    """For each copy, the attributes that differ from the module's on any of them."""
    settings = [Settings() for _ in copies]
    if all(copy is module for copy in copies):
        return settings
    nodes = [dict(walk(copy)) for copy in copies]
    for path, node in walk(module):
        others = [by_path.get(path) for by_path in nodes]
        if any(type(other) is not type(node) for other in others):
            raise ValueError(
                f"A copy of `{dotted(('module', *path))}` was replaced or removed. All devices run "
                "one program, so `replicate` and its hooks may only set arrays and plain values."
            )
        own = [as_users_see(holder)[1] for holder in (node, *others)]
        for name in sorted({name for held in own for name in held}):
            old, *values = (held.get(name, MISSING) for held in own)
            if is_converted(node):  # which holds only what was assigned since the conversion
                values = [getattr(node, name, x) if x is MISSING else x for x in values]
            if not all(_is_copy(value, old) for value in values):
                for setting, value in zip(settings, values, strict=True):
                    if isinstance(value, nnx.Variable) and isinstance(old, nnx.Variable):
                        value = value.get_raw_value()
                    vars(setting)[dotted(("module", *path, name))] = value
    return settings


def _is_copy(value: Any, old: Any) -> bool:
    if value is old or type(value) is not type(old):
        return value is old
    if isinstance(old, nnx.Variable):
        return _is_copy(value.get_raw_value(), old.get_raw_value())
    if isinstance(old, nnx.Pytree):
        return True  # it has its own turn
    if isinstance(old, dict):
        return value.keys() == old.keys() and all(_is_copy(value[key], old[key]) for key in old)
    if isinstance(old, list | tuple):
        return len(value) == len(old) and all(map(_is_copy, value, old))
    return not is_array(old) and Fixed(value) == Fixed(old)


@contextlib.contextmanager
def applied(settings: Settings, module: nnx.Module) -> Iterator[None]:
    """Sets them for the length of a traced call. They belong to a throwaway copy, so none stays."""
    nodes = (
        {dotted(("module", *path)): node for path, node in walk(module)} if vars(settings) else {}
    )
    undo = []
    for path, value in vars(settings).items():
        parent, _, name = path.rpartition(".")
        old = vars(nodes[parent]).get(name, MISSING)
        if isinstance(old, nnx.Variable):
            undo.append((path, nodes[parent], name, old, old.get_raw_value(), value))
            old.set_raw_value(value)
        else:
            undo.append((path, nodes[parent], name, old, None, value))
            put(nodes[parent], name, value)
    yield
    for path, node, name, old, old_value, value in undo:
        if isinstance(old, nnx.Variable):
            if old.get_raw_value() is value:  # else forward changed it, and that is kept
                old.set_raw_value(old_value)
        elif as_users_see(node)[1].get(name, MISSING) is not value:
            raise ValueError(
                f"`{path}` is set by a replication hook and assigned again in the call, on a copy "
                "that is thrown away. Keep the value in an `nnx.Variable`, or return it."
            )
        else:
            put(node, name, old)
