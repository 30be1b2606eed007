"""Runs a module on the devices, given each device's arguments, and keeps the state it changed."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxsync._core import Devices, is_staging, moved_like
from jaxsync._model import ModelState, assign
from jaxsync._parallel import (
    Outputs,
    Programs,
    flatten_batch,
    read_batch,
    require_rows,
    run_forward,
    unpad,
)
from jaxsync._wrappers.settings import Settings, applied, settings_of

#: Held from reading a model's state to writing it back. Wrappers may share modules, and collectives
#: that two threads launch in different orders can deadlock, so there is one lock for all.
state_lock = threading.RLock()


class _Node:
    """Marks an NNX object among the arguments, such as `Rngs`. It travels with the state."""


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _call(nodes: dict[str, Any], inputs: Arguments, settings: Settings) -> Any:
    leaves, paths, structure = flatten_batch(inputs, "")
    args, kwargs = structure.unflatten(
        nodes[path] if leaf is _Node else leaf for leaf, path in zip(leaves, paths, strict=True)
    )
    with applied(settings, nodes["module"]):
        return nodes["module"](*args, **kwargs)


class Applier:
    """Holds compiled programs. To NNX, pickle and `copy` it is a constant; copies start empty."""

    def __init__(self) -> None:
        self._programs = Programs(_call, gathers=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Applier)

    def __hash__(self) -> int:
        return 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Applier, ()

    def __call__(
        self,
        module: nnx.Module,
        copies: Sequence[nnx.Module],
        inputs: Sequence[Arguments],
        devices: Devices,
        dim: int,
    ) -> Outputs:
        nodes = {"module": module}
        parts = [_without_nodes(part, nodes) for part in inputs]
        batch = require_rows(read_batch(parts, "", dim))
        batch = batch.with_settings(settings_of(module, copies))
        state = ModelState.of(nodes)
        program = self._programs.find(state.skeleton, batch, devices)
        arrays = state.plain_arrays()
        result = program.run(
            run_forward, batch, batch.counts, shared=(devices.replicate(arrays), ())
        )
        changed, _ = result.replicated
        state.write(
            nodes, {slot: moved_like(array, arrays[slot]) for slot, array in changed.items()}
        )
        assign(nodes, program.assigned)
        first = devices.all[0]
        return unpad(
            program, result, batch, lambda x: x if is_staging() else jax.device_put(x, first)
        )


def _without_nodes(inputs: Arguments, nodes: dict[str, Any]) -> Arguments:
    leaves, paths, structure = flatten_batch(inputs, "")
    for index, (leaf, path) in enumerate(zip(leaves, paths, strict=True)):
        if isinstance(leaf, nnx.Pytree):
            nodes.setdefault(path, leaf)
            leaves[index] = _Node
    return structure.unflatten(leaves)
