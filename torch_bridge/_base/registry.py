"""Which JAX function stands for each torch operator."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Lowering = Callable[..., Any]
LoweringT = TypeVar("LoweringT", bound=Lowering)

_lowerings: dict[str, Lowering] = {}
_built_in: set[str] = set()
_revision = 0


def register_op(
    *ops: str | torch._ops.OpOverload | torch._ops.OpOverloadPacket,
) -> Callable[[LoweringT], LoweringT]:
    """Decorates the JAX function that computes the given operators.

    The function takes the operator's arguments, with JAX arrays for tensors. An operator is
    `torch.ops.aten.add.Tensor` (one overload), `torch.ops.aten.add` (all of them), or the name
    of either, such as `"aten.add"`. Names keep working when a torch release drops an operator.
    """
    if not ops:
        raise TypeError('`register_op` needs an operator, as in `@register_op("aten.erf")`.')
    names = [_name_of(op) for op in ops]

    def register(lowering: LoweringT) -> LoweringT:
        global _revision
        if not callable(lowering):
            raise TypeError(f"The lowering of {names[0]} must be a function, but is {lowering!r}.")
        for name in names:
            for displaced in [key for key in _built_in if key.startswith(f"{name}.")]:
                _built_in.remove(displaced)
                del _lowerings[displaced]
            _built_in.discard(name)
            _lowerings[name] = lowering
        _revision += 1
        return lowering

    return register


def mark_built_in() -> None:
    """Lets later lowerings of a whole operator displace the present ones of its overloads."""
    _built_in.update(_lowerings)


def find_lowering(op: torch._ops.OpOverload) -> Lowering | None:
    return _lowerings.get(str(op)) or _lowerings.get(str(op.overloadpacket))


def has_users_lowerings() -> bool:
    return _lowerings.keys() != _built_in


def registry_revision() -> int:
    """Changes with each registration, which outdates the graphs captured before it."""
    return _revision


def _name_of(op: object) -> str:
    if isinstance(op, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(op)
    if not isinstance(op, str):
        raise TypeError(
            f"`register_op` takes an operator such as `torch.ops.aten.erf`, or its name, but got "
            f"{op!r}. An `UnsupportedOpError` gives the names to use."
        )
    name = op.replace("::", ".").removeprefix("torch.ops.")
    if not re.fullmatch(r"\w+\.\w+(\.\w+)?", name) or name.startswith("torch."):
        raise ValueError(
            f'{op!r} is not an operator\'s name. Write "namespace.name" or '
            '"namespace.name.overload", as in "aten.add.Tensor".'
        )
    return name
