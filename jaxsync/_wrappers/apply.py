"""Runs a function of a module on the devices, and keeps the state that it changed."""

import functools
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxsync._batch import (
    Batch,
    flatten_batch,
    read_batch,
    require_rows,
    sharing_odd_arrays,
    without_marks,
)
from jaxsync._core import (
    DeviceLike,
    Devices,
    is_staging,
    is_traced_on_mesh,
    moved_like,
    on_own_devices,
    require_int,
)
from jaxsync._model import ModelState, assign
from jaxsync._parallel import Body, Outputs, Programs, Result, run_forward, unpad, whole_outputs
from jaxsync._partition import repeated_share
from jaxsync._wrappers.settings import Settings, applied, settings_of

#: Held from reading a model's state to writing it back. Wrappers may share modules, and collectives
#: that two threads launch in different orders can deadlock, so there is one lock for all.
state_lock = threading.RLock()


class _NnxArgument:
    """Marks an NNX object among the arguments, such as `Rngs`. It travels with the state."""


class Arguments(NamedTuple):
    args: tuple[object, ...]
    kwargs: dict[str, object]


def run_and_keep_state(
    programs: Programs,
    body: Body,
    model: object,
    state: ModelState,
    batch: Batch,
    devices: Devices,
    counts: tuple[int, ...] | None,
) -> Result:
    """`body` takes the model's arrays and no salt, and its first result is those that changed."""
    state.warn_of_sharded_arrays()
    arrays = state.plain_arrays()
    launch = programs.prepare(body, state.skeleton, batch, devices, counts)
    result = programs.run(launch, shared=(devices.replicate(arrays), ()))
    state.write(model, {i: moved_like(array, arrays[i]) for i, array in result.replicated.items()})
    assign(model, launch.trace.assigned)
    return result


def _call(
    function: Callable[..., object], nodes: dict[str, Any], inputs: Arguments, settings: Settings
) -> object:
    leaves, paths, structure = flatten_batch(inputs, "")
    args, kwargs = structure.unflatten(
        nodes[path] if leaf is _NnxArgument else leaf
        for leaf, path in zip(leaves, paths, strict=True)
    )
    with applied(settings, nodes["module"]):
        return function(nodes["module"], *args, **kwargs)


def _apply(
    programs: Programs,
    module: nnx.Module,
    copies: Sequence[nnx.Module],
    inputs: Sequence[Arguments],
    devices: Devices,
    dim: int,
) -> Result:
    """`inputs` are those of each device, or one for the whole batch."""
    nodes, batch = _nodes_and_batch(module, copies, inputs, dim)
    counts = batch.counts if len(inputs) == len(devices) else None
    return run_and_keep_state(
        programs, run_forward, nodes, ModelState.of(nodes), batch, devices, counts
    )


def _nodes_and_batch(
    module: nnx.Module, copies: Sequence[nnx.Module], inputs: Sequence[Arguments], dim: int
) -> tuple[dict[str, nnx.Module], Batch]:
    nodes = {"module": module}
    batch = require_rows(read_batch([_without_nodes(part, nodes) for part in inputs], "", dim))
    return nodes, batch.with_settings(settings_of(module, copies))


def _without_nodes(inputs: Arguments, nodes: dict[str, nnx.Module]) -> Arguments:
    leaves, paths, structure = flatten_batch(inputs, "")
    for index, (leaf, path) in enumerate(zip(leaves, paths, strict=True)):
        if isinstance(leaf, nnx.Pytree):
            nodes.setdefault(path, leaf)  # type: ignore[arg-type]
            leaves[index] = _NnxArgument
    return structure.unflatten(leaves)


def _moved_to_first(devices: Devices, arrays: list[jax.Array]) -> list[jax.Array]:
    return arrays if is_staging() else jax.device_put(arrays, devices.all[0])


class Applier:
    """Holds compiled programs. To NNX, pickle and `copy` it is a constant; copies start empty."""

    watched_attributes = ()

    def __init__(self) -> None:
        self._programs = Programs(functools.partial(_call, operator.call), has_own_scalars=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Applier)

    def __hash__(self) -> int:
        return 0

    def __reduce__(self) -> tuple[object, ...]:
        return Applier, ()

    def __call__(
        self,
        module: nnx.Module,
        copies: Sequence[nnx.Module],
        inputs: Sequence[Arguments],
        devices: Devices,
        dim: int,
    ) -> Outputs:
        result = _apply(self._programs, module, copies, inputs, devices, dim)
        return unpad(result, functools.partial(_moved_to_first, devices))


@on_own_devices
class ParallelCall:
    """Runs `function(model, *args, **kwargs)` under `jax.pmap`, as if on the whole batch.

    Unlike in `DataParallel`, a scalar output stays one scalar, and an array whose length along
    `dim` is not that of the first array goes to every device whole. State that the call changes
    is written to `model`. The call can be differentiated, and put under `jax.jit`.

    Args:
        function: Takes an NNX module, and then any arguments.
        devices: JAX devices or their ids. By default all of this host's.
        dim: The axis of the arguments that holds their rows.

    Examples:
        >>> call = ParallelCall(lambda model, x: model(x).std())
        >>> call(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), jax.numpy.ones((5, 2))).shape
        ()
    """

    def __init__(
        self,
        function: Callable[..., object],
        devices: Iterable[DeviceLike] | None = None,
        dim: int = 0,
    ) -> None:
        self._function, self._programs = function, Programs(functools.partial(_call, function))
        self._devices, self._dim = Devices.choose_local(devices, "devices"), require_int(dim, "dim")

    def __call__(self, model: nnx.Module, /, *args: object, **kwargs: object) -> Any:
        if is_traced_on_mesh():  # parallel already
            args, kwargs = without_marks((args, kwargs))
            return self._function(model, *args, **kwargs)
        inputs = sharing_odd_arrays(Arguments(args, kwargs), self._dim)
        with state_lock:
            result = _apply(self._programs, model, [model], [inputs], self._devices, self._dim)
        return whole_outputs(result, functools.partial(_moved_to_first, self._devices))

    def repeated_share(self, model: nnx.Module, /, *args: object, **kwargs: object) -> float:
        """The share of this call's multiplications that every device does in full, from 0 to 1.

        It counts matrix products and convolutions. The call is traced, and nothing is run.
        """
        inputs = sharing_odd_arrays(Arguments(args, kwargs), self._dim)
        with state_lock:
            nodes, batch = _nodes_and_batch(model, [model], [inputs], self._dim)
            skeleton = ModelState.of(nodes).skeleton
            launch = self._programs.prepare(run_forward, skeleton, batch, self._devices)
            launch.trace.watch.undo()
            return repeated_share(launch.program.plan)
