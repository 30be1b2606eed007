"""A user's function of a model and a batch, as a function of flat lists of arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsync._core import AXIS, Fixed, Structure, flatten, is_array, watched_index
from jaxsync._model import Assignments, Skeleton, TracedModel
from jaxsync._norm import refuse_plain_batch_norm, refusing_plain_linen_batch_norm
from jaxsync._parallel.batch import Batch, Signature


@jax.tree_util.register_static
@dataclass(frozen=True)
class Form:
    """A result without its arrays."""

    structure: Structure
    #: None for the next array, and an int for that leaf of the batch, handed through unread.
    leaves: tuple[Fixed | int | None, ...]
    array_paths: tuple[str, ...]
    assigned: Assignments

    def fill(self, arrays: Sequence[Any], batch: Batch | None = None, device: int = 0) -> Any:
        remaining = iter(arrays)

        def value(leaf: Fixed | int | None) -> Any:
            if isinstance(leaf, int) and batch is not None:
                return batch.values[leaf][device % len(batch.values[leaf])]
            return leaf.value if isinstance(leaf, Fixed) else next(remaining)

        return self.structure.unflatten(map(value, self.leaves))


class Outcome(NamedTuple):
    arrays: list[jax.Array]
    changed: dict[int, jax.Array]  # the model's new arrays, by slot
    form: Form


@dataclass(frozen=True)
class Forward:
    function: Callable[..., Any]
    skeleton: Skeleton
    signature: Signature
    #: The Python values that stand for leaves of the batch, by index.
    others: Mapping[int, Any]

    def __call__(
        self, state: Sequence[jax.Array], arrays: Sequence[jax.Array], salt: Sequence[Any] = ()
    ) -> Outcome:
        traced = TracedModel(self.skeleton, state, [*salt, jax.lax.axis_index(AXIS)])
        with refusing_plain_linen_batch_norm():
            result = self.function(traced.model, *self.signature.unflatten(arrays, self.others))
        changed, assigned = traced.changes()
        refuse_plain_batch_norm(traced.model, {self.skeleton.slots[i].path for i in changed})

        flat = flatten(result, "output", is_leaf=lambda leaf: watched_index(leaf) is not None)
        outputs, paths, leaves = [], [], list[Fixed | int | None]()
        for leaf, path in zip(flat.leaves, flat.paths, strict=True):
            if watched_index(leaf) is not None:
                leaves.append(watched_index(leaf))
            elif is_array(leaf):
                outputs.append(jnp.asarray(leaf))
                paths.append(path)
                leaves.append(None)
            else:
                _refuse_hidden_arrays(leaf, path)
                leaves.append(Fixed(leaf))
        return Outcome(
            outputs, changed, Form(flat.structure, tuple(leaves), tuple(paths), assigned)
        )


def _refuse_hidden_arrays(leaf: Any, path: str) -> None:
    contents = jax.tree.leaves([leaf, list(getattr(leaf, "__dict__", {}).values())])
    if any(isinstance(value, jax.core.Tracer) for value in contents):
        raise TypeError(
            f"`{path}` is a {type(leaf).__name__} that holds arrays, and cannot leave a parallel "
            "call. Return its arrays, or make it a dataclass or a registered pytree."
        )
