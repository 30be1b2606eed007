"""Runs an executable on tensors, and joins its results to torch's autograd graph."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from jaxsync.extend import on_own_devices
from torch_bridge.nn._capture import NotCapturable
from torch_bridge.nn._execute.executable import Differentiable, Executable, Residuals
from torch_bridge.nn._execute.peers import Peers
from torch_bridge.nn._execute.stages import Stage, bits, union
from torch_bridge.nn._execute.transfers import Output, SharedWeights

Gradients = tuple[Tensor | None, ...]

_numbers = itertools.count()
_tickets: "weakref.WeakValueDictionary[int, _Ticket]" = weakref.WeakValueDictionary()


class _Ticket(np.ndarray):
    """The residuals of one forward pass, as the memory of a tensor that holds their number.

    Autograd saves that tensor, and so frees them, keeps them for `retain_graph`, and has them
    recomputed under `torch.utils.checkpoint`, just as it does its own.
    """

    residuals: Residuals


def _new_ticket() -> _Ticket:
    number = next(_numbers)
    ticket = _tickets[number] = np.array([number]).view(_Ticket)
    return ticket


def saved_tensors_hooks() -> tuple[Callable[..., object], ...] | None:
    """The pair that is in force, as inside `torch.utils.checkpoint`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


class ForwardPass:
    """One run of an executable.

    Args:
        live: The names of the parameters that the backward pass may read in place, by position.
            It gets a copy of all other tensors, which the caller is then free to change.
        peers: Those that share its batch statistics, if it has any.
    """

    @on_own_devices
    def __init__(
        self,
        executable: Executable,
        tensors: Sequence[Tensor],
        live: dict[int, str],
        outputs: Sequence[Output],
        views: SharedWeights,
        peers: Peers | None,
    ) -> None:
        self._peers = peers
        self._executable, self._live, self._inputs = executable, live, list(tensors)
        count, transfers = executable.weights, executable.transfers
        if executable.stages.stages:
            with torch.enable_grad():
                self._inputs = [x if i in live else x.clone() for i, x in enumerate(tensors)]
        self._ticket = _new_ticket()
        ticket = weakref.ref(self._ticket)
        # Memory that a checkpoint frees is meant for other layers, so none is kept for this one.
        is_free = None if saved_tensors_hooks() else lambda: ticket() is None
        with jax.enable_x64(True):
            operands = transfers.send([*tensors[:count], *self._inputs[count:]], count, views)
            #: The outputs, of which autograd knows nothing yet.
            self.results, has_failed, self._ticket.residuals = executable.forward(
                operands, outputs, is_free, peers
            )
        if executable.checked_on and has_failed.is_cuda:
            torch._assert_async(~has_failed, "An index or a value is out of range.")
        elif executable.checked_on and has_failed:
            raise NotCapturable("an index or a value is out of range")

    def with_gradients(self, name: str) -> list[Tensor]:
        """The outputs, joined to autograd. Peers check by `name` that they are in the same part."""
        stages, results = self._executable.stages, list(self.results)
        ticket = torch.from_numpy(self._ticket)
        for stage in stages.stages:
            sources = set(bits(stage.sources))
            with torch.enable_grad():
                inputs = [*self._inputs, *(_Handle.apply(results[cut]) for cut in stages.cuts)]
                inputs = [x if i in sources else x.detach() for i, x in enumerate(inputs)]
                node = _Node(self._executable, stage, self._live, f"{name}, {stage.outputs}")
                own = [results[i] for i in stage.outputs]
                attached = _apply(_Staged, self._peers, node, own, ticket, *inputs)
            for index, result in zip(stage.outputs, attached, strict=True):
                results[index] = result
        return results


class _Node(NamedTuple):
    executable: Executable
    stage: Stage
    live: dict[int, str]
    name: str


def _apply(function: Any, peers: Peers | None, *args: object) -> tuple[Tensor, ...]:
    return peers.apply(function, peers, *args) if peers else function.apply(None, *args)


def _remember(ctx: Any, peers: Peers | None, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    ctx.set_materialize_grads(False)
    ctx.peers, ctx.types = peers, [(x.shape, x.dtype, x.device) for x in results]
    return tuple(results)


def _given(ctx: Any, gradients: Gradients, place: str) -> dict[int, Tensor]:
    """The results' gradients. One that only a peer's loss needs still reaches shared statistics."""
    is_needed = [gradient is not None for gradient in gradients]
    if ctx.peers:
        is_needed = ctx.peers.sum_tensors(
            ctx.peers.axis, f"the backward pass of {place}", torch.tensor(is_needed).int()
        ).tolist()
    return {
        i: torch.zeros(shape, dtype=dtype, device=device) if gradient is None else gradient
        for i, (gradient, (shape, dtype, device)) in enumerate(
            zip(gradients, ctx.types, strict=True)
        )
        if is_needed[i]
    }


def _one_by_one(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """Lets a backward pass take a batch of gradients, as `jacobian(vectorize=True)` gives it."""

    def looped(ctx: Any, *gradients: Tensor | None) -> Gradients:
        given = {
            i: g for i, g in enumerate(gradients) if g is not None and is_legacy_batchedtensor(g)
        }
        if not given:
            return backward(ctx, *gradients)
        batches = (torch._remove_batch_dim(g, 1, 0, 0) for g in given.values())
        rows = (
            dict(enumerate(gradients)) | dict(zip(given, row, strict=True))
            for row in zip(*batches, strict=True)
        )
        columns = zip(*(backward(ctx, *row.values()) for row in rows), strict=True)
        return tuple(
            None if x[0] is None else torch._add_batch_dim(torch.stack(x), 0, 1) for x in columns
        )

    return looped


class _Handle(torch.autograd.Function):
    """Stands for a tensor in the autograd graph, without keeping its values."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return x.new_zeros(()).expand(x.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return gradient


class _Staged(torch.autograd.Function):
    """Gives the results of one stage, which are computed already, their backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        peers: Peers | None,
        node: _Node,
        results: list[Tensor],
        ticket: Tensor,
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.node = node
        # Not saved: autograd would refuse any change, also to one that this gradient does not need.
        ctx.parameters = {i: (inputs[i], inputs[i]._version) for i in node.live}
        ctx.save_for_backward(ticket, *(x for i, x in enumerate(inputs) if i not in node.live))
        return _remember(ctx, peers, results)

    @staticmethod
    @_one_by_one
    @on_own_devices
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        executable, stage, live, name = ctx.node
        ticket, *saved = ctx.saved_tensors
        count, remaining = len(saved) + len(live), iter(saved)
        inputs = [ctx.parameters[i][0] if i in live else next(remaining) for i in range(count)]
        given = {stage.outputs[i]: gradient for i, gradient in _given(ctx, gradients, name).items()}
        if not given:
            return (None,) * (4 + count)
        active, reached = tuple(given), executable.reached_from(tuple(given))
        # A hook on saved tensors may have kept only a copy of the ticket.
        kept = None if torch.is_grad_enabled() else _tickets.get(int(ticket))
        needed = live if kept is None else bits(union(executable.stages.reads[i] for i in active))
        for i in live.keys() & needed:
            _require_unchanged(live[i], *ctx.parameters[i])
        places = [Output(inputs[i].device) for i in reached]
        if kept is None:
            pullback = executable.function(active).vjp(tuple(range(len(active))), tuple(reached))
            found = _apply(_Recomputed, ctx.peers, pullback, places, *inputs, *given.values())
        else:
            with jax.enable_x64(True):
                of_outputs = list(given.values())
                found = executable.backward(active, kept.residuals, of_outputs, places, ctx.peers)
        by_input = dict(zip(reached, found, strict=True))
        return None, None, None, None, *map(by_input.get, range(count))


def _require_unchanged(name: str, parameter: Tensor, version: int) -> None:
    if parameter._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: {name} is at version {parameter._version}; expected version {version} "
            "instead. Call `backward` before the optimizer's step, or run the model again after it."
        )


class _Recomputed(torch.autograd.Function):
    """A gradient that can itself be differentiated, to any order."""

    @staticmethod
    @on_own_devices
    def forward(
        ctx: Any,
        peers: Peers | None,
        function: Differentiable,
        places: list[Output],
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        with jax.enable_x64(True):
            return _remember(ctx, peers, function(inputs, places, peers))

    @staticmethod
    @_one_by_one
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        inputs = ctx.saved_tensors
        given = _given(ctx, gradients, "a gradient")
        with jax.enable_x64(True):
            is_used = ctx.function.used_by(tuple(given))
        wanted = tuple(i for i, used in enumerate(is_used) if used and ctx.needs_input_grad[3 + i])
        by_input = {}
        if wanted:
            pullback = ctx.function.vjp(tuple(given), wanted)
            places = [Output(inputs[i].device) for i in wanted]
            found = _apply(_Recomputed, ctx.peers, pullback, places, *inputs, *given.values())
            by_input = dict(zip(wanted, found, strict=True))
        return None, None, None, *map(by_input.get, range(len(inputs)))
