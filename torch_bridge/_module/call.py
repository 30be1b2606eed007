"""Calls a method of a converted module: finds or captures its graph, runs it, keeps the state."""

import copy
from typing import Any

import jax
import numpy as np
import torch
from flax import nnx
from jax import lax

from jaxsync.extend import Structure, is_array
from torch_bridge._base import (
    CaptureError,
    autocast_dtype,
    flatten_call,
    jax_dtype,
    registry_revision,
    to_jax,
)
from torch_bridge._graph import Value
from torch_bridge._module.capture import ArraySpec, Capture, Submodule, capture
from torch_bridge._record import recording_lock
from torch_bridge._state import (
    Fingerprints,
    FlatModel,
    Node,
    argument_dtype,
    flip_trainability,
    is_immutable,
)

MAX_CAPTURES = 64


def call(node: Node, method: str, /, *args: Any, **kwargs: Any) -> Any:
    flat = FlatModel(node)
    given, paths, structure = flatten_call(args, kwargs)
    arrays, leaves = [], []
    for path, leaf in zip(paths, given, strict=True):
        if isinstance(leaf, nnx.Variable):
            leaf = leaf[...]
        if isinstance(leaf, nnx.Module | torch.nn.Module):
            raise TypeError(f"`{path}` is a module. Make it a submodule of the one it is given to.")
        if is_array(leaf):
            arrays.append(leaf if isinstance(leaf, jax.Array) else to_jax(leaf, f"`{path}`"))
            leaf = ArraySpec(tuple(leaf.shape), _dtype_in_torch(arrays[-1], flat))
        leaves.append(leaf)

    captured = _find_or_capture(flat, method, leaves, structure)
    results = iter(_run(captured, flat, [*(weight.array for weight in flat.weights), *arrays]))
    result = captured.structure.unflatten(
        next(results)
        if isinstance(leaf, Value)
        else flat.nodes[leaf.node]
        if isinstance(leaf, Submodule)
        else leaf
        for leaf in captured.leaves
    )
    _keep_state(captured, flat, list(results))
    return result


def _dtype_in_torch(array: jax.Array, flat: FlatModel) -> torch.dtype:
    if array.dtype == np.float32 == jax_dtype(torch.float64):
        floats = {weight.dtype for weight in flat.weights if weight.dtype.is_floating_point}
        if floats == {torch.float64}:  # a float64 model that runs without x64
            return torch.float64
    return argument_dtype(array.dtype)


def _find_or_capture(
    flat: FlatModel, method: str, leaves: list[Any], structure: Structure
) -> Capture:
    captures = flat.nodes[0]._origin.captures
    settings = (
        registry_revision(),
        torch.get_default_dtype(),
        jax_dtype(torch.int64),
        autocast_dtype(),
    )
    key = method, structure, tuple(map(Fingerprints(), leaves)), flat.key(), settings
    if (captured := captures.get(key)) is None:
        with recording_lock:
            if (captured := captures.get(key)) is None:
                captured = capture(flat, method, leaves, structure)
                if captured.is_reusable:
                    captures[key] = captured
                if len(captures) > MAX_CAPTURES:
                    del captures[next(iter(captures))]
    return captured


def _run(captured: Capture, flat: FlatModel, arrays: list[Any]) -> list[jax.Array]:
    lowered = captured.lowered
    if not lowered.outputs:
        return []
    arrays = [
        x if value in lowered.used else None
        for value, x in zip(lowered.inputs, arrays, strict=True)
    ]
    device = _device_index(lowered.axis_name)
    key = None
    if lowered.is_random:
        key = _random_stream(flat)()
        key = key if device is None else jax.random.fold_in(key, device)
    # Inside someone else's trace, batch norm has to see the enclosing map and its padding.
    is_eager = device is None and all(map(_is_concrete, [*arrays, key]))
    return (lowered.compiled if is_eager else lowered)(arrays, key)


def _random_stream(flat: FlatModel) -> nnx.RngStream:
    for node in flat.nodes:
        if "_rngs" in vars(node):
            return vars(node)["_rngs"]
    name = type(flat.nodes[0]._origin.module).__name__
    raise CaptureError(f"This {name} was not random when it was converted. Convert it again.")


def _device_index(axis_name: str | None) -> jax.Array | None:
    try:
        return lax.axis_index("batch" if axis_name is None else axis_name)
    except NameError:
        return None


def _is_concrete(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer) or array.to_concrete_value() is not None


def _keep_state(captured: Capture, flat: FlatModel, updates: list[jax.Array]) -> None:
    for position, array in zip(captured.updated, updates, strict=True):
        weight = flat.weights[position]
        array = lax.stop_gradient(array).astype(weight.array.dtype)
        if isinstance(weight.holder, nnx.Variable):
            weight.holder.set_value(array)
            continue
        for node, positions in zip(flat.nodes, flat.positions, strict=True):
            for name in (name for name in positions if positions[name] == position):
                setattr(node, name, array)
    flip_trainability(flat, captured.flipped)
    for number, name, value in captured.assigned:
        setattr(flat.nodes[number], name, value if is_immutable(value) else copy.copy(value))
