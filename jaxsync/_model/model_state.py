"""A model as a flat list of arrays, and the skeleton that makes it a model again.

Splitting a model costs far more than calling `jax.pmap` on a flat list, so it is done once.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jaxsync._core import Fixed, warn_user
from jaxsync._model.nodes import Assignments, Path, assign, attributes, dotted, walk
from jaxsync._watch import Snapshot


class Slot(NamedTuple):
    """One array of a model. Random keys are held as their raw data."""

    path: Path
    owner: int  # which of the graph's leaves holds it: a variable may hold several arrays
    kind: type | None  # of that variable
    plain: jax.ShapeDtypeStruct
    key_impl: Any

    def is_a(self, kind: type) -> bool:
        return self.kind is not None and issubclass(self.kind, kind)


@dataclass(frozen=True)
class Skeleton:
    graphdef: nnx.GraphDef[Any]
    treedef: jax.tree_util.PyTreeDef
    slots: tuple[Slot, ...]
    #: For each leaf of `treedef`, None if it is the next slot's array.
    constants: tuple[Fixed | None, ...]

    @functools.cached_property
    def summary(self) -> str:
        """Its plain numbers and strings. Quick to look up, and the same for equal skeletons."""
        values = (getattr(attribute, "value", None) for _, attribute in self.graphdef.attributes)
        return repr([len(self.slots), *(x for x in values if type(x) in (bool, int, float, str))])

    def python_values(self) -> Snapshot:
        """All that the model's code can read from it besides arrays: configs, lists, classes."""
        if (known := vars(self).get("_python_values")) is None or known.changed():
            roots: dict[str, object] = {"model": [c.value for c in self.constants if c]}
            for path, node in walk(self.build(slot.plain for slot in self.slots)):
                roots[f"type({dotted(('model', *path))})"] = type(node)
                for name, value in attributes(node).items():
                    if isinstance(value, nnx.Variable):
                        value = type(value), *value.get_metadata().values()
                    if not isinstance(value, nnx.Pytree):
                        roots[dotted(("model", *path, name))] = value
            known = vars(self)["_python_values"] = Snapshot(roots)
        return known

    def raw_values(self, arrays: Iterable[object]) -> list[Any]:
        """The value of each of the graph's leaves."""
        remaining = iter(arrays)
        return self.treedef.unflatten(c.value if c else next(remaining) for c in self.constants)

    def build(self, arrays: Iterable[object]) -> Any:
        return nnx.unflatten(self.graphdef, self.raw_values(arrays))

    def with_assignments(self, assignments: Assignments) -> "Skeleton":
        if not assignments:
            return self
        assign(model := self.build(slot.plain for slot in self.slots), assignments)
        return replace(self, graphdef=nnx.flatten(model)[0])

    def wrap_keys(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        return [_wrap_key(slot, array) for slot, array in zip(self.slots, arrays, strict=True)]

    def salted(self, arrays: Sequence[jax.Array], salt: Sequence[ArrayLike]) -> list[jax.Array]:
        """The plain arrays, with each number of `salt` folded into every random key."""
        # Each layer with dropout has a key, and XLA compiles a loop for each use of the generator.
        alike: dict[object, list[int]] = {}
        for i, slot in enumerate(self.slots):
            if slot.is_a(nnx.RngKey):
                alike.setdefault((slot.key_impl, slot.plain), []).append(i)
        salted = dict(enumerate(arrays))
        for same in alike.values():
            keys = _wrap_key(self.slots[same[0]], jnp.stack([arrays[i] for i in same]))
            salted.update(zip(same, key_data(fold_in_all(keys, salt)), strict=True))
        return list(salted.values())


@dataclass(frozen=True)
class Parameters:
    """The slots that are trained, and the `nnx.State` that Optax and `nnx.grad` know them as."""

    slots: tuple[int, ...]
    plain: tuple[jax.ShapeDtypeStruct, ...]
    treedef: jax.tree_util.PyTreeDef

    @classmethod
    def of(cls, state: "ModelState") -> "Parameters":
        slots = state.skeleton.slots
        owners = {s.owner: s.path for s in slots if s.is_a(nnx.Param)}
        numbered = state.skeleton.raw_values(range(len(slots)))
        tree = nnx.from_flat_state(
            (path, cast(nnx.Param, state.holders[owner]).copy(numbered[owner]))
            for owner, path in owners.items()
        )
        trained, treedef = jax.tree.flatten(tree)
        for slot in (slots[index] for index in trained):
            if not jnp.issubdtype(slot.plain.dtype, jnp.inexact):
                raise TypeError(
                    f"`{dotted(slot.path)}` is an `nnx.Param` of {slot.plain.dtype}, which has no "
                    "gradient. Make it a float, or a plain `nnx.Variable`."
                )
        return cls(tuple(trained), tuple(slots[index].plain for index in trained), treedef)

    def tree(self, arrays: Iterable[object]) -> nnx.State:
        return self.treedef.unflatten(arrays)


class ModelState(NamedTuple):
    skeleton: Skeleton
    arrays: list[jax.Array]  # as the model holds them
    holders: list[object]  # the graph's leaves: its variables, and values without one

    @classmethod
    def of(cls, model: object) -> "ModelState":
        graphdef, flat = nnx.flatten(model)
        holders = list(flat.leaves)
        leaves, treedef = jax.tree.flatten_with_path([raw_value(holder) for holder in holders])
        slots, arrays, constants = [], [], list[Fixed | None]()
        for (position, *_), leaf in leaves:
            holder = holders[position.idx]
            kind = type(holder) if isinstance(holder, nnx.Variable) else None
            if isinstance(leaf, np.ndarray | np.generic) or (
                kind and isinstance(leaf, int | float)
            ):
                leaf = jnp.asarray(leaf)
            constants.append(None if isinstance(leaf, jax.Array) else Fixed(leaf))
            if isinstance(leaf, jax.Array):
                impl = jax.random.key_impl(leaf) if _is_key(leaf) else None
                path = tuple(flat.paths[position.idx])
                data = key_data(leaf)
                plain = jax.ShapeDtypeStruct(data.shape, data.dtype)
                slots.append(Slot(path, position.idx, kind, plain, impl))
                arrays.append(leaf)
        return cls(Skeleton(graphdef, treedef, tuple(slots), tuple(constants)), arrays, holders)

    def plain_arrays(self) -> list[jax.Array]:
        return [key_data(array) for array in self.arrays]

    def warn_of_sharded_arrays(self) -> None:
        for slot, array in zip(self.skeleton.slots, self.arrays, strict=True):
            if not (isinstance(array, jax.core.Tracer) or array.is_fully_replicated):
                return warn_user(
                    f"`{dotted(slot.path)}` is sharded, but each device will get a whole copy of "
                    "the model. To keep its weights sharded, train it under `jax.jit` on your mesh."
                )

    def write(self, model: object, changed: Mapping[int, jax.Array]) -> None:
        """Stores new plain arrays, given by slot, in the model that this state was read from."""
        slots = self.skeleton.slots
        arrays = list(self.arrays)
        for index, array in changed.items():
            arrays[index] = _wrap_key(slots[index], array)
        values = self.skeleton.raw_values(arrays)
        for path, owner in {(slots[index].path, slots[index].owner) for index in changed}:
            if isinstance(holder := self.holders[owner], nnx.Variable):
                holder.set_raw_value(values[owner])
            else:
                nnx.update(model, nnx.from_flat_state([(path, values[owner])]))


def raw_value(holder: object) -> Any:
    return holder.get_raw_value() if isinstance(holder, nnx.Variable) else holder


def key_data(array: jax.Array) -> jax.Array:
    return jax.random.key_data(array) if _is_key(array) else array


def like_keys(data: Any, like: jax.Array) -> Any:
    """Undoes `key_data(like)`."""
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(like)) if _is_key(like) else data


def fold_in_all(keys: jax.Array, salt: Sequence[ArrayLike]) -> jax.Array:
    if keys.ndim > (not _is_key(keys)):  # stacked layers
        return jax.vmap(lambda key: fold_in_all(key, salt))(keys)
    return functools.reduce(jax.random.fold_in, salt, keys)


def _is_key(array: jax.Array) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _wrap_key(slot: Slot, array: jax.Array) -> jax.Array:
    return array if slot.key_impl is None else jax.random.wrap_key_data(array, impl=slot.key_impl)
