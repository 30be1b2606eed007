"""`clip_grad_norm`, which applies once to the gradient of each update."""

import copy
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from jaxsync._core import at_least_float32

Tree = TypeVar("Tree")


def norm_of(grads: object) -> jax.Array:
    """The 2-norm of all their entries, in at least float32."""
    wide = (grad.astype(at_least_float32(grad.dtype)) for grad in jax.tree.leaves(grads))
    return jnp.sqrt(sum(((grad * grad.conj()).real.sum() for grad in wide), 0.0))


def clipped(grads: Tree, norm: jax.Array, most: float) -> Tree:
    """With the formula of `torch.nn.utils.clip_grad_norm_`."""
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
    inner = steps.inner_opt

    def update(grads: optax.Updates, *args: Any, **kwargs: Any) -> Any:
        return inner.update(clipped(grads, norm_of(grads), most), *args, **kwargs)

    # The memo makes the copy hold this transformation wherever the original holds `inner`.
    return copy.deepcopy(steps, {id(inner): inner._replace(update=update)})
