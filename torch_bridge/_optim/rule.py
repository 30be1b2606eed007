"""The part of a torch optimizer that is compiled into the step."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import jax
import jax.numpy as jnp
import torch

from jaxsync.extend import Gradients, Objective
from torch_bridge._optim.algorithms import SGD, Algorithm, Buffers, Flags, Group, Numbers

T = TypeVar("T")


@dataclass(frozen=True)
class ParameterEntry:
    """A parameter that is trained, or that has state from when it was."""

    name: str
    group: int
    is_trained: bool
    buffers: tuple[str, ...]
    tensor: torch.Tensor = field(compare=False)


@dataclass(frozen=True)
class TorchRule:
    """Its state has, for each entry, the steps that the parameter has had and then its buffers."""

    algorithm: Algorithm
    entries: tuple[ParameterEntry, ...]
    flags: tuple[Flags, ...]  # of each group
    #: Of the columns of the hyperparameters, which have a row for each group.
    number_names: tuple[str, ...]
    #: What the optimizer was like when the rule was made.
    layout: object = field(compare=False)
    skips_unused = can_be_sharded = True

    @functools.cached_property
    def state_names(self) -> list[str]:
        return [f"{e.name}.{key}" for e in self.entries for key in ("step", *e.buffers)]

    def by_entry(self, state: Sequence[T]) -> Iterator[tuple[ParameterEntry, dict[str, T]]]:
        arrays = iter(state)
        for entry in self.entries:
            yield entry, {key: next(arrays) for key in ("step", *entry.buffers)}

    def apply(
        self,
        params: list[jax.Array],
        grads: Gradients,
        state: list[jax.Array],
        hyperparameters: jax.Array | None,
        objective: Objective,
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        @functools.cache
        def numbers(group: int, dtype: jnp.dtype) -> Numbers:
            row = jnp.asarray(hyperparameters)[group].astype(dtype)
            return dict(zip(self.number_names, row, strict=True))

        params, new_state = list(params), []
        positions = iter(range(len(params)))
        for entry, own in self.by_entry(state):
            # Torch leaves `.grad` None where the loss does not use a parameter, and skips it.
            if entry.is_trained and (grad := grads[i := next(positions)]) is not None:
                given = numbers(entry.group, jnp.promote_types(params[i].real.dtype, jnp.float32))
                params[i], own = _step(
                    self.algorithm, self.flags[entry.group], params[i], grad, own, given
                )
            new_state += [own[key] for key in ("step", *entry.buffers)]
        return params, new_state

    def evaluation_weights(
        self, params: list[jax.Array], state: list[jax.Array]
    ) -> list[jax.Array]:
        return params


def numbers_of(algorithm: Algorithm, group: Group) -> dict[str, float]:
    """A group's row of the hyperparameters."""
    lr, decay = float(group["lr"]), float(group["weight_decay"])
    return {"lr": lr, "decay": decay, "shrink": 1 - lr * decay, **algorithm.numbers(group)}


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)  # traced once for each shape
def _step(
    algorithm: Algorithm,
    flags: Flags,
    param: jax.Array,
    grad: jax.Array,
    state: Buffers,
    given: Numbers,
) -> tuple[jax.Array, Buffers]:
    dtype = given["lr"].dtype

    def as_real(array: jax.Array) -> jax.Array:
        """Torch treats a complex number as two real ones."""
        is_complex = jnp.iscomplexobj(array)
        return (jnp.stack([array.real, array.imag]) if is_complex else array).astype(dtype)

    def like_param(array: jax.Array) -> jax.Array:
        return (jax.lax.complex(*array) if jnp.iscomplexobj(param) else array).astype(param.dtype)

    value, grad = as_real(param), as_real(-grad if "maximize" in flags else grad)
    if "decoupled_weight_decay" in flags:
        value *= given["shrink"]
    else:  # zero times an infinite parameter would be NaN
        grad = jnp.where(given["decay"] != 0, grad + given["decay"] * value, grad)
    buffers = {key: as_real(array) for key, array in state.items() if key != "step"}
    step = state["step"] + (given["momentum"] != 0 if algorithm is SGD else 1)
    change, changed = algorithm.update(grad, buffers, step.astype(dtype), given, flags)
    new = {key: like_param(array) for key, array in changed.items()}
    return like_param(value - change), {**state, **new, "step": step}
