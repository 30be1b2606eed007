"""The buffers that a training step on CPU recycles. `_parallel/recycling.py` says why."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxsync._parallel import Launch, ShardedArray, ShardLayout, spare, worth_recycling
from jaxsync._partition import CONVOLUTIONS


class Workspace(NamedTuple):
    #: The last gradients, before and after their sum over the devices. Then each sharded
    #: parameter, as it was before the devices exchanged their parts. None where it is not kept.
    gradients: Sequence[jax.Array | ShardedArray | None] = ()
    activations: Sequence[jax.Array] = ()


def refilled(
    workspace: Workspace, gradients: Sequence[jax.Array | ShardedArray], last: jax.Array
) -> Workspace:
    """What the step returns. `last` is a scalar that is known only after the backward pass."""
    pairs = zip(workspace.gradients, gradients, strict=False)
    return Workspace(
        tuple(None if old is None else new for old, new in pairs),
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
    weights = sum(p.size * p.dtype.itemsize for p in parameters)
    parameters = parameters if worth_recycling([weights]) else ()
    # Gradients appear as activations are freed, and take their place if there are enough. That of
    # an embedding table is too large for any.
    fitting = max(sizes) if sizes and sum(sizes) > 2 * weights else 0
    if sizes:  # padded copies of the largest, as pooling makes them, fit into none of those
        sizes += [max(sizes) * 9 // 8] * 2

    def buffer(shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        return launch.devices.own_copy(np.empty(shape, dtype))

    def like(p: jax.ShapeDtypeStruct, cut: ShardLayout | None) -> jax.Array | ShardedArray | None:
        if p.size * p.dtype.itemsize <= fitting:
            return None
        return cut.place(np.empty(p.shape, p.dtype)) if cut else buffer(p.shape, p.dtype)

    laid_out = [(p, layout_of(p.shape)) for p in parameters]
    gradients = [like(p, None) for p in parameters]
    gradients += [like(p, cut) for p, cut in laid_out]
    gradients += [like(p, cut) for p, cut in laid_out if cut]
    return Workspace(
        tuple(gradients), tuple(buffer((-(-size // 4),), np.float32) for size in sizes)
    )


def _product_bytes(launch: Launch) -> Iterator[int]:
    """The size on one device of the result of each convolution and matrix product."""
    for step in launch.program.plan.steps:
        if step.name in ("dot_general", *CONVOLUTIONS) and (layout := step.outputs[0].layout):
            result = step.outputs[0].value.aval
            yield math.prod(layout.resized(result.shape, launch.split.size)) * result.dtype.itemsize
