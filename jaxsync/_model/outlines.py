"""A quick look at a model, for code that runs at every step. Flax's own takes ten times as long."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxsync._model.nodes import Path

_PLAIN = {type(None), bool, int, str}


class Outline(NamedTuple):
    #: Equal for two models only if they differ in nothing but the values of `arrays`. It names
    #: objects by their ids, and so means something only while `objects` are alive.
    key: Hashable
    nodes: dict[Path, Any]
    #: Its classes, and what it holds besides nodes, arrays, integers and strings.
    objects: list[object]
    arrays: list[jax.Array]
    #: For each array its variable, or the dict and the key that hold it.
    holders: list[Any]


def outline(model: object) -> Outline:
    """Walks the model's attributes once.

    Examples:
        >>> first, second = (nnx.Linear(2, 3, rngs=nnx.Rngs(seed)) for seed in (0, 1))
        >>> outline(first).key == outline(second).key, len(outline(first).arrays)
        (True, 2)
        >>> second.use_bias = False
        >>> outline(first).key == outline(second).key
        False
    """
    found, tokens, seen = Outline(None, {}, [], [], []), list[object](), dict[int, int]()

    def visit(value: Any, path: Path, holder: Any) -> None:
        kind: Any = type(value)
        role = _role(kind)
        if role == "array" and holder is not None:
            tokens.append(jax.typeof(value))
            found.arrays.append(value)
            found.holders.append(holder)
        elif role in ("array", "object"):
            tokens.append((kind, repr(value)) if kind is float else id(value))
            found.objects.append(value)
        elif kind is not tuple and id(value) in seen:
            tokens.append(("again", seen[id(value)]))
        else:
            seen[id(value)] = len(seen)
            entries = dict(enumerate(value)) if role == "sequence" else value
            if role == "variable":
                visit(value.get_raw_value(), path, value)
                entries = value.get_metadata()
            elif role == "node":
                found.nodes[path], entries = value, vars(value)
            tokens.extend((kind, len(entries)))
            arrays_before = len(found.arrays)
            # Flax sorts the attributes when it copies a node.
            for name in sorted(entries) if role == "node" else entries:
                entry = entries[name]
                if type(entry) in _PLAIN:
                    tokens.extend((name, type(entry), entry))
                elif name not in ("_pytree__state", "_pytree__nodes"):
                    tokens.append(name)
                    visit(entry, (*path, name), (entries, name) if role == "node" else None)
            is_plain = kind in (list, dict) and len(found.arrays) == arrays_before
            found.objects.append(value if is_plain else kind)

    visit(model, (), None)
    return found._replace(key=tuple(tokens))


def put_array(holder: Any, array: jax.Array) -> None:
    if type(holder) is tuple:
        holder[0][holder[1]] = array
    else:
        holder.set_raw_value(array)


@functools.lru_cache(1024)
def _role(kind: type) -> str:
    roles: dict[type, str] = {nnx.Variable: "variable", nnx.Pytree: "node"}
    roles |= {jax.Array: "array", jax.core.Tracer: "array"}
    plain: dict[type, str] = {dict: "dict", list: "sequence", tuple: "sequence"}
    return next(
        (r for base, r in roles.items() if issubclass(kind, base)), plain.get(kind, "object")
    )
