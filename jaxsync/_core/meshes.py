"""Lets code that chooses its own devices be called where a mesh is set.

Under `jax.set_mesh`, every computation must run on all devices of that mesh. A parallel call has
devices of its own, so it steps out of the mesh, and brings its results back onto it. The user's
loaders and callbacks run inside again.
"""

import contextlib
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxsync._core.devices import is_transformed
from jaxsync._core.trees import flatten
from jaxsync._gpu import decorate_entries, keeps_current_gpu, on_callers_gpu

T = TypeVar("T")

_callers_mesh: ContextVar[Mesh | None] = ContextVar("callers_mesh", default=None)


def on_own_devices(target: T) -> T:
    """Like `keeps_current_gpu`, for a function or class that ignores the caller's mesh."""
    return keeps_current_gpu(decorate_entries(_outside_mesh, target))


def as_caller(function: Callable[..., T], *args: Any) -> T:
    """Calls the user's code, such as a loader or a callback, with the GPU and mesh that it had."""
    mesh = _callers_mesh.get()
    with contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh):
        return on_callers_gpu(function, *args)


def is_traced_on_mesh() -> bool:
    """Whether this runs under `jit` or `grad` where a mesh is set, which cannot be left there."""
    return is_transformed() and not jax.sharding.get_abstract_mesh().empty


def _outside_mesh(function: Any) -> Any:
    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        if (mesh := _mesh_to_leave()) is None:
            return function(*args, **kwargs)
        token = _callers_mesh.set(mesh)
        try:
            with jax.set_mesh(None):
                return _moved_onto(mesh, function(*args, **kwargs))
        finally:
            _callers_mesh.reset(token)

    return call


def _mesh_to_leave() -> Mesh | None:
    if jax.sharding.get_abstract_mesh().empty:
        return None
    try:
        mesh = jax.sharding.get_mesh()
    except ValueError:  # under a transformation
        return None
    return None if mesh.empty else mesh


def _moved_onto(mesh: Mesh, result: object) -> object:
    """An array that is tied to other devices could not be used on the mesh."""
    leaves, _, structure = flatten(result, "output")
    if not any(tied := [isinstance(leaf, jax.Array) and leaf.committed for leaf in leaves]):
        return result
    everywhere = NamedSharding(mesh, PartitionSpec())
    return structure.unflatten(
        jax.device_put(leaf, everywhere) if is_tied else leaf
        for leaf, is_tied in zip(leaves, tied, strict=True)
    )


def without_explicit_axes(leaf: Any) -> Any:
    """An array's same buffers, on a mesh where the compiler shards its slices and reshapes."""
    if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array):
        return leaf
    mesh: Any = getattr(leaf.sharding, "mesh", None)
    if mesh is None or not mesh.explicit_axes or is_traced_on_mesh():
        return leaf
    automatic = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
    return jax.device_put(leaf, NamedSharding(automatic, leaf.sharding.spec))  # type: ignore[attr-defined]
