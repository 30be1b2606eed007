"""Captures the hand-written backward pass of a `torch.autograd.Function`."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.utils.checkpoint import CheckpointFunction

from torch_bridge._base import CaptureError, current_op
from torch_bridge._graph import (
    Args,
    Cell,
    Kwargs,
    LoweredGraph,
    Source,
    Traced,
    Value,
    calls_behind,
    map_nested,
)
from torch_bridge._record.gradients import recomputed
from torch_bridge._record.patches import patched
from torch_bridge._record.recorder import Recorder


class _Context:
    """What `forward` and `backward` get as `ctx`."""

    def __init__(self, args: Args) -> None:
        self.needs_input_grad = tuple(map(_is_differentiable, args))
        self.saved_tensors: tuple[object, ...] = ()
        self.non_differentiable: tuple[object, ...] = ()
        self.dirty: tuple[object, ...] = ()

    @property
    def saved_variables(self) -> tuple[object, ...]:
        return self.saved_tensors

    def save_for_backward(self, *tensors: object) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: object) -> None:
        self.non_differentiable = tensors

    def mark_dirty(self, *tensors: object) -> None:
        self.dirty = tensors

    def save_for_forward(self, *tensors: object) -> None:
        """Only forward-mode rules read these."""

    def set_materialize_grads(self, value: bool) -> None:
        """In JAX a missing gradient is always zeros."""


@dataclass(frozen=True)
class CustomBackward:
    """Passes results through, and gives them a gradient with respect to `inputs`."""

    #: What `backward` reads from the forward pass, and the gradients that it is given and returns.
    saved: tuple[Value, ...]
    cotangents: tuple[Value, ...]
    gradients: tuple[Value | None, ...]
    #: Why `backward` could not be captured. That matters only once a gradient is asked for.
    failure: Exception | None = field(compare=False)
    serial_number: int = 0
    __name__ = "a custom autograd function"

    def __call__(
        self, results: list[jax.Array], inputs: list[jax.Array], saved: list[jax.Array]
    ) -> list[jax.Array]:
        axis_name = current_op.get().axis_name

        def backward(saved: list[jax.Array], cotangents: list[jax.Array]) -> tuple[Any, ...]:
            if self.failure is not None:
                raise self.failure
            wanted = [gradient for gradient in self.gradients if gradient is not None]
            program = LoweredGraph([*self.saved, *self.cotangents], wanted, axis_name)
            found = iter(program([*saved, *cotangents]))
            gradients = [
                None if gradient is None else jnp.asarray(next(found), dtype)
                for gradient, dtype in zip(self.gradients, dtypes, strict=True)
            ]
            return None, gradients, None

        dtypes = [x.dtype for x in inputs]
        attach = jax.custom_vjp(lambda results, inputs, saved: results)
        attach.defvjp(lambda results, inputs, saved: (results, saved), backward)
        return attach(results, inputs, saved)


def refuse_gradient(recorder: Recorder, value: Value, inputs: list[Value], reason: str) -> Value:
    """`value`, but asking for its gradient with respect to `inputs` raises a `CaptureError`."""
    rule = CustomBackward((), (), (), CaptureError(reason))
    return recorder.apply(rule, ([value], inputs, []), [value])[0]


def custom_functions_captured(recorder: Recorder) -> contextlib.AbstractContextManager[None]:
    """Intercepts `Function.apply`.

    It is written in C++, so no mode sees it. It does look up `forward` on the class, through the
    metaclass, and is handed a recording wrapper there.
    """
    starting: dict[type, bool] = {}

    def look_up(original: Callable[..., Any], function: Any, name: str) -> Any:
        found = original(function, name)
        if name == "_backward_cls":  # read by `apply` before it switches gradients off
            starting[function] = torch.is_grad_enabled()
        if name != "forward" or function not in starting:
            return found

        @functools.wraps(found)
        def forward(*args: Any, **kwargs: Any) -> Any:
            with torch.set_grad_enabled(starting.pop(function)):
                return _apply(recorder, function, args[_takes_context(function) :], kwargs)

        return forward

    return patched("torch.autograd.function.FunctionMeta.__getattribute__", look_up)


def _takes_context(function: Any) -> bool:
    return function.setup_context is torch.autograd.Function.setup_context


def _apply(recorder: Recorder, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if function is CheckpointFunction:
        with recomputed(recorder):
            results = args[0](*args[2:])
        # `apply` would detach a result that is one of the arguments.
        return map_nested(Traced, lambda x: Traced(x.cell, x.meta), results)
    context = _Context(args)
    inputs = [arg for arg in args if _is_differentiable(arg)]
    before = [x.cell.read() for x in inputs]
    with torch.no_grad():
        if _takes_context(function):
            returned = function.forward(context, *args, **kwargs)
        else:
            returned = function.forward(*args, **kwargs)
            function.setup_context(context, args, returned)
    results = returned if isinstance(returned, tuple) else (returned,)
    outputs = [
        x for x in results if _is_differentiable(x) and not _is_among(x, context.non_differentiable)
    ]
    if not (torch.is_grad_enabled() and inputs and outputs):
        return returned

    rule = _capture_backward(recorder, function, context, args, results, outputs)
    # Equal calls stay apart, since `backward` need not be linear in the gradient.
    rule = replace(rule, serial_number=next(recorder.draws))
    values = recorder.apply(rule, (outputs, before, list(rule.saved)), [x.meta for x in outputs])
    attached = {}
    for output, value in zip(outputs, values, strict=True):
        if _is_among(output, context.dirty):
            output.cell.write(value)
            attached[id(output)] = Traced(output.cell, output.meta)
        else:
            attached[id(output)] = Traced(Cell(value), output.meta)
    results = tuple(attached.get(id(x), x) for x in results)
    return results if isinstance(returned, tuple) else results[0]


def _capture_backward(
    recorder: Recorder,
    function: Any,
    context: _Context,
    args: Args,
    results: tuple[Any, ...],
    outputs: list[Traced],
) -> CustomBackward:
    cotangents = [
        recorder.graph.placeholder(
            (function.__qualname__, i, x.cell.read()), x.meta, Source.COTANGENT, x.device
        )
        for i, x in enumerate(outputs)
    ]
    given = {
        id(x): Traced(Cell(value), x.meta) for x, value in zip(outputs, cotangents, strict=True)
    }
    earlier = recorder.failure
    try:
        with torch.no_grad():
            zeros = (torch.zeros_like(x) if isinstance(x, Traced) else None for x in results)
            found = function.backward(
                context, *(given.get(id(x), zero) for x, zero in zip(results, zeros, strict=True))
            )
            found = found if isinstance(found, tuple) else (found,)
            gradients = tuple(
                None if gradient is None else gradient.sum_to_size(arg.shape).cell.read()
                for arg, gradient in itertools.zip_longest(args, found)
                if _is_differentiable(arg)
            )
    except Exception as error:
        failure = CaptureError(
            f"The backward pass of {function.__name__} in {recorder.locate()} cannot be captured, "
            f"so no gradient can pass through it: {error}"
        )
        failure.__cause__, recorder.failure = error, earlier
        return CustomBackward((), (), (), failure)

    def is_saved(value: Value) -> bool:
        return not value.sources & Source.COTANGENT

    wanted = [gradient for gradient in gradients if gradient is not None]
    read = [*wanted, *(x for call in calls_behind(wanted, is_saved) for x in call.inputs)]
    saved = tuple(dict.fromkeys(filter(is_saved, read)))
    return CustomBackward(saved, tuple(cotangents), gradients, None)


def _is_differentiable(x: object) -> bool:
    return isinstance(x, Traced) and (x.dtype.is_floating_point or x.dtype.is_complex)


def _is_among(x: object, others: tuple[object, ...]) -> bool:
    return any(x is other for other in others)
