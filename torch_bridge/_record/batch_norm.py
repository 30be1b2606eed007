"""Turns every call of batch norm, from whatever layer, into synchronized batch norm."""

from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.nn.modules.batchnorm import _BatchNorm

import jaxsync
from torch_bridge._base import current_op
from torch_bridge._graph import Cell, Kwargs, Source, Traced, Value
from torch_bridge._record.recorder import SPECIAL_OPS, Recorder

aten = torch.ops.aten


class CumulativeMomentum(float):
    """Stands in for `momentum=None`, for which layers would read their batch count in Python."""

    layer: _BatchNorm

    def __new__(cls, layer: _BatchNorm) -> "CumulativeMomentum":
        momentum = super().__new__(cls, 0.0)
        momentum.layer = layer
        return momentum


def functional_batch_norm(
    recorder: Recorder,
    input: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Traced:
    """Replaces `F.batch_norm`, which would count the values per channel on one device only."""
    if training:
        recorder.check_writable((running_mean, running_var), "batch norm")
    tensors = input, weight, bias, running_mean, running_var
    adopted = [None if tensor is None else recorder.adopt(tensor) for tensor in tensors]
    rate = (
        momentum.layer.num_batches_tracked if isinstance(momentum, CumulativeMomentum) else momentum
    )
    return _record(recorder, adopted, training, rate, eps)[0]


def _operator(recorder: Recorder, given: Kwargs) -> tuple[Traced, ...]:
    names = "input", "weight", "bias", "running_mean", "running_var"
    training, momentum, eps = given.get("training", False), given["momentum"], given["eps"]
    return _record(recorder, [given.get(name) for name in names], training, momentum, eps)


SPECIAL_OPS[aten.batch_norm] = lambda recorder, given: _operator(recorder, given)[0]
for _name in (
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_no_training",
):
    if hasattr(aten, _name):
        SPECIAL_OPS[getattr(aten, _name)] = _operator


def _record(
    recorder: Recorder, tensors: list[Any], training: bool, momentum: Any, eps: float
) -> tuple[Traced, ...]:
    x, weight, bias, mean, var = tensors
    if x.dim() < 2:
        raise ValueError(f"Batch norm needs rows and channels, but got shape {tuple(x.shape)}.")
    if (mean is None) != (var is None) or (mean is None and not training):
        raise ValueError("Batch norm needs both running statistics, or in training mode neither.")
    # Weight standardization calls batch norm on a kernel, which has no rows to synchronize.
    has_rows = mean is not None or bool(x.cell.read().sources & (Source.ARGUMENT | Source.RANDOM))
    saved = torch.empty(x.shape[1] if training else 0, dtype=x.dtype, device="meta")
    like = [torch.empty_like(x.meta), saved, saved]
    updates = [mean, var] if training and mean is not None else []
    values: list[Value] = recorder.apply(
        batch_norm,
        (x, weight, bias, mean, var, training, momentum, eps, has_rows, torch.is_grad_enabled()),
        like + [running.meta for running in updates],
    )
    for running, value in zip(updates, values[3:], strict=True):
        running.cell.write(value)
    return tuple(Traced(Cell(value), meta) for value, meta in zip(values, like, strict=False))


def batch_norm(
    x: jax.Array,
    weight: jax.Array | None,
    bias: jax.Array | None,
    mean: Any,
    var: Any,
    training: bool,
    momentum: float | jax.Array,
    eps: float,
    has_rows: bool,
    has_gradient: bool,
) -> list[jax.Array]:
    """The result, the batch's mean and inverse deviation, and any new running statistics."""
    context = current_op.get()
    y, moments = jaxsync.batch_norm(
        jnp.moveaxis(x, 1, -1),
        weight,
        bias,
        statistics=None if training else jax.lax.stop_gradient((mean, var)),
        epsilon=eps,
        axis_name=context.axis_name if has_rows else None,
        min_count=2 if x.size else 0,
        name=f"`{context.module_path}`" if context.module_path else "batch norm",
    )
    y = jnp.moveaxis(y, -1, 1)
    y = y if has_gradient else jax.lax.stop_gradient(y)
    if moments is None:
        return [y, mean[:0], var[:0]]
    saved = jax.lax.stop_gradient([moments.mean, jax.lax.rsqrt(moments.var + eps)])
    if mean is None:
        return [y, *saved]
    if isinstance(momentum, jax.Array):  # the number of batches so far
        momentum = 1 / momentum.clip(1).astype(moments.mean.dtype)
    return [y, *saved, *moments.blend(mean, var, momentum, unbiased=True)]
