"""A model built inside a trace, from which what a call changed can be read."""

from collections.abc import Sequence

import jax
from flax import nnx

from jaxsync._core import Fixed, is_array, is_converted
from jaxsync._model.model_state import ModelState, Skeleton, key_data
from jaxsync._model.snapshot import Path, Snapshot, dotted, put, walk

# What NNX's `eval()` sets to true.
_EVAL_FLAGS = ("deterministic", "use_running_average")

Assignments = tuple[tuple[Path, str, Fixed], ...]


class TracedModel:
    def __init__(self, skeleton: Skeleton, arrays: Sequence[jax.Array]) -> None:
        self._skeleton = skeleton
        self._arrays = skeleton.wrap_keys(arrays)
        self.model = skeleton.build(self._arrays)
        self._snapshot = Snapshot(self.model)

    def changes(self) -> tuple[dict[int, jax.Array], Assignments]:
        """The new plain arrays by slot, and the plain values that torch code assigned.

        Raises for any change that a compiled call would lose.
        """
        assignments, others = [], []
        for path, node, name, old in self._snapshot.changes():
            new = vars(node).get(name)
            if name in _EVAL_FLAGS:  # a mode that the call sets lasts for the call
                put(node, name, old)
            elif is_converted(node) and not (is_array(new) or nnx.is_data(new)):
                # The bridge has checked that the next call would assign the same.
                assignments.append((path, name, Fixed(new)))
                put(node, name, old)
                put(node, "_pytree__nodes", self._snapshot.saved(node, "_pytree__nodes"))
            else:
                others.append(f"`{dotted((*path, name))}`")
        after = ModelState.of(self.model)
        old, new = self._skeleton, after.skeleton
        if (old.graphdef, old.treedef, old.constants) != (new.graphdef, new.treedef, new.constants):
            raise ValueError(
                f"The model assigned {', '.join(others) or 'a variable'} during a parallel call. "
                "The call is compiled, so this would happen once and then be lost. Keep the value "
                "in an `nnx.Variable` that is created in `__init__`, or return it."
            )
        for was, now in zip(old.slots, new.slots, strict=True):
            if was.plain.shape != now.plain.shape:
                raise ValueError(
                    f"The model changed the shape of `{dotted(was.path)}` from "
                    f"{was.plain.shape} to {now.plain.shape} during a parallel call. State must "
                    "keep its shape, so return a value that has rows."
                )
        changed = {
            index: jax.lax.stop_gradient(key_data(array))
            for index, array in enumerate(after.arrays)
            if array is not self._arrays[index]
        }
        return changed, tuple(assignments)


def is_in_eval_mode(model: nnx.Module) -> bool:
    flags = [vars(node).get(name) for _, node in walk(model) for name in _EVAL_FLAGS]
    return any(flag is True for flag in flags) and not any(flag is False for flag in flags)
