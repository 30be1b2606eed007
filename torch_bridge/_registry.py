"""Which JAX function stands for each torch operator."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Lowering = Callable[..., Any]
LoweringT = TypeVar("LoweringT", bound=Lowering)

_lowerings: dict[str, Lowering] = {}


def register_op(*ops: Any) -> Callable[[LoweringT], LoweringT]:
    """Decorates the JAX function that computes the given operators.

    The function takes the operator's arguments, with JAX arrays for tensors. An operator is
    `torch.ops.aten.add.Tensor` (one overload), `torch.ops.aten.add` (all of them), or the name
    of either, such as `"aten.add"`. Names keep working when a torch release drops an operator.
    """

    def register(lowering: LoweringT) -> LoweringT:
        _lowerings.update((str(op), lowering) for op in ops)
        return lowering

    return register


def find_lowering(op: torch._ops.OpOverload) -> Lowering | None:
    return _lowerings.get(str(op)) or _lowerings.get(str(op.overloadpacket))
