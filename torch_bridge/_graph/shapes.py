"""Asks torch for the shapes, strides and dtypes of an operator's results."""

from collections.abc import Hashable
from typing import Any

import torch
from torch._ops import OpOverload

from torch_bridge._graph.graph import Args, Kwargs, as_key, map_nested

_MAX_CACHED = 50_000
_cache: dict[Hashable, object] = {}


class ShapeDependsOnData(Exception):
    pass


class SameAs(int):
    """Stands for a result that is the positional argument with this index itself."""


def meta_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def infer(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """The results of `op` on meta tensors. Many meta kernels are Python, hence the cache."""
    aliased = tuple(arg is args[0] for arg in args)
    key = op, as_key(args), as_key(kwargs), aliased, torch.get_default_dtype()
    if key not in _cache:
        if len(_cache) >= _MAX_CACHED:
            _cache.clear()
        results = _run(op, args, kwargs)
        same = [i for i, arg in enumerate(args) if arg is results and results is not None]
        _cache[key] = SameAs(same[0]) if same else results
    return _cache[key]


def _run(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    try:
        return op(*args, **_on("meta", op, kwargs))
    except (NotImplementedError, RuntimeError) as error:
        if not isinstance(error, NotImplementedError) and "meta" not in str(error).lower():
            raise
        if torch.Tag.dynamic_output_shape in op.tags and "ctc_loss" not in op.name():
            raise ShapeDependsOnData from None
    # Without a meta kernel, the real one shows the shapes: on two inputs, in case they vary.
    found, failures = [], []
    for fill in (0, 1):
        try:
            found.append(_run_on_filled(op, args, kwargs, fill))
        except RuntimeError as error:  # such as a window of zeros, or a singular matrix
            failures.append(error)
    if not found:
        raise failures[0]
    if as_key(found[0]) != as_key(found[-1]):
        raise ShapeDependsOnData
    return found[0]


def _run_on_filled(op: OpOverload, args: Args, kwargs: Kwargs, fill: int) -> Any:
    def filled(like: torch.Tensor) -> torch.Tensor:
        return torch.full(like.shape, fill, dtype=like.dtype, device="cpu")

    args, kwargs = map_nested(torch.Tensor, filled, (args, kwargs))
    with torch.random.fork_rng(devices=[]):
        return map_nested(torch.Tensor, meta_like, op(*args, **_on("cpu", op, kwargs)))


def _on(device: str, op: OpOverload, kwargs: Kwargs) -> Kwargs:
    if any(arg.name == "device" and arg.kwarg_only for arg in op._schema.arguments):
        kwargs = {**kwargs, "device": torch.device(device)}
    return {
        name: value for name, value in kwargs.items() if name not in ("generator", "pin_memory")
    } | ({"generator": None} if "generator" in kwargs else {})
