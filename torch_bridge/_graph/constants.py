"""Computes, in torch, the values that are already settled during capture.

A module may branch on those: `torch.arange(n).max().item()` is the same on every call.
"""

from typing import Any

import jax
import torch

from torch_bridge._base import to_jax, to_torch
from torch_bridge._graph.graph import Args, Value, calls_behind, find_nested, map_nested
from torch_bridge._graph.mutation import cast, overwrite

aten = torch.ops.aten


def evaluate(value: Value) -> torch.Tensor | None:
    """The tensor that `value` stands for, or None if it varies from call to call."""
    if value.sources:
        return _known_outcome(value)
    known: dict[Value, torch.Tensor] = {}

    def look_up(value: Value) -> torch.Tensor:
        return known[value] if value.constant is None else value.constant

    for call in calls_behind([value]):
        args, kwargs = map_nested(Value, look_up, (call.args, call.kwargs))
        if isinstance(call.op, torch._ops.OpOverload):
            results = call.op(*args, **kwargs)
        elif call.op is cast or call.op is overwrite:
            results = args[-1].to(call.results.dtype)
        else:
            results = _run_in_jax(call.op, args)
        pairs = zip(
            find_nested(Value, call.results), find_nested(torch.Tensor, results), strict=True
        )
        known.update(pairs)
    return look_up(value).clone()


def _run_in_jax(function: Any, args: Args) -> Any:
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        results = function(*map_nested(torch.Tensor, to_jax, args))
        return map_nested(jax.Array, to_torch, results)


def _known_outcome(value: Value) -> torch.Tensor | None:
    """The value of a condition that reads varying data, but cannot come out another way."""
    call = value.call
    if call is None:
        return None
    if call.op is aten._is_all_true.default:  # `torch._check_tensor_all` raises on anything else
        return torch.ones((), dtype=torch.bool)
    if call.op is aten.lt.Scalar and call.args[1] <= 0:  # layer drop that is switched off
        draw = call.args[0].call
        if draw is not None and draw.op is aten.rand.default:
            return torch.zeros(value.shape, dtype=torch.bool)
    return None
