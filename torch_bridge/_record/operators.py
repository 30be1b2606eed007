"""What kind of operator this is, as far as recording it goes."""

import functools
from collections.abc import Callable

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._ops import OpOverload

from torch_bridge._graph import (
    Args,
    Kwargs,
    Source,
    Value,
    bind,
    calls_behind,
    evaluate,
    find_nested,
)

_FILLS = {
    *("bernoulli_", "cauchy_", "exponential_", "geometric_"),
    *("log_normal_", "normal_", "random_", "uniform_"),
}


@functools.cache
def decompositions() -> dict[object, Callable[..., object]]:
    return {**decomposition_table, **core_aten_decompositions()}


@functools.cache
def is_composite(op: OpOverload) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(key)


@functools.cache
def is_view(op: OpOverload) -> bool:
    return any(result.alias_info is not None for result in op._schema.returns)


@functools.cache
def returns_tensors(op: OpOverload) -> bool:
    return all("Tensor" in str(result.type) for result in op._schema.returns)


def is_fill(op: OpOverload) -> bool:
    """Whether this random operator takes only a shape from its first argument."""
    name = op.overloadpacket.__name__
    return name in _FILLS or name.endswith("_like") or op is torch.ops.aten.bernoulli.p


def is_random(op: OpOverload, args: Args, kwargs: Kwargs) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    given = bind(op, args, kwargs)
    return given.get("train") is not False and given.get("dropout_p", given.get("dropout")) != 0


def draw_now(value: Value) -> None:
    """If `value` depends on chance alone, torch draws now, and the draws become constants."""
    for call in calls_behind([value]) if value.sources == Source.RANDOM else ():
        for result in find_nested(Value, call.results):
            result.sources = 0
            if isinstance(call.op, OpOverload) and is_random(call.op, call.args, call.kwargs):
                result.constant, result.call = evaluate(result), None
