"""Calls a method of a converted module: finds or captures its program, runs it, keeps the state."""

import copy
from typing import Any

import jax
import numpy as np
import torch
from flax import nnx
from jax import lax

from torch_bridge._base import (
    CaptureError,
    Tree,
    autocast_dtype,
    flatten,
    is_array,
    jax_dtype,
    revision,
    to_jax,
)
from torch_bridge._graph import Value
from torch_bridge._module.capture import ArraySpec, Capture, Submodule, capture
from torch_bridge._record import lock
from torch_bridge._state import (
    Fingerprints,
    Node,
    Survey,
    argument_dtype,
    flip_trainability,
    is_immutable,
)

MAX_CAPTURES = 64


def call(node: Node, method: str, /, *args: Any, **kwargs: Any) -> Any:
    survey = Survey(node)
    positional, positional_tree = flatten(args, "args")
    named, named_tree = flatten(kwargs, "kwargs")
    tree = flatten(((), ()), "")[1]._replace(children=(positional_tree, named_tree))
    arrays, leaves = [], []
    for path, leaf in (positional | named).items():
        if isinstance(leaf, nnx.Variable):
            leaf = leaf[...]
        if isinstance(leaf, nnx.Module | torch.nn.Module):
            raise TypeError(f"`{path}` is a module. Make it a submodule of the one it is given to.")
        if is_array(leaf):
            arrays.append(leaf if isinstance(leaf, jax.Array) else to_jax(leaf, f"`{path}`"))
            leaf = ArraySpec(tuple(leaf.shape), _dtype_in_torch(arrays[-1], survey))
        leaves.append(leaf)

    captured = _find_or_capture(survey, method, leaves, tree)
    results = iter(_run(captured, survey, [*(weight.array for weight in survey.weights), *arrays]))
    result = captured.tree.fill(
        next(results)
        if isinstance(leaf, Value)
        else survey.nodes[leaf.node]
        if isinstance(leaf, Submodule)
        else leaf
        for leaf in captured.leaves
    )
    _keep_state(captured, survey, list(results))
    return result


def _dtype_in_torch(array: jax.Array, survey: Survey) -> torch.dtype:
    if array.dtype == np.float32 == jax_dtype(torch.float64):
        floats = {weight.dtype for weight in survey.weights if weight.dtype.is_floating_point}
        if floats == {torch.float64}:  # a float64 model that runs without x64
            return torch.float64
    return argument_dtype(array.dtype)


def _find_or_capture(survey: Survey, method: str, leaves: list[Any], tree: Tree) -> Capture:
    captures = survey.nodes[0]._origin.captures
    settings = revision(), torch.get_default_dtype(), jax_dtype(torch.int64), autocast_dtype()
    key = method, tree, tuple(map(Fingerprints(), leaves)), survey.key(), settings
    if (captured := captures.get(key)) is None:
        with lock:
            if (captured := captures.get(key)) is None:
                captured = capture(survey, method, leaves, tree)
                if captured.is_reusable:
                    captures[key] = captured
                if len(captures) > MAX_CAPTURES:
                    del captures[next(iter(captures))]
    return captured


def _run(captured: Capture, survey: Survey, arrays: list[Any]) -> list[jax.Array]:
    program = captured.program
    if not program.outputs:
        return []
    arrays = [
        x if value in program.used else None
        for value, x in zip(program.inputs, arrays, strict=True)
    ]
    device = _device_index(program.axis_name)
    key = None
    if program.is_random:
        key = _random_stream(survey)()
        key = key if device is None else jax.random.fold_in(key, device)
    # Inside someone else's trace, batch norm has to see the enclosing map and its padding.
    is_eager = device is None and all(map(_is_concrete, [*arrays, key]))
    return (program.compiled if is_eager else program)(arrays, key)


def _random_stream(survey: Survey) -> nnx.RngStream:
    for node in survey.nodes:
        if "_rngs" in vars(node):
            return vars(node)["_rngs"]
    name = type(survey.nodes[0]._origin.module).__name__
    raise CaptureError(f"This {name} was not random when it was converted. Convert it again.")


def _device_index(axis_name: str | None) -> jax.Array | None:
    try:
        return lax.axis_index("batch" if axis_name is None else axis_name)
    except NameError:
        return None


def _is_concrete(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer) or array.to_concrete_value() is not None


def _keep_state(captured: Capture, survey: Survey, updates: list[jax.Array]) -> None:
    for position, array in zip(captured.updated, updates, strict=True):
        weight = survey.weights[position]
        array = lax.stop_gradient(array).astype(weight.array.dtype)
        if isinstance(weight.holder, nnx.Variable):
            weight.holder.set_value(array)
            continue
        for node, positions in zip(survey.nodes, survey.positions, strict=True):
            for name in (name for name in positions if positions[name] == position):
                setattr(node, name, array)
    flip_trainability(survey, captured.flipped)
    for number, name, value in captured.assigned:
        setattr(survey.nodes[number], name, value if is_immutable(value) else copy.copy(value))
