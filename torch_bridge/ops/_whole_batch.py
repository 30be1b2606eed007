"""Reductions over the real rows of every device."""

import jax
import jax.numpy as jnp

import jaxsync
from torch_bridge._base import current_op

#: Torch's codes for a loss's `reduction`.
NONE, MEAN, SUM = range(3)


def whole_sum(values: jax.Array) -> jax.Array:
    return jaxsync.batch_sum(values, axis_name=current_op.get().axis_name)


def whole_mean(values: jax.Array) -> jax.Array:
    if not values.size:
        return values.sum() * jnp.nan
    return jaxsync.batch_mean(values, axis_name=current_op.get().axis_name)


def reduce_loss(losses: jax.Array, reduction: int) -> jax.Array:
    if reduction == NONE:
        return losses
    return whole_mean(losses) if reduction == MEAN else whole_sum(losses)
