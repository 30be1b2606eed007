"""A model built inside a trace, from which what a call changed can be read."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

from jaxsync._core import Fixed, reachable
from jaxsync._model.model_state import ModelState, Skeleton, key_data
from jaxsync._model.nodes import Assignments, Path, dotted, put, walk
from jaxsync._model.outlines import outline
from jaxsync._watch import MISSING

Result = TypeVar("Result")

# What NNX's `eval()` sets to true.
_EVAL_FLAGS = ("deterministic", "use_running_average")


def call_on_model(
    function: Callable[[Any, Mapping[Path, Any]], Result],
    skeleton: Skeleton,
    arrays: Sequence[jax.Array],
) -> tuple[Result, dict[int, jax.Array], Assignments]:
    """Builds the model from plain arrays, and calls `function` with it and its nodes by path.

    Also returns the new plain arrays by slot, and the plain values that the call assigned. Raises
    for any other change, which a compiled call would lose.
    """
    arrays = skeleton.wrap_keys(arrays)
    before = outline(model := skeleton.build(arrays))
    attributes = [dict(vars(node)) for node in before.nodes.values()]
    result = function(model, before.nodes)

    assignments, others = list[tuple[Path, str, Fixed]](), list[str]()
    if (after := outline(model)).key != before.key:
        for (path, node), old in zip(before.nodes.items(), attributes, strict=True):
            for name, new in _assigned(vars(node), old):
                if _is_state(old.get(name)) or _is_state(new):
                    others.append(f"`{dotted((*path, name))}`")
                    continue
                if not name.startswith("_pytree__"):
                    assignments.append((path, name, Fixed(new)))
                put(node, name, old.get(name, MISSING))
        after = outline(model)
    by_id = dict(zip(map(id, before.arrays), after.arrays, strict=False))
    if after.key == before.key and all(id(array) in by_id for array in arrays):
        now = [by_id[id(array)] for array in arrays]
    else:
        now = _checked_arrays(model, skeleton, others)
    changed = {i: key_data(array) for i, array in enumerate(now) if array is not arrays[i]}
    return result, changed, tuple(assignments)


def _assigned(now: dict[str, object], old: dict[str, object]) -> list[tuple[str, object]]:
    values = ((name, now.get(name, MISSING)) for name in now | old)
    return [(name, value) for name, value in values if value is not old.get(name, MISSING)]


def _checked_arrays(model: object, skeleton: Skeleton, others: list[str]) -> list[jax.Array]:
    """`others` are the attributes that the call gave an array or a layer."""
    after = ModelState.of(model)
    old, new = skeleton, after.skeleton
    if (old.graphdef, old.treedef, old.constants) != (new.graphdef, new.treedef, new.constants):
        raise ValueError(
            f"The model assigned {', '.join(others) or 'a variable'} during a parallel call. "
            "A compiled call cannot give a model new arrays or layers. Keep the value in an "
            "`nnx.Variable` that is created in `__init__`, or return it."
        )
    for was, now in zip(old.slots, new.slots, strict=True):
        if was.plain.shape != now.plain.shape:
            raise ValueError(
                f"The model changed the shape of `{dotted(was.path)}` from "
                f"{was.plain.shape} to {now.plain.shape} during a parallel call. State must "
                "keep its shape, so return a value that has rows."
            )
    return after.arrays


def _is_state(value: object) -> bool:
    """NumPy's and torch's arrays inside an object that NNX takes as a constant are not."""
    kinds = nnx.Variable | nnx.Pytree | jax.Array
    leaves = reachable(value, lambda leaf: isinstance(leaf, kinds))
    return isinstance(value, np.ndarray) or any(isinstance(leaf, kinds) for leaf in leaves)


def is_in_eval_mode(model: nnx.Module) -> bool:
    flags = [vars(node).get(name) for _, node in walk(model) for name in _EVAL_FLAGS]
    return any(flag is True for flag in flags) and not any(flag is False for flag in flags)
