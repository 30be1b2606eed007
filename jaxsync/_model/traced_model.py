"""A model built inside a trace, from which what a call changed can be read."""

from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx

from jaxsync._core import Fixed, is_array, reachable
from jaxsync._model.model_state import ModelState, Skeleton, key_data
from jaxsync._model.nodes import Assignments, dotted, put, walk
from jaxsync._model.outlines import outline
from jaxsync._watch import MISSING

# What NNX's `eval()` sets to true.
_EVAL_FLAGS = ("deterministic", "use_running_average")


class TracedModel:
    def __init__(self, skeleton: Skeleton, arrays: Sequence[jax.Array]) -> None:
        self._skeleton = skeleton
        self._arrays = skeleton.wrap_keys(arrays)
        self.model = skeleton.build(self._arrays)
        self.outline = outline(self.model)
        self._before = [dict(vars(node)) for node in self.outline.nodes.values()]

    def changes(self) -> tuple[dict[int, jax.Array], Assignments]:
        """The new plain arrays by slot, and the plain values that the call assigned.

        Raises for any other change, which a compiled call would lose.
        """
        now, others = outline(self.model), list[str]()
        assignments: Assignments = ()
        if now.key != self.outline.key:
            assignments, others = self._take_back_assignments()
            now = outline(self.model)
        by_id = dict(zip(map(id, self.outline.arrays), now.arrays, strict=False))
        if now.key == self.outline.key and all(id(array) in by_id for array in self._arrays):
            arrays = [by_id[id(array)] for array in self._arrays]
        else:
            arrays = self._checked_arrays(others)
        pairs = enumerate(zip(self._arrays, arrays, strict=True))
        return {i: key_data(new) for i, (old, new) in pairs if new is not old}, assignments

    def _take_back_assignments(self) -> tuple[Assignments, list[str]]:
        """Also gives the paths of those that are not of plain values, which stay."""
        assignments, others = [], []
        for (path, node), before in zip(self.outline.nodes.items(), self._before, strict=True):
            now = vars(node)
            for name in [
                n for n in now | before if now.get(n, MISSING) is not before.get(n, MISSING)
            ]:
                old, new = before.get(name, MISSING), now.get(name, MISSING)
                if _is_state(old) or _is_state(new):
                    others.append(f"`{dotted((*path, name))}`")
                    continue
                # A mode that the call sets lasts for the call.
                if name not in _EVAL_FLAGS and not name.startswith("_pytree__"):
                    assignments.append((path, name, Fixed(new)))
                put(node, name, old)
        return tuple(assignments), others

    def _checked_arrays(self, others: list[str]) -> list[jax.Array]:
        after = ModelState.of(self.model)
        old, new = self._skeleton, after.skeleton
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
    kinds = nnx.Variable | nnx.Pytree
    leaves = reachable(value, lambda leaf: isinstance(leaf, kinds))
    return any(
        (is_array(leaf) and not isinstance(leaf, np.generic)) or isinstance(leaf, kinds)
        for leaf in leaves
    )


def is_in_eval_mode(model: nnx.Module) -> bool:
    flags = [vars(node).get(name) for _, node in walk(model) for name in _EVAL_FLAGS]
    return any(flag is True for flag in flags) and not any(flag is False for flag in flags)
