"""Runs a torch module's replication hook for its converted counterpart.

The hook gets a throwaway torch module, and what it sets there is then set on the converted one.
"""

from collections.abc import Callable
from typing import Any

import jax
import torch

from torch_bridge._base import CallSite, leaves_in, map_arrays, to_jax
from torch_bridge._graph import LoweredGraph, Source, Traced, Value
from torch_bridge._module.call import draw_key, keep_updates
from torch_bridge._module.traced_weights import TracedWeights, traced
from torch_bridge._record import SelectingRecorder, recording
from torch_bridge._state import (
    HOOK,
    Change,
    FlatModel,
    Node,
    Replica,
    argument_dtype,
    changes_since,
    check_same_submodules,
    snapshot,
)


def run_hook(node: Node, ctx: object, copy_id: int) -> None:
    flat = FlatModel(node)
    arrays = [*(weight.array for weight in flat.weights), *leaves_in(ctx)]
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        changes = _run_captured(flat, ctx, copy_id)
    else:
        changes = _run(Replica.with_values(node), ctx, copy_id)
    for number, name, value in changes:
        is_tensor = isinstance(value, torch.Tensor)
        setattr(flat.nodes[number], name, to_jax(value, f"`{name}`") if is_tensor else value)


def _run(replica: Replica, ctx: object, copy_id: int) -> list[Change]:
    before = snapshot(replica)
    getattr(replica.root, HOOK)(ctx, copy_id)
    check_same_submodules(replica)
    return list(changes_since(before, replica))


def _run_captured(flat: FlatModel, ctx: object, copy_id: int) -> list[Change]:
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
    before = snapshot(replica)
    with recording(recorder):
        getattr(replica.root, HOOK)(ctx, copy_id)
    check_same_submodules(replica)
    updates, changes = weights.take_updates(), list(changes_since(before, replica))
    tensors = [x for x in leaves_in([shared, changes]) if isinstance(x, Traced)]
    outputs = [*updates.values(), *(tensor.cell.read() for tensor in tensors)]
    lowered = LoweredGraph(inputs, outputs, flat.axis_name)
    results = lowered(arrays, draw_key(flat) if lowered.is_random else None)
    keep_updates(flat, dict(zip(updates, results, strict=False)))
    known = dict(zip(outputs, results, strict=True))

    def as_array(tensor: torch.Tensor) -> object:
        return known[tensor.cell.read()] if isinstance(tensor, Traced) else tensor

    shared.update({name: _mapped(Traced, as_array, x, ctx) for name, x in shared.items()})
    return [x._replace(value=_mapped(Traced, as_array, x.value, ctx)) for x in changes]


def _mapped(kind: type, function: Callable[[Any], object], value: object, ctx: object) -> object:
    """What holds no `kind` keeps its identity, by which the copies may share it."""
    if value is ctx or not any(isinstance(leaf, kind) for leaf in leaves_in(value)):
        return value
    return map_arrays(lambda x: function(x) if isinstance(x, kind) else x, value)
