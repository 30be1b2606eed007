"""Removes the randomness from a module, so that torch and JAX can be compared value by value."""

import math
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from torch_bridge._graph import Args, Kwargs

_HAVE_A_TRAINING_FLAG = {
    *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout),
    *(F.rrelu, F.multi_head_attention_forward),
}
_UNIFORM = {torch.rand, torch.rand_like}
_NORMAL = {torch.randn, torch.randn_like}


class _FixedNoise(TorchFunctionMode):
    """Switches dropout off, and puts one fixed pattern in the place of other noise."""

    def __torch_function__(
        self, function: Any, kinds: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if function in _HAVE_A_TRAINING_FLAG:
            kwargs["training"] = False
        if function is F.scaled_dot_product_attention:
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            else:
                kwargs["dropout_p"] = 0.0
        if function in (torch.bernoulli, torch.Tensor.bernoulli):
            chance = args[1] if len(args) > 1 else {"p": args[0], **kwargs}["p"]
            return (_pattern(args[0]) < chance).to(args[0].dtype)
        if function in _IN_PLACE:
            kwargs.pop("generator", None)
            return args[0].copy_(_IN_PLACE[function](_pattern(args[0]), *args[1:], **kwargs))
        result = function(*args, **kwargs)
        if function in _UNIFORM and result.dim():  # a scalar decides a branch: layer drop
            return _pattern(result)
        return _normal(_pattern(result)) if function in _NORMAL else result


def _pattern(like: torch.Tensor) -> torch.Tensor:
    """Values between 0 and 1 that every floating dtype holds exactly."""
    steps = (torch.arange(like.numel()) % 128 * 79 + 51) % 128
    return (steps.to(like.dtype if like.is_floating_point() else None) / 128).reshape(like.shape)


def _normal(pattern: torch.Tensor, mean: float = 0.0, std: float = 1.0) -> torch.Tensor:
    return mean + std * math.sqrt(12) * (pattern - 0.5)


_IN_PLACE: dict[object, Callable[..., torch.Tensor]] = {
    torch.Tensor.normal_: _normal,
    torch.Tensor.uniform_: lambda pattern, low=0.0, to=1.0: low + (to - low) * pattern,
    torch.Tensor.bernoulli_: lambda pattern, p=0.5: pattern < p,
}


def derandomize(module: nn.Module) -> nn.Module:
    """Changes `module` so that calling it draws no random numbers in any of the usual ways."""
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):
            layer.dropout = 0.0
    vars(module)["_call_impl"] = types.MethodType(_call_with_fixed_noise, module)
    return module


def _call_with_fixed_noise(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    with _FixedNoise():
        return type(module)._call_impl(module, *args, **kwargs)
