"""Trades time for memory, by computing the forward pass again in the backward pass.

Of 100 layers in 10 pieces, the forward pass keeps only the 10 inputs of the pieces. The backward
pass runs one piece again at a time, and so holds 20 activations in place of 100.
"""

import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxsync._partition.planning import Plan
from jaxsync._partition.running.share import Arrays

# A layer is some tens of steps. With n layers, about sqrt(n) pieces need the least memory.
_STEPS_PER_LAYER = 16


def checkpointed(function: Callable[[], Arrays]) -> Arrays:
    """Calls `function` under `jax.checkpoint`, in a way that saves memory on CPU too.

    There XLA merges a recomputation with the first one, unless it lies in a conditional.

    Examples:
        >>> jax.grad(lambda x: checkpointed(lambda: [x * x])[0])(3.0).item()
        6.0
    """
    function, device = jax.checkpoint(function), jax.default_device.value
    if (getattr(device, "platform", device) or jax.default_backend()) != "cpu":
        return function()
    types = jax.eval_shape(function)

    def zeros() -> Arrays:
        with jax.enable_x64(True):  # so that an int64 stays one
            return [lax.full_like(x, 0) for x in types]

    return lax.cond(lax.optimization_barrier(jnp.asarray(True)), function, zeros)


def remat_pieces(plan: Plan) -> list[tuple[Plan, bool]]:
    """Pieces that give about equally many entries, and whether each may run a second time."""
    sizes = [sum(math.prod(v.value.shape) for v in step.outputs if v.layout) for step in plan.steps]
    count = max(2, round(math.sqrt(len(sizes) / _STEPS_PER_LAYER)))
    largest = sum(sizes) // count + 1
    numbers = (total // largest for total in itertools.accumulate(sizes))
    labels = {s: (n, s.op.has_effects) for s, n in zip(plan.steps, numbers, strict=True)}
    groups = [list(steps) for _, steps in itertools.groupby(plan.steps, labels.__getitem__)]
    return [(piece, not piece.steps[0].op.has_effects) for piece in plan.pieces(groups)]
