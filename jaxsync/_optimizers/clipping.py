"""`clip_grad_norm`, which applies once to the gradient of each update."""

import copy
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from jaxsync._core import at_least_float32

Tree = TypeVar("Tree")


def clipped(grads: Tree, most: float | None) -> Tree:
    """With the formula of `torch.nn.utils.clip_grad_norm_`."""
    if most is None:
        return grads
    wide = (grad.astype(at_least_float32(grad.dtype)) for grad in jax.tree.leaves(grads))
    norm = jnp.sqrt(sum((grad * grad.conj()).real.sum() for grad in wide))
    factor = jnp.minimum(1, most / (norm + 1e-6))
    return jax.tree.map(lambda grad: (grad * factor).astype(grad.dtype), grads)


def clipping_inside(accumulating: optax.GradientTransformation, most: float) -> Any:
    """A copy of an `optax.MultiSteps` that clips what it has accumulated, with the same state."""
    if not isinstance(steps := getattr(accumulating.update, "__self__", None), optax.MultiSteps):
        raise ValueError(
            "`clip_grad_norm` applies once for each update, but this optimizer accumulates "
            "gradients in one of its parts. Make `optax.MultiSteps` the outermost transformation, "
            "or chain `optax.clip_by_global_norm` after the accumulation."
        )
    inner, steps = steps.inner_opt, copy.copy(steps)

    def update(grads: optax.Updates, *args: Any, **kwargs: Any) -> Any:
        return inner.update(clipped(grads, most), *args, **kwargs)

    steps._opt = optax.GradientTransformationExtraArgs(inner.init, update)  # it has no setter
    return steps
