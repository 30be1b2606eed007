"""Calls a method of a converted module: finds or captures its graph, runs it, keeps the state."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import jax
import numpy as np
import torch
from flax import nnx
from jax import lax
from torch.nn.modules.module import _has_any_global_hook

from jaxsync.extend import (
    LRU,
    Checked,
    Flat,
    Structure,
    depends_on,
    enforce,
    in_parallel_call,
    is_array,
    is_stand_in,
    keeps_current_gpu,
    next_key,
    unwatched,
)
from torch_bridge._base import (
    CaptureError,
    autocast_dtype,
    autocast_policy,
    flatten_call,
    jax_dtype,
    to_jax,
)
from torch_bridge._graph import LoweredGraph, Value
from torch_bridge._module.arguments import apply_edits
from torch_bridge._module.capture import (
    ArraySpec,
    Capture,
    Submodule,
    UnlistedModule,
    capture,
)
from torch_bridge._module.effects import is_under_jit
from torch_bridge._record import recording_lock, torch_settings
from torch_bridge._state import (
    FlatModel,
    Frozen,
    Node,
    argument_dtype,
    captured_replica,
    fingerprint,
    rebuilt_in_grad_mode,
    set_trainable,
)

#: For one signature, this many graphs are kept, each for other values of the code's globals.
_MAX_VARIANTS = 4

#: Graphs that have run outside any trace, so that an equal one needs no new compilation.
_compiled = LRU[Hashable, LoweredGraph](64)


@keeps_current_gpu
def call(node: Node, method: str, /, *args: object, **kwargs: object) -> Any:
    if (replica := captured_replica.get()) is not None:  # called from torch code
        if id(node) not in replica.by_node:
            raise UnlistedModule(node)
        module = replica.by_node[id(node)]
        if method in vars(node) and method not in vars(node._origin.module):
            return getattr(type(module), method)(module, *args, **kwargs)  # from its replacement
        return getattr(module, method)(*args, **kwargs)
    with bridging():
        flat, given = FlatModel(node), flatten_call(args, kwargs)
        arrays, leaves = read_arguments(given, flat)
        try:
            captured = _find_or_capture(flat, method, leaves, given.structure)
        except UnlistedModule as found:
            raise CaptureError(
                f"The module calls a converted {found.node.__class__.__name__} that is not one of "
                "its submodules. Assign it to an attribute of the converted module."
            ) from None
        return replay(captured, flat, arrays, (args, kwargs))


def bridging() -> contextlib.AbstractContextManager[object]:
    """Hides the bridge's own code from an enclosing watch. The capture's watch joins that one."""
    depends_on("torch's settings", torch_settings)
    depends_on("torch's global hooks", _has_any_global_hook)
    return unwatched()


def read_arguments(
    given: Flat, flat: FlatModel, takes_modules: bool = False
) -> tuple[list[jax.Array], list[object]]:
    """The arrays, and all leaves with a stand-in for each array and each converted module."""
    arrays, leaves, device = [], [], flat.device(given.leaves)
    for path, leaf in zip(given.paths, given.leaves, strict=True):
        if isinstance(leaf, nnx.Variable):
            leaf = leaf[...]
        if isinstance(leaf, nnx.Module | torch.nn.Module) and not takes_modules:
            raise TypeError(f"`{path}` is a module. Make it a submodule of the one it is given to.")
        if isinstance(leaf, Node):
            leaf = Submodule([id(node) for node in flat.nodes].index(id(leaf)))
        elif isinstance(leaf, nnx.Module):
            raise TypeError(
                f"`{path}` is a {type(leaf).__name__}, a Flax module, which torch code cannot "
                "call. Pass the converted modules in it, or call it first and pass its output."
            )
        elif is_array(leaf):
            if any(map(jax.export.is_symbolic_dim, leaf.shape)):
                raise CaptureError(
                    f"`{path}` has the symbolic shape {leaf.shape}, but torch code needs numbers. "
                    "Export for each size. For any number of rows, put the model in eval mode and "
                    "export `jax.vmap(lambda row: model(row[None])[0])`."
                )
            arrays.append(leaf if isinstance(leaf, jax.Array) else to_jax(leaf, f"`{path}`"))
            leaf = ArraySpec(tuple(leaf.shape), _dtype_in_torch(arrays[-1], flat), device)
        leaves.append(leaf)
    return arrays, leaves


def replay(
    captured: Capture,
    flat: FlatModel,
    arrays: list[jax.Array],
    arguments: object,
    draw: Callable[[], jax.Array] | None = None,
) -> Any:
    """Runs the graph on the model's weights and `arrays`, and keeps all that it changes."""
    draw = draw or functools.partial(draw_key, flat)
    # A loss may freeze a layer for one call, after the gradient's parameters have been chosen.
    weights = [_frozen(x.array) if type(x.holder) is Frozen else x.array for x in flat.weights]
    outputs, checked = _run(captured, [*weights, *arrays], draw)
    returned = len(outputs) - len(captured.updated)
    if checked:
        outputs[:returned] = enforce(checked, outputs[:returned])
    if not torch.is_grad_enabled() and _was_transformed_with_gradients(flat):
        outputs[:returned] = map(_without_gradient, outputs[:returned])
    results = iter(outputs)
    result, edits = captured.structure.unflatten(
        next(results)
        if isinstance(leaf, Value)
        else flat.nodes[leaf.node]
        if isinstance(leaf, Submodule)
        else leaf
        for leaf in captured.leaves
    )
    keep_updates(flat, dict(zip(captured.updated, results, strict=True)))
    apply_edits(edits, arguments)
    for weight in (flat.weights[position] for position in captured.flipped):
        set_trainable(weight.holder, not weight.is_trained)  # type: ignore[arg-type]
    for change in captured.assigned:
        setattr(flat.nodes[change.node], change.name, change.value)
    return result


def _frozen(array: jax.Array) -> jax.Array:
    return lax.stop_gradient(array) if isinstance(array, jax.core.Tracer) else array


def _was_transformed_with_gradients(flat: FlatModel) -> bool:
    """Tells a `torch.no_grad()` inside a loss from one around the whole program."""
    is_traced = any(isinstance(weight.array, jax.core.Tracer) for weight in flat.weights[:1])
    return is_traced and rebuilt_in_grad_mode.get(flat.nodes[0], False)


def _refuse_gradient(*_: object) -> NoReturn:
    raise TypeError(
        "The loss calls a converted model under `torch.no_grad()`, which JAX ignores. Put "
        "`jax.lax.stop_gradient` around the result, or the loss in `torch_bridge.function`."
    )


_without_gradient = jax.custom_vjp(lambda x: x)
_without_gradient.defvjp(lambda x: (x, None), _refuse_gradient)


def _dtype_in_torch(array: jax.Array, flat: FlatModel) -> torch.dtype:
    if array.dtype == np.float32 == jax_dtype(torch.float64):
        floats = {weight.dtype for weight in flat.weights if weight.dtype.is_floating_point}
        if floats == {torch.float64}:  # a float64 model that runs without x64
            return torch.float64
    return argument_dtype(array.dtype)


def _find_or_capture(
    flat: FlatModel, method: str, leaves: list[object], structure: Structure
) -> Capture:
    # Looking a stand-in up in the cache would count as a use of it.
    if any(map(is_stand_in, leaves)) or _has_any_global_hook():
        return capture(flat, method, leaves, structure)
    settings = torch_settings(), jax_dtype(torch.int64), autocast_dtype(), autocast_policy()
    key = method, structure, fingerprint(leaves), flat.key(), settings
    with recording_lock:
        captures = flat.nodes[0]._origin.captures
        variants = captures.get(key) or deque(maxlen=_MAX_VARIANTS)
        for captured in variants:
            if not captured.watch.reason_to_rerun():
                return captured
        captured = capture(flat, method, leaves, structure)
        if captured.watch is not None:
            variants.appendleft(captured)
            captures[key] = variants
    return captured


def _run(
    captured: Capture, arrays: list[Any], draw: Callable[[], jax.Array]
) -> tuple[list[jax.Array], Checked | None]:
    lowered = captured.lowered
    if not lowered.used:
        return [], None
    arrays = [
        x if value in lowered.used else None
        for value, x in zip(lowered.inputs, arrays, strict=True)
    ]
    device = _device_index(lowered.axis_name)
    key = None
    if lowered.is_random:
        key = draw()
        key = key if device is None else jax.random.fold_in(key, device)
    # Inside someone else's trace, batch norm has to see the enclosing map or parallel call.
    is_eager = device is None and not in_parallel_call() and all(map(_is_concrete, [*arrays, key]))
    if is_eager and "compiled" not in vars(lowered):
        signature = lowered.signature(), jax_dtype(torch.int64)
        lowered.compiled = (_compiled.get(signature) or lowered).compiled
        _compiled[signature] = lowered
    return (lowered.compiled if is_eager else lowered.run)(arrays, key, tuple(captured.updated))


def draw_key(flat: FlatModel) -> jax.Array:
    """A key from the model's stream. A function that draws may be given a model without one."""
    for node in flat.nodes:
        if "_rngs" in vars(node):
            return vars(node)["_rngs"]()
    if (key := next_key()) is not None:
        return key
    if is_under_jit():
        raise CaptureError(
            "This call draws random numbers, but its model has no random stream, and a compiled "
            "function would repeat its first draw. Pass `rngs=nnx.Rngs(0)` to a function from "
            "`torch_bridge.function`. Convert again a model that was not random when converted."
        )
    return jax.random.key(int(torch.randint(2**31, ())))


def _device_index(axis_name: str | None) -> jax.Array | None:
    """In a map of the user's own, each device must draw other numbers."""
    if in_parallel_call():
        return None
    try:
        return lax.axis_index("batch" if axis_name is None else axis_name)
    except NameError:
        return None


def _is_concrete(array: object) -> bool:
    return not isinstance(array, jax.core.Tracer) or array.to_concrete_value() is not None


def keep_updates(flat: FlatModel, updates: dict[int, jax.Array]) -> None:
    """Gives new values to the weights at these positions."""
    for position, array in updates.items():
        weight = flat.weights[position]
        array = lax.stop_gradient(array) if array.dtype.kind != "i" else array
        array = array if array.dtype == (dtype := jax_dtype(weight.dtype)) else array.astype(dtype)
        if isinstance(weight.holder, nnx.Variable):
            weight.holder.set_value(array)
        else:
            flat.assign({position: array})
