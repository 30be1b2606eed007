"""The nodes of an NNX model, and their attributes."""

import functools
from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

from flax import nnx

from jaxsync._core import Fixed
from jaxsync._watch import MISSING

Path = tuple[Any, ...]  # of names and indices
#: Plain values that a call gave to attributes: a node, a name, and the value or `MISSING`.
Assignments = tuple[tuple[Path, str, Fixed], ...]


def walk(root: object) -> Iterator[tuple[Path, Any]]:
    """Each NNX node under `root` once, parents first and children by name, as in any copy."""
    seen: set[int] = set()
    stack: list[tuple[Path, Any]] = [((), root)]
    while stack:
        path, node = stack.pop()
        if id(node) in seen or not _has_children(node):
            continue
        seen.add(id(node))
        if isinstance(node, nnx.Pytree):
            yield path, node
            node = vars(node)
        entries = node.items() if isinstance(node, dict) else enumerate(node)
        children = sorted((item for item in entries if _has_children(item[1])), key=_name_order)
        stack.extend(((*path, key), child) for key, child in reversed(children))


def _has_children(value: object) -> bool:
    return isinstance(value, list | tuple | dict) or nnx.Pytree in type(value).__mro__


def _name_order(item: tuple[object, object]) -> tuple[int, str]:
    name = str(item[0])
    return (len(name) if name.isdigit() else 0), name


def attributes(node: object) -> dict[str, Any]:
    return {name: value for name, value in vars(node).items() if not name.startswith("_pytree__")}


@runtime_checkable
class ForeignNode(Protocol):
    """An NNX node that stands for a module of another framework, and stores things its own way."""

    def __foreign_module__(self) -> tuple[type, dict[str, Any]]:
        """That module's class, and the attributes that may differ from those it was made with."""


def as_users_see(node: object) -> tuple[type, dict[str, Any]]:
    """A node's class and attributes."""
    is_foreign = issubclass(type(node), ForeignNode)
    return node.__foreign_module__() if is_foreign else (type(node), attributes(node))  # type: ignore[attr-defined]


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def put(node: object, name: str, value: object) -> None:
    """Sets an attribute, or removes it, past the checks of NNX. For putting one back later."""
    if value is MISSING:
        vars(node).pop(name, None)
    else:
        vars(node)[name] = value


def assign(root: object, assignments: Assignments) -> None:
    for path, name, value in assignments:
        node = functools.reduce(_child, path, root)
        if value.value is MISSING:
            delattr(node, name)
        elif Fixed(vars(node).get(name, MISSING)) != value:
            setattr(node, name, value.value)


def _child(parent: Any, key: Any) -> Any:
    return vars(parent)[key] if isinstance(parent, nnx.Pytree) else parent[key]
