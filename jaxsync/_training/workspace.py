"""Memory that a training step on CPU keeps from one call to the next.

XLA allocates a step's temporaries anew at every call, and each fresh page faults, which takes up
to a third of the step. But XLA also puts temporaries into donated buffers that the step does not
read. So the step is given such buffers, and returns them for the next.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsync._core import Devices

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


def new_workspace(
    parameters: Sequence[jax.ShapeDtypeStruct], product_bytes: Sequence[int], devices: Devices
) -> Workspace:
    """`product_bytes` are the sizes of the results of the convolutions and matrix products."""
    if sum(p.size * p.dtype.itemsize for p in parameters) < _LEAST_TOTAL_BYTES // 2:
        parameters = ()
    # The backward pass needs each result, and what a norm or an activation made of it.
    sizes = [size for size in product_bytes if size >= _LEAST_BYTES] * 2
    if sum(sizes) < _LEAST_TOTAL_BYTES:
        sizes = []
    gradients = [np.empty(p.shape, p.dtype) for p in parameters] * 2
    activations = [np.empty(-(-size // 4), np.float32) for size in sizes]
    return Workspace(*([devices.own_copy(a) for a in group] for group in (gradients, activations)))
