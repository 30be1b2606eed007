"""Gives PyTorch and JAX the same noise, so that random layers can be compared by value.

Only the generators are replaced, by one fixed pattern. Everything between a layer's call and its
generator runs as it does for users.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_bridge.ops import random as lowerings

aten = torch.ops.aten


def pattern(shape: Sequence[int]) -> np.ndarray:
    """Spread evenly over (0, 1), and exact in float32. The first is small, so something drops."""
    steps = (np.arange(math.prod(shape)) * 2531 + 4090) % 4096
    return ((steps + 0.5) / 4096).reshape(shape)


class FixedNoiseInTorch(TorchDispatchMode):
    """`draws` counts the calls that would have been random."""

    draws = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket in (aten.rand, aten.rand_like):
            noise = pattern(result.shape)
        elif op.overloadpacket in (aten.bernoulli_, aten.bernoulli):
            default = 0.5 if op.overloadpacket is aten.bernoulli_ else args[0]
            chance = torch.as_tensor(args[1] if len(args) > 1 else default, dtype=torch.float64)
            noise = pattern(result.shape) < chance.detach().numpy()
        else:
            return result
        self.draws += 1
        return result.copy_(torch.as_tensor(noise))


@contextlib.contextmanager
def fixed_noise_in_jax() -> Iterator[None]:
    def uniform(key: jax.Array, shape: Sequence[int] = (), dtype: Any = float) -> jax.Array:
        return jnp.asarray(pattern(shape), dtype)

    def kept(bits: lowerings.DropoutBits) -> jax.Array:
        shape = np.broadcast_shapes(bits.rows.shape, bits.columns.shape)
        return jnp.asarray(pattern(shape) < 1 - bits.p)

    with (
        mock.patch.object(jax.random, "uniform", uniform),
        mock.patch.object(lowerings.DropoutBits, "kept", kept),
    ):
        yield
