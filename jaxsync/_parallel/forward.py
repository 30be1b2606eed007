"""A user's function of a model and a batch, as a function of flat lists of arrays."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsync._batch import Signature, is_text
from jaxsync._core import Fixed, Structure, flatten, is_array, offering_keys, watched_index
from jaxsync._model import Assignments, Skeleton, TracedModel
from jaxsync._norm import refuse_plain_batch_norm, refusing_plain_linen_batch_norm
from jaxsync._parallel.checks import Check, Checked, collecting_checks


@jax.tree_util.register_static
@dataclass(frozen=True)
class OutputForm:
    """A result without its arrays."""

    structure: Structure
    #: None for the next array, and an int for that leaf of the batch, handed through unread.
    leaves: tuple[Fixed | int | None, ...]
    paths: tuple[str, ...]
    assigned: Assignments
    #: If there are any, the last leaf is their `Checked.failure`, which is no part of the result.
    checks: tuple[Check, ...] = ()

    @property
    def array_paths(self) -> list[str]:
        return [path for path, leaf in zip(self.paths, self.leaves, strict=True) if leaf is None]

    def fill(self, arrays: Iterable[object], handed_through: Callable[[int], object] = int) -> Any:
        return self.structure.unflatten(self.leaves_with(arrays, handed_through))

    def leaves_with(
        self, arrays: Iterable[object], handed_through: Callable[[int], object]
    ) -> list[Any]:
        remaining = iter(arrays)

        def value(leaf: Fixed | int | None) -> object:
            if isinstance(leaf, int):
                return handed_through(leaf)
            return leaf.value if isinstance(leaf, Fixed) else next(remaining)

        return list(map(value, self.leaves))


class Outcome(NamedTuple):
    arrays: list[jax.Array]
    changed: dict[int, jax.Array]  # the model's new arrays, by slot
    form: OutputForm


@dataclass(frozen=True)
class Forward:
    function: Callable[..., object]
    skeleton: Skeleton
    signature: Signature
    #: The Python values that stand for leaves of the batch, by index.
    others: Mapping[int, object]

    def __call__(
        self, state: Sequence[jax.Array], arrays: Sequence[jax.Array], key: jax.Array
    ) -> Outcome:
        """`key` is for code that draws random numbers and has no generator in the model."""
        traced = TracedModel(self.skeleton, state)
        with refusing_plain_linen_batch_norm(), offering_keys(key), collecting_checks() as found:
            result = self.function(traced.model, *self.signature.unflatten(arrays, self.others))
        changed, assigned = traced.changes()
        refuse_plain_batch_norm(traced.model, {self.skeleton.slots[i].path for i in changed})

        flat = flatten(
            result,
            "output",
            lambda leaf: watched_index(leaf) is not None or is_text(leaf),
            objects=True,
        )
        if checked := found and Checked.joined(found):
            flat.leaves.append(checked.failure)
            flat.paths.append("(checks)")
        outputs, leaves = [], list[Fixed | int | None]()
        for leaf, path in zip(flat.leaves, flat.paths, strict=True):
            if (index := watched_index(leaf)) is not None:
                leaves.append(index)
            elif is_array(leaf):
                outputs.append(jnp.asarray(leaf))
                leaves.append(None)
            else:
                _refuse_hidden_arrays(leaf, path)
                leaves.append(Fixed(leaf))
        form = OutputForm(
            flat.structure,
            tuple(leaves),
            tuple(flat.paths),
            assigned,
            checked.checks if checked else (),
        )
        return Outcome(outputs, changed, form)


def _refuse_hidden_arrays(leaf: object, path: str) -> None:
    contents = jax.tree.leaves([leaf, list(getattr(leaf, "__dict__", {}).values())])
    if any(isinstance(value, jax.core.Tracer) for value in contents):
        raise TypeError(
            f"`{path}` is a {type(leaf).__name__} that holds arrays, and cannot leave a parallel "
            "call. Return its arrays, or make it a dataclass or a registered pytree."
        )
