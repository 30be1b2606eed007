"""Runs a graph on a mesh with explicit axes.

There JAX wants to be told how each gather, reshape and product is sharded, and torch code does not
say. So the compiler decides inside the graph, and only its outputs are given a sharding. That
choice cannot change a value. An output takes it from the sharded argument, axis by axis:

    images (8@data, 3, 32@height, 32)  ->  masks (8@data, 21, 16@height, 16), logits (8@data, 10)
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from torch_bridge._graph.graph import Source, Value


def with_automatic_sharding(
    run: Callable[..., Any],
    inputs: dict[Value, jax.Array | None],
    outputs: Sequence[Value],
    updated: Sequence[int],
) -> Callable[..., Any]:
    """`run` returns the arrays of `outputs`, and a tree that is the same on all devices.

    The last outputs are new values for the inputs at `updated`, and are sharded as those were.
    """
    types = {value: jax.typeof(x) for value, x in inputs.items() if x is not None}
    meshes = [jax.sharding.get_abstract_mesh(), *(x.sharding.mesh for x in types.values())]
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
        return run
    arguments = [x for value, x in types.items() if value.sources & Source.ARGUMENT]
    likes = [max(arguments, key=lambda x: sum(map(bool, x.sharding.spec)), default=None)]
    likes = likes * (len(outputs) - len(updated)) + [types.get(list(inputs)[i]) for i in updated]
    shardings = [
        NamedSharding(mesh, _spec_like(like, value.shape))
        for like, value in zip(likes, outputs, strict=True)
    ]
    return jax.sharding.auto_axes(
        run, axes=mesh.explicit_axes, out_sharding=(shardings, NamedSharding(mesh, PartitionSpec()))
    )


def _spec_like(argument: Any, shape: Sequence[int]) -> PartitionSpec:
    if argument is None:
        return PartitionSpec()
    spec, shard = [], argument.sharding.shard_shape(argument.shape)
    for axis, size in enumerate(shape[: argument.ndim]):
        pieces = argument.shape[axis] // max(shard[axis], 1) or 1
        is_resized = len(shape) == argument.ndim and size % pieces == 0
        spec.append(
            argument.sharding.spec[axis] if is_resized or size == argument.shape[axis] else None
        )
    return PartitionSpec(*spec)
