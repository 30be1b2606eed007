"""Operators of our own, which mark in a captured graph what torch has no operator for."""

from collections.abc import Callable
from typing import Any

import jax
import torch
from torch import Tensor
from torch.library import custom_op

from torch_bridge._base import current_op, register_op
from torch_bridge.ops._whole_batch import whole_mean, whole_sum


def _marker(name: str, on_one_device: Callable[[Tensor], Tensor], lowering: Any) -> Any:
    op = custom_op(
        f"torch_bridge::{name}", on_one_device, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(on_one_device)
    register_op(f"torch_bridge.{name}")(lowering)
    return op


batch_sum = _marker("batch_sum", lambda x: x.sum(), whole_sum)
batch_mean = _marker("batch_mean", lambda x: x.mean(), whole_mean)
channel_means = _marker("channel_means", lambda x: x.mean(0), jax.vmap(whole_mean, in_axes=1))
#: The sum over the devices of a map of the user's own.
device_sum = _marker(
    "device_sum", lambda x: x.clone(), lambda x: jax.lax.psum(x, current_op.get().axis_name)
)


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


ctc_losses.register_fake(lambda log_probs, *rest: log_probs.new_empty(log_probs.size(1)))
