"""The arguments and results of a call that crosses between torch and JAX."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from flax import nnx

from jaxsync import extend
from jaxsync.extend import Flat, is_array

Tree = TypeVar("Tree")


def flatten(tree: object, name: str) -> Flat:
    """Finds every array, also inside objects such as a cache. Variables stay whole."""
    return extend.flatten(tree, name, _is_variable, objects=True)


def leaves_in(value: object) -> Iterator[object]:
    """What `value` holds, at any depth. It need not be a tree: cycles are fine."""
    return extend.reachable(value, _is_variable)


def flatten_call(args: tuple[object, ...], kwargs: dict[str, object]) -> Flat:
    """Flattens `(args, kwargs)`, with paths such as `args[0]` and `kwargs['mask']`."""
    first, second = flatten(args, "args"), flatten(kwargs, "kwargs")
    pair = flatten((None, None), "").structure
    return Flat(
        first.leaves + second.leaves,
        first.paths + second.paths,
        pair._replace(children=(first.structure, second.structure)),
    )


def map_arrays(function: Callable[..., object], tree: Tree) -> Tree:
    leaves, _, structure = flatten(tree, "value")
    return structure.unflatten(function(x) if is_array(x) else x for x in leaves)


def _is_variable(value: object) -> bool:
    return isinstance(value, nnx.Variable)
