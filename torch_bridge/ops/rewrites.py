"""Torch functions that are replaced before capture, because no lowering would see them whole.

Most reduce over the batch in Python, where the graph would record one device's share of it.
"""

import functools
import inspect
import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import _reduction
from torch.nn import functional as F

from torch_bridge._base import CaptureError
from torch_bridge.ops._markers import batch_mean, batch_sum, channel_means, ctc_losses

Rewrite = Callable[..., Tensor]

#: What capture calls in place of each torch function, with the same arguments.
REWRITES: dict[Callable[..., Any], Rewrite] = {}


def _replaces(*functions: Callable[..., Tensor]) -> Callable[[Rewrite], Rewrite]:
    """Decorates a replacement, which gets the original and its arguments, all by name."""

    def call(rewrite: Rewrite, original: Rewrite, /, *args: Any, **kwargs: Any) -> Tensor:
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        named = bound.arguments
        legacy = named.pop("size_average", None), named.pop("reduce", None)
        if legacy != (None, None):
            named["reduction"] = _reduction.legacy_get_string(*legacy)
        return rewrite(original, **named)

    def register(rewrite: Rewrite) -> Rewrite:
        REWRITES.update({f: functools.partial(call, rewrite, f) for f in functions})
        return rewrite

    return register


def _reduce(losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction={reduction!r} is not one of 'none', 'mean' and 'sum'.")
    if reduction == "none":
        return losses
    return batch_mean(losses) if reduction == "mean" else batch_sum(losses)


@_replaces(
    F.cosine_embedding_loss,
    F.hinge_embedding_loss,
    F.huber_loss,
    F.margin_ranking_loss,
    F.multi_margin_loss,
    F.multilabel_soft_margin_loss,
    F.poisson_nll_loss,
    F.soft_margin_loss,
    F.triplet_margin_loss,
    F.triplet_margin_with_distance_loss,
)
def _loss(original: Rewrite, reduction: str, **named: object) -> Tensor:
    return _reduce(original(**named, reduction="none"), reduction)


@_replaces(F.mse_loss, F.l1_loss)
def _weighted_loss(original: Rewrite, reduction: str, weight: Any, **named: object) -> Tensor:
    # Torch drops `weight` when it hands `l1_loss` to a tracer, so read it from the call itself.
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if weight is None and frame.f_code is original.__code__:
            weight = frame.f_locals["weight"]
    losses = original(**named, weight=weight, reduction="none")
    losses = losses * weight if weight is not None and original is F.l1_loss else losses
    if weight is None or reduction != "mean":
        return _reduce(losses, reduction)
    return batch_sum(losses) / batch_sum(weight)


@_replaces(F.multilabel_margin_loss)
def _multilabel_margin_loss(
    original: Rewrite, input: Tensor, reduction: str, **named: object
) -> Tensor:
    """Without values, torch gives an unbatched input's loss an axis that the real one lacks."""
    losses = original(input, **named, reduction="none")
    return _reduce(losses.reshape(input.shape[:-1]), reduction)


@_replaces(F.kl_div)
def _kl_div(original: Rewrite, input: Tensor, reduction: str, **named: object) -> Tensor:
    losses = original(input, **named, reduction="none")
    if reduction != "batchmean":
        return _reduce(losses, reduction)
    if input.dim() == 0 or losses.shape[:1] != input.shape[:1]:
        return batch_sum(losses) / math.prod(input.shape[:1])
    return batch_mean(losses.flatten(1).sum(1) if losses.dim() > 1 else losses)


@_replaces(F.gaussian_nll_loss)
def _gaussian_nll_loss(
    original: Rewrite,
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool,
    eps: float,
    reduction: str,
) -> Tensor:
    """Torch branches on the data to reject a negative variance. Here that gives NaN."""
    if not isinstance(var, Tensor):
        return _loss(original, reduction, input=input, target=target, var=var, full=full, eps=eps)
    if var.shape != input.shape and var.shape == input.shape[:-1]:
        var = var.unsqueeze(-1)
    if var.dim() != input.dim():
        raise ValueError(
            f"A variance of shape {tuple(var.shape)} does not fit an input of shape "
            f"{tuple(input.shape)}. Give it that shape, with or without the last axis."
        )
    floored = var + (var.clamp(min=eps) - var).detach()
    losses = 0.5 * (floored.log() + (input - target) ** 2 / floored + full * math.log(2 * math.pi))
    return _reduce(losses.masked_fill(var < 0, math.nan), reduction)


def _unchunked_linear_cross_entropy(*args: Any, **kwargs: Any) -> Tensor:
    """Its `options` select a kernel that saves memory, and that only torch can run."""
    kwargs.pop("options", None)
    return F.linear_cross_entropy(*args, **kwargs)


if hasattr(F, "linear_cross_entropy"):  # not in older releases
    REWRITES[F.linear_cross_entropy] = _unchunked_linear_cross_entropy


@_replaces(F.ctc_loss)
def _ctc_loss(
    original: Rewrite,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int,
    reduction: str,
    zero_infinity: bool,
) -> Tensor:
    """Torch reads the lengths' values, which capture does not have."""
    batched = log_probs if log_probs.dim() == 3 else log_probs.unsqueeze(1)
    input_lengths, target_lengths = (
        torch.as_tensor(lengths, device=log_probs.device).reshape(batched.size(1))
        for lengths in (input_lengths, target_lengths)
    )
    losses = ctc_losses(batched, targets, input_lengths, target_lengths, blank, zero_infinity)
    if reduction == "mean":
        losses = losses / target_lengths.clamp(min=1)
    return _reduce(losses if log_probs.dim() == 3 else losses[0], reduction)


@_replaces(F.instance_norm)
def _instance_norm(
    original: Rewrite,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """Torch runs this as a batch norm over `B * C` channels, which must not be synchronized."""
    if not use_input_stats:
        return F.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    if math.prod(input.shape[2:]) == 1:
        raise ValueError(
            f"Expected more than 1 spatial element when training, got input size {input.size()}"
        )
    if running_mean is not None and running_var is not None:
        pixels = input.detach().flatten(2).to(torch.promote_types(input.dtype, torch.float32))
        for running, value in ((running_mean, pixels.mean(2)), (running_var, pixels.var(2))):
            running.copy_((1 - momentum) * running + momentum * channel_means(value))
    return torch.group_norm(input.contiguous(), input.size(1), weight, bias, eps)


def _positional_instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    return REWRITES[F.instance_norm](
        input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
    )


REWRITES[torch.instance_norm] = _positional_instance_norm


@_replaces(F.embedding_bag)
def _embedding_bag(
    original: Rewrite,
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None,
    mode: str,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    **lookup: Any,
) -> Tensor:
    """Torch flattens a matrix of indices, after which its rows could not be told from padding."""
    plain = per_sample_weights is None and mode in ("sum", "mean", "max")
    weighted = mode == "sum" and getattr(per_sample_weights, "shape", None) == input.shape
    if input.dim() != 2 or offsets is not None or not (plain or weighted):
        return original(
            input,
            weight,
            offsets,
            mode=mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=include_last_offset,
            **lookup,
        )
    rows = F.embedding(input, weight, **lookup)
    padding = -1 if lookup["padding_idx"] is None else lookup["padding_idx"] % len(weight)
    counted = (input != padding).unsqueeze(2)
    if mode == "max":
        return rows.where(counted, -math.inf).max(1).values.where(counted.any(1), 0)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.unsqueeze(2)
    total = rows.where(counted, 0).sum(1)
    return total / counted.sum(1).clamp(min=1) if mode == "mean" else total


def _fill_diagonal(x: Tensor, fill_value: float, wrap: bool = False) -> Tensor:
    """Torch writes through `as_strided`, a view that cannot be written back."""
    if x.dim() < 2 or (x.dim() > 2 and len(set(x.shape)) > 1):
        return x.fill_diagonal_(fill_value, wrap)  # raises torch's own error
    rows, *others = torch.meshgrid(
        [torch.arange(size, device=x.device) for size in x.shape], indexing="ij"
    )
    if wrap and x.dim() == 2:
        rows = rows % (x.shape[1] + 1)
    return x.masked_fill_(functools.reduce(torch.logical_and, map(rows.eq, others)), fill_value)


REWRITES[Tensor.fill_diagonal_] = _fill_diagonal


def _refuse_packing(*args: object, **kwargs: object) -> Tensor:
    raise CaptureError(
        "`pack_padded_sequence` cannot be converted: the size of a packed sequence depends on the "
        "values of its lengths. Run the recurrent layer on the padded batch, and read each row's "
        "last step with `output[torch.arange(len(lengths)), lengths - 1]`. A backward direction "
        "would then start in the padding, so it needs a layer of its own, on reversed rows."
    )


REWRITES[torch._pack_padded_sequence] = _refuse_packing
