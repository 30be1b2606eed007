"""Runs a torch module's replication hook for its converted counterpart.

The hook gets a throwaway torch module, and what it sets there is then set on the converted one.
"""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import torch

from torch_bridge._base import CallSite, CaptureError, leaves_in, map_arrays, to_jax
from torch_bridge._graph import LoweredGraph, Source, Traced, Value
from torch_bridge._module.call import draw_key, keep_updates
from torch_bridge._module.traced_weights import TracedWeights, traced
from torch_bridge._record import SelectingRecorder, recording
from torch_bridge._state import (
    HOOK,
    FlatModel,
    Node,
    Replica,
    argument_dtype,
    fingerprint,
    join,
)

#: A module's position, an attribute's name, and its new value.
_Change = tuple[int, str, Any]


def run_hook(node: Node, ctx: object, copy_id: int) -> None:
    flat = FlatModel(node)
    arrays = [*(weight.array for weight in flat.weights), *leaves_in(ctx)]
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        changes = _run_captured(flat, ctx, copy_id)
    else:
        changed = _watching(replica := Replica.with_values(node))
        getattr(replica.root, HOOK)(ctx, copy_id)
        changes = changed()
    for number, name, value in changes:
        is_tensor = isinstance(value, torch.Tensor)
        setattr(flat.nodes[number], name, to_jax(value, f"`{name}`") if is_tensor else value)


def _watching(replica: Replica) -> Callable[[], list[_Change]]:
    """Gives a function that lists the attributes which have changed since."""

    def summary() -> dict[tuple[int, str], tuple[Hashable, object]]:
        held = enumerate(zip(replica.attributes(), replica.modules, strict=True))
        return {
            (number, name): (fingerprint(x), x)
            for number, (attributes, module) in held
            for name, x in (attributes | module._modules).items()
        }

    def changes() -> list[_Change]:
        now = summary().items()
        found = [(*place, x) for place, (key, x) in now if key != before.get(place, [None])[0]]
        for number, name, _ in found:
            if name in replica.modules[number]._modules:
                path = join(replica.flat.full_path(number), name)
                raise CaptureError(
                    f"The hook replaces the submodule `{path}`. "
                    "Do that before `convert`, or assign a torch module to the converted one."
                )
        return found

    before = summary()
    return changes


def _run_captured(flat: FlatModel, ctx: object, copy_id: int) -> list[_Change]:
    """Under `grad` or `jit` the weights have no values, so the hook's tensors are a graph."""
    recorder = SelectingRecorder()
    recorder.begin_run(lambda: CallSite(flat.full_path(0), HOOK))
    weights = TracedWeights(flat, recorder)
    replica, arrays = weights.replica, [weight.array for weight in flat.weights]
    inputs = list(weights.inputs)

    def as_tensor(array: jax.Array) -> Traced:
        arrays.append(array if isinstance(array, jax.Array) else to_jax(array))
        inputs.append(Value(array.shape, argument_dtype(arrays[-1].dtype), Source.ARGUMENT))
        return traced(inputs[-1])

    shared = getattr(ctx, "__dict__", {})
    shared.update({name: _mapped(jax.Array, as_tensor, x, ctx) for name, x in shared.items()})
    changed = _watching(replica)
    with recording(recorder):
        getattr(replica.root, HOOK)(ctx, copy_id)
    updates, changes = weights.take_updates(), changed()
    tensors = [x for x in leaves_in([shared, changes]) if isinstance(x, Traced)]
    outputs = [*updates.values(), *(tensor.cell.read() for tensor in tensors)]
    lowered = LoweredGraph(inputs, outputs, flat.axis_name)
    results = lowered(arrays, draw_key(flat) if lowered.is_random else None)
    keep_updates(flat, dict(zip(updates, results, strict=False)))
    known = dict(zip(outputs, results, strict=True))

    def as_array(tensor: torch.Tensor) -> object:
        return known[tensor.cell.read()] if isinstance(tensor, Traced) else tensor

    shared.update({name: _mapped(Traced, as_array, x, ctx) for name, x in shared.items()})
    return [(number, name, _mapped(Traced, as_array, x, ctx)) for number, name, x in changes]


def _mapped(kind: type, function: Callable[[Any], object], value: object, ctx: object) -> object:
    """What holds no `kind` keeps its identity, by which the copies may share it."""
    if value is ctx or not any(isinstance(leaf, kind) for leaf in leaves_in(value)):
        return value
    return map_arrays(lambda x: function(x) if isinstance(x, kind) else x, value)
