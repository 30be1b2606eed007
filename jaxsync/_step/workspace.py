"""The buffers that a training step on CPU recycles. `_parallel/recycling.py` says why."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxsync._parallel import Launch, ShardedArray, ShardLayout, spare, worth_recycling
from jaxsync._partition import CONVOLUTIONS

Buffer = jax.Array | ShardedArray


class Workspace(NamedTuple):
    #: For a large parameter, by position, its last gradient. If it is sharded, then also the
    #: parameter itself, as it was before the devices exchanged their parts.
    parameters: Mapping[int, Sequence[Buffer]] = {}
    activations: Sequence[jax.Array] = ()


def refilled(
    workspace: Workspace, results: Mapping[int, Sequence[Buffer | None]], last: jax.Array
) -> Workspace:
    """What the step returns. `last` is a scalar that is known only after the backward pass."""
    return Workspace(
        {
            i: [old if new is None else new for old, new in zip(olds, results[i], strict=False)]
            for i, olds in workspace.parameters.items()
        },
        tuple(spare(buffer, last) for buffer in workspace.activations),
    )


def new_workspace(
    parameters: Sequence[jax.ShapeDtypeStruct],
    launch: Launch,
    layout_of: Callable[[tuple[int, ...]], ShardLayout | None],
) -> Workspace:
    # The backward pass needs each result, and what a norm or an activation made of it.
    products = list(_product_bytes(launch))
    sizes = [products[position] for position in worth_recycling(products)] * 2
    weights = [p.size * p.dtype.itemsize for p in parameters]
    # Gradients appear as activations are freed, and take their place if there are enough. That of
    # an embedding table is too large for any.
    fitting = max(sizes) if sum(sizes) > 2 * sum(weights) else 0
    if sizes:  # padded copies of the largest, as pooling makes them, fit into none of those
        sizes += [max(sizes) * 9 // 8] * 2
    large = [i for i in worth_recycling(weights) if weights[i] > fitting]
    # A device's own addend lives only until it is summed, so the gradients take turns in these.
    sizes += sorted(weights[i] for i in large)[-2:] * (len(launch.devices) > 1)

    def buffer(shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        return launch.devices.own_copy(np.empty(shape, dtype))

    def buffers_of(p: jax.ShapeDtypeStruct) -> list[Buffer]:
        if cut := layout_of(p.shape):
            return [cut.place(np.empty(p.shape, p.dtype)) for _ in range(2)]
        return [buffer(p.shape, p.dtype)]

    return Workspace(
        {i: buffers_of(parameters[i]) for i in large},
        tuple(buffer((-(-size // 4),), np.float32) for size in sizes),
    )


def _product_bytes(launch: Launch) -> Iterator[int]:
    """The size on one device of the result of each convolution and matrix product."""
    for step in launch.program.plan.steps:
        if step.name in ("dot_general", *CONVOLUTIONS) and (layout := step.outputs[0].layout):
            result = step.outputs[0].value.aval
            yield math.prod(layout.resized(result.shape, launch.split.size)) * result.dtype.itemsize
