"""Memory that a training step on CPU keeps from one call to the next.

XLA allocates a step's temporaries anew at every call, and each fresh page faults, which takes up
to a third of the step. But XLA also puts temporaries into donated buffers that the step does not
read. So the step is given such buffers, and returns them for the next.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsync._parallel import Launch
from jaxsync._rows import CONVOLUTIONS

# Smaller needs are served from memory that the allocator keeps by itself.
_LEAST_TOTAL_BYTES = 8 << 20
_LEAST_BYTES = 128 << 10


class Workspace(NamedTuple):
    #: The last gradients, before and after their sum over the devices.
    gradients: Sequence[jax.Array] = ()
    activations: Sequence[jax.Array] = ()

    def returned(self, gradients: Sequence[jax.Array], last: jax.Array) -> "Workspace":
        """What the step returns. `last` is a scalar that is known only after the backward pass."""
        return Workspace(
            list(gradients) if self.gradients else [],
            [jnp.full_like(buffer, last) for buffer in self.activations],
        )


def new_workspace(parameters: Sequence[jax.ShapeDtypeStruct], launch: Launch) -> Workspace:
    if sum(p.size * p.dtype.itemsize for p in parameters) < _LEAST_TOTAL_BYTES // 2:
        parameters = ()
    # The backward pass needs each result, and what a norm or an activation made of it.
    sizes = [size for size in _product_bytes(launch) if size >= _LEAST_BYTES] * 2
    if sum(sizes) < _LEAST_TOTAL_BYTES:
        sizes = []
    gradients = [np.empty(p.shape, p.dtype) for p in parameters] * 2
    activations = [np.empty(-(-size // 4), np.float32) for size in sizes]
    return Workspace(
        *([launch.devices.own_copy(a) for a in group] for group in (gradients, activations))
    )


def _product_bytes(launch: Launch) -> Iterator[int]:
    """The size on one device of the result of each convolution and matrix product."""
    for step in launch.variant.program.plan.steps:
        if step.name in ("dot_general", *CONVOLUTIONS) and (layout := step.outputs[0].layout):
            result = step.outputs[0].value.aval
            yield math.prod(layout.resized(result.shape, launch.split.size)) * result.dtype.itemsize
