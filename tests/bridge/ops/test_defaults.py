"""Torch drops an argument that equals its default, so whatever takes over the call must know it."""

import inspect

import torch

from torch_bridge._base import find_lowering
from torch_bridge._graph import pure_variant, with_defaults_for


def operators():
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            yield getattr(getattr(torch.ops.aten, packet), overload or "default")


def required(op):
    """Stand-ins for the arguments of a call that leaves all others at their defaults."""
    arguments = [x for x in op._schema.arguments if not (x.has_default_value() or x.is_out)]
    positional = tuple(x.name for x in arguments if not x.kwarg_only)
    return positional, {x.name: x.name for x in arguments if x.kwarg_only}


def test_the_pure_variant_of_an_operator_gets_its_defaults():
    checked = 0
    for op in operators():
        if op._schema.is_mutable and (pure := pure_variant(op)):
            args, _ = with_defaults_for(pure, op, *required(op))
            assert len(args) >= len(required(pure)[0]), op
            for own, other in list(zip(op._schema.arguments, pure._schema.arguments, strict=False))[
                len(args) :
            ]:
                assert own.name != other.name or own.default_value == other.default_value, op
            checked += 1
    assert checked > 1000


def test_every_lowering_has_its_operators_defaults():
    faults, checked = [], 0
    for op in operators():
        if op._schema.is_mutable or (lowering := find_lowering(op)) is None:
            continue
        signature = inspect.signature(lowering, follow_wrapped=False)
        args, kwargs = required(op)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            faults.append(f"{op}: {error}")
            continue
        positional = [x for x in signature.parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD]
        for index, argument in enumerate(op._schema.arguments):
            parameter = signature.parameters.get(argument.name) if argument.kwarg_only else None
            if not argument.kwarg_only and index < len(positional):
                parameter = positional[index]
            is_number = isinstance(argument.default_value, bool | int | float)
            if parameter and is_number and argument.name != "dtype":  # the result has that
                checked += 1
                if parameter.default != argument.default_value:
                    faults.append(f"{op}: {parameter}, not {argument.default_value}")
    assert faults == [] and checked > 150
