"""Captures `torch.autograd.grad`, as gradient penalties call it, and `torch.utils.checkpoint`."""

import contextlib
from collections.abc import Iterator, Sequence

import jax
import torch
from torch import Tensor

from torch_bridge._base import CaptureError
from torch_bridge._graph import Cell, Traced, calls_behind, gradient
from torch_bridge._record.patches import CHECKPOINT, patched
from torch_bridge._record.recorder import Recorder

Tensors = Tensor | Sequence[Tensor]


def grad(
    recorder: Recorder,
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Tensors | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad`, with its arguments."""
    ends, starts = _as_list(outputs), _as_list(inputs)
    given = [None] * len(ends) if grad_outputs is None else _as_list(grad_outputs)
    if is_grads_batched or any(not x.is_floating_point() for x in (*ends, *starts)):
        raise CaptureError(
            f"In {recorder.locate()}, `torch.autograd.grad` is batched, or not between real "
            "floating tensors. Call it once for each vector, and on real and imaginary parts."
        )
    if any(weight is None and y.numel() != 1 for y, weight in zip(ends, given, strict=True)):
        raise RuntimeError("grad can be implicitly created only for scalar outputs")
    weights = [torch.ones_like(y) if w is None else w for y, w in zip(ends, given, strict=True)]
    with torch._C._DisableTorchDispatch():
        ys, xs, cotangents = (
            [recorder.adopt(tensor).cell.read() for tensor in tensors]
            for tensors in (ends, starts, weights)
        )
        for x in xs:
            recorder.graph.set_apart(x)
        like = [recorder.adopt(x).meta for x in starts]
        values = recorder.apply(gradient, (ys, xs, cotangents), like)
        found = [Traced(Cell(value), meta) for value, meta in zip(values, like, strict=True)]
    used = {*ys, *(x for call in calls_behind(ys) if not call.stops_gradient for x in call.inputs)}
    if not (allow_unused or materialize_grads or used.issuperset(xs)):
        raise RuntimeError(
            "One of the differentiated Tensors appears to not have been used in the graph. "
            "Set allow_unused=True if this is the desired behavior."
        )
    return tuple(
        None if x not in used and not materialize_grads else g if create_graph else g.detach()
        for x, g in zip(xs, found, strict=True)
    )


def _as_list(tensors: Tensors) -> list:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def make_leaf(recorder: Recorder, tensor: Traced) -> None:
    """Sets a tensor apart from others of the same value, so that it has a gradient of its own."""
    value = recorder.apply(_leaf, (tensor, next(recorder.draws)), tensor.meta)
    tensor.cell = Cell(value)


def _leaf(x: jax.Array, serial_number: int) -> jax.Array:
    return x


@contextlib.contextmanager
def recomputed(recorder: Recorder) -> Iterator[None]:
    """The calls recorded inside are lowered under one `jax.checkpoint`."""
    outer = recorder.graph.checkpoints
    recorder.graph.checkpoints = (*outer, next(recorder.draws))
    try:
        yield
    finally:
        recorder.graph.checkpoints = outer


def checkpoints_captured(recorder: Recorder) -> contextlib.AbstractContextManager[None]:
    """For `use_reentrant=False`, where torch wraps the call in the two steps of a generator."""

    def around_call(*_: object, **__: object) -> Iterator[None]:
        with recomputed(recorder):
            yield

    return patched(CHECKPOINT, around_call)
