"""Notices which attributes of a model were assigned, without splitting it."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

from flax import nnx

from jaxsync._core import Fixed

Path = tuple[Any, ...]  # of names and indices


class _Missing:
    def __repr__(self) -> str:
        return "<unset>"


MISSING = _Missing()


def walk(root: object) -> Iterator[tuple[Path, Any]]:
    """Each NNX node under `root` once, parents first and children by name, as in any copy."""
    seen: set[int] = set()
    stack: list[tuple[Path, Any]] = [((), root)]
    while stack:
        path, node = stack.pop()
        if isinstance(node, nnx.Pytree):
            children: Any = sorted(attributes(node).items(), key=_name_order)
        elif isinstance(node, list | tuple | dict):
            children = (
                sorted(node.items(), key=_name_order) if isinstance(node, dict) else enumerate(node)
            )
        else:
            continue
        if id(node) not in seen:
            seen.add(id(node))
            if isinstance(node, nnx.Pytree):
                yield path, node
            stack.extend(((*path, key), child) for key, child in reversed(list(children)))


def _name_order(item: tuple[object, object]) -> tuple[int, str]:
    name = str(item[0])
    return (len(name) if name.isdigit() else 0), name


def attributes(node: object) -> dict[str, Any]:
    return {name: value for name, value in vars(node).items() if not name.startswith("_pytree__")}


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


class Snapshot:
    """The attributes of every node of a model, by identity."""

    def __init__(self, root: object) -> None:
        self._nodes = [(path, node, dict(vars(node))) for path, node in walk(root)]

    def saved(self, node: object, name: str) -> Any:
        return next(saved.get(name, MISSING) for _, other, saved in self._nodes if other is node)

    def is_current(self) -> bool:
        return all(
            len(vars(node)) == len(saved)
            and all(map(operator.is_, vars(node).values(), saved.values()))
            for _, node, saved in self._nodes
        )

    def changes(self) -> Iterator[tuple[Path, Any, str, Any]]:
        """The path, node, name and old value of each attribute that was set or deleted since."""
        for path, node, saved in self._nodes:
            for name in {**saved, **attributes(node)}:
                old = saved.get(name, MISSING)
                if vars(node).get(name, MISSING) is not old and not name.startswith("_pytree__"):
                    yield path, node, name, old


def put(node: object, name: str, value: object) -> None:
    """Sets an attribute, or removes it, past the checks of NNX. For putting one back later."""
    if value is MISSING:
        vars(node).pop(name, None)
    else:
        vars(node)[name] = value


def assign(root: object, assignments: Sequence[tuple[Path, str, Fixed]]) -> None:
    nodes = dict(walk(root)) if assignments else {}
    for path, name, value in assignments:
        if Fixed(vars(nodes[path]).get(name, MISSING)) != value:
            setattr(nodes[path], name, value.value)
