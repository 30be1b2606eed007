"""Operators of our own, which mark in a captured graph what torch has no operator for.

Each body says what the operator means on one device. Its lowering covers the whole batch.
"""

import jax
import torch
from torch import Tensor
from torch.library import custom_op

from torch_bridge._base import current_op, register_op
from torch_bridge.ops._whole_batch import whole_mean, whole_sum


@custom_op("torch_bridge::batch_sum", mutates_args=())
def batch_sum(x: Tensor) -> Tensor:
    return x.sum()


@custom_op("torch_bridge::batch_mean", mutates_args=())
def batch_mean(x: Tensor) -> Tensor:
    return x.mean()


@custom_op("torch_bridge::channel_means", mutates_args=())
def channel_means(x: Tensor) -> Tensor:
    return x.mean(0)


@custom_op("torch_bridge::device_sum", mutates_args=())
def device_sum(x: Tensor) -> Tensor:
    """The sum over the devices of a map of the user's own."""
    return x.clone()


@custom_op("torch_bridge::ctc_losses", mutates_args=())
def ctc_losses(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    zero_infinity: bool,
) -> Tensor:
    return torch.ctc_loss(
        log_probs, targets, input_lengths, target_lengths, blank, 0, zero_infinity
    )


batch_sum.register_fake(lambda x: x.sum())
batch_mean.register_fake(lambda x: x.mean())
channel_means.register_fake(lambda x: x.mean(0))
device_sum.register_fake(torch.empty_like)
ctc_losses.register_fake(lambda log_probs, *rest: log_probs.new_empty(log_probs.size(1)))

register_op("torch_bridge.batch_sum")(whole_sum)
register_op("torch_bridge.batch_mean")(whole_mean)
register_op("torch_bridge.channel_means")(jax.vmap(whole_mean, in_axes=1))
register_op("torch_bridge.device_sum")(lambda x: jax.lax.psum(x, current_op.get().axis_name))
