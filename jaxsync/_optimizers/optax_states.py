"""Reads the state of an Optax transformation: which arrays belong to which parameter, which
counts correct a bias, and which weights are meant for evaluation.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from flax.traverse_util import flatten_dict

from jaxsync._model import Path

Node = TypeVar("Node")


class LookaheadWeights(NamedTuple):
    """The state of `with_slow_weights`."""

    slow: optax.Params
    inner: optax.OptState


def with_slow_weights(lookahead: optax.GradientTransformation) -> optax.GradientTransformation:
    """Makes `optax.lookahead` take plain parameters, by keeping its slow ones in the state."""

    def init(params: optax.Params) -> LookaheadWeights:
        return LookaheadWeights(params, lookahead.init(optax.LookaheadParams.init_synced(params)))

    def update(
        grads: optax.Updates, state: LookaheadWeights, params: optax.Params
    ) -> tuple[optax.Updates, LookaheadWeights]:
        both = optax.LookaheadParams(fast=params, slow=state.slow)
        updates, inner = lookahead.update(grads, state.inner, both)
        return updates.fast, LookaheadWeights(optax.apply_updates(state.slow, updates.slow), inner)

    return optax.GradientTransformation(init, update)


def as_nnx(tree: Any, params: optax.Params) -> Any:
    """Each part of `tree` that mirrors Linen's `params` becomes an `nnx.State` of variables.

    That is how the functions below tell the parameters' own moments from the rest of a state.
    """

    def is_mirror(node: Any) -> bool:
        # `optax.partition` has a dict too, whose labels may be named after the layers.
        is_like = type(node) is type(params) and node.keys() == params.keys()  # type: ignore[union-attr]
        return is_like and not any(isinstance(x, optax.MaskedState) for x in node.values())

    def converted(node: Any) -> Any:
        if not is_mirror(node):
            return node
        return nnx.from_flat_state((path, nnx.Param(x)) for path, x in flatten_dict(node).items())

    return (
        tree if isinstance(params, nnx.State) else jax.tree.map(converted, tree, is_leaf=is_mirror)
    )


def nodes_in(state: optax.OptState, kind: type[Node]) -> Iterator[Node]:
    """Each node of that type, at any depth, outer ones first."""
    if isinstance(state, kind):
        yield state
    if not isinstance(state, nnx.State):
        for child in jax.tree.leaves(state, is_leaf=lambda node: node is not state):
            if child is not state:
                yield from nodes_in(child, kind)


def named_states(state: optax.OptState) -> Iterator[NamedTuple]:
    return (node for node in nodes_in(state, tuple) if hasattr(node, "_fields"))  # type: ignore[misc]


def accumulators(state: optax.OptState) -> list[Any]:
    """The parts that add up the gradients of several steps for one update."""
    return [*nodes_in(state, optax.MultiStepsState), *nodes_in(state, optax.ApplyEvery)]


def leaf_names(state: optax.OptState) -> list[str]:
    """A name for each array. Checkpoints hold them under these."""
    names: dict[str, None] = {}
    for path, _ in jax.tree.leaves_with_path(state):
        name = jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
        while name in names:
            name += "+"
        names[name] = None
    return list(names)


class StateRole(NamedTuple):
    """What an array of the state is, such as the first moment of some parameter."""

    field: str
    parameter: Path | None  # None if it serves all of them
    number: int  # among the arrays that the field holds for that parameter


def roles(state: optax.OptState) -> list[StateRole]:
    found = []
    for where, node in jax.tree.leaves_with_path(state, lambda node: isinstance(node, nnx.State)):
        field = jax.tree_util.keystr(where)
        if not isinstance(node, nnx.State):
            found.append(StateRole(field, None, 0))
            continue
        for path, arrays in arrays_by_path(node).items():
            found += [StateRole(field, path, number) for number in range(len(arrays))]
    return found


def arrays_by_path(tree: optax.Params) -> dict[Path, list[jax.Array]]:
    variables = jax.tree.leaves_with_path(tree, lambda node: isinstance(node, nnx.Variable))
    return {
        tuple(getattr(key, "key", key) for key in path): jax.tree.leaves(variable)
        for path, variable in variables
    }


def bias_counts(state: optax.OptState) -> list[int]:
    """The positions of the counts that say for how many steps moments have been gathered.

    Such a count stands beside nothing but moments, as in Adam's `(count, mu, nu)`. A schedule's
    stands alone.
    """
    positions = itertools.count()
    found: list[int] = []
    for node in named_states(jax.tree.map(lambda _: next(positions), state)):
        others = {n: x for n, x in node._asdict().items() if not isinstance(x, nnx.State)}
        others.pop("ns_coeffs", None)  # Muon's constants
        is_cyclic = isinstance(node, optax.ApplyEvery)
        if len(node) > 1 and list(others) in (["count"], ["t"]) and not is_cyclic:
            found += others.values()
    return found


def evaluation_weights(params: nnx.State, state: optax.OptState) -> nnx.State:
    """`params`, unless the optimizer takes gradients at one point and is evaluated at another."""
    for node in named_states(state):
        if isinstance(node, LookaheadWeights):
            return node.slow
        if isinstance(node, optax.contrib.SAMState) and node.cache is not None:
            is_perturbed = node.steps_since_sync > 0
            params = _blend(params, node.cache, lambda y, x, on=is_perturbed: jnp.where(on, x, y))
        if isinstance(node, optax.contrib.ScheduleFreeState):
            params = _blend(params, node.z, lambda y, z, node=node: _averaged(node, y, z))
    return params


def _averaged(state: optax.contrib.ScheduleFreeState, y: jax.Array, z: jax.Array) -> jax.Array:
    return optax.contrib.schedule_free_eval_params(state._replace(z=z), y)


def _blend(params: nnx.State, kept: optax.Params, combine: Callable[..., jax.Array]) -> nnx.State:
    """Combines each parameter with its copy in `kept`. Under a mask, some have none."""
    copies, own = arrays_by_path(kept), arrays_by_path(params)
    if not copies.keys() <= own.keys():
        raise ValueError("it keeps the weights for evaluation in another form than the model's")
    leaves = [
        combine(array, copies[path][number]).astype(array.dtype) if copies.get(path) else array
        for path, arrays in own.items()
        for number, array in enumerate(arrays)
    ]
    return jax.tree.unflatten(jax.tree.structure(params), leaves)
