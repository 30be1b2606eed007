"""Batch norm among peers: ranks, or devices, that each run the model on a batch of their own.

Peers share no program, so their batches may have any shapes. They only add up small arrays, and
must do that in the same order. So before a module with batch norm runs, they vote: either all of
them run it in JAX, where `segments.py` fixes the order, or all run its code in torch.
"""

import abc
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from torch_bridge._base import current_op, find_lowering
from torch_bridge._graph import Call
from torch_bridge._record import jax_batch_norm, summing_with
from torch_bridge.nn._capture import LiveTrial


@dataclasses.dataclass(frozen=True, order=True)
class Axis:
    """The peers that share a layer's statistics. In a trace, this is the name of their axis."""

    members: tuple[int, ...]
    own: int

    @property
    def index(self) -> int:
        return self.members.index(self.own)


class Peers(abc.ABC):
    """One peer's view of the others, for one call of a wrapper and its backward pass."""

    #: All of them.
    axis: Axis

    @abc.abstractmethod
    def axis_of(self, module: nn.Module | None) -> Axis | None:
        """Who shares the statistics of the batch norms that this module's own code computes."""

    @abc.abstractmethod
    def vote(self, place: str, ballot: int) -> list[int]:
        """The ballots of those that are at this place. A missing peer's is -1."""

    @abc.abstractmethod
    def sum(self, axis: Axis, vector: jax.Array) -> jax.Array:
        """The sum over `axis`, on this peer's device."""

    @abc.abstractmethod
    def sum_tensors(self, axis: Axis, place: str, tensor: Tensor) -> Tensor:
        """The same in torch, with autograd. All must be at the same place."""

    def apply(self, function: type[torch.autograd.Function], *args: object) -> tuple[Tensor, ...]:
        """Applies an autograd function whose backward pass calls `sum`."""
        return function.apply(*args)

    def share_statistics_in(self, module: nn.Module) -> bool:
        layers = (one for one in module.modules() if isinstance(one, _BatchNorm))
        return any(layer.training and self.axis_of(layer) for layer in layers)

    @contextlib.contextmanager
    def synchronizing(self, module: nn.Module, path: str) -> Iterator[None]:
        """For the time that the module's code runs in torch."""
        if (axis := self.axis_of(module)) is None:
            yield
            return
        add_up = functools.partial(self.sum_tensors, axis, f"the statistics of `{path}`")
        with _TorchBatchNorm(axis, add_up), summing_with(add_up):
            yield


@dataclasses.dataclass(frozen=True)
class OverAxis:
    """Takes an operator's place in a graph, and has its lowering reduce over the peers."""

    op: Any
    axis: Axis

    @property
    def __name__(self) -> str:
        return self.op.__name__

    def __call__(self, *args: object) -> object:
        lowering: Any = self.op if self.op is jax_batch_norm else find_lowering(self.op)
        # The graph restores the context after each call.
        current_op.set(dataclasses.replace(current_op.get(), axis_name=self.axis))  # type: ignore[arg-type]
        return lowering(*args)


def synchronize(calls: Sequence[Call], peers: Peers, trial: LiveTrial, path: str) -> list[Call]:
    """Edits the captured calls that take batch statistics, and returns them."""
    by_path, edited = dict(trial.signature.root.named_modules(prefix=path)), []
    # Code may reach a layer that is not its submodule, so the running mean is the surer sign.
    by_mean: dict[object, nn.Module | None] = {
        trial.recorder.inputs.get(trial.signature.positions[id(layer.running_mean)]): layer
        for layer in trial.signature.modules
        if isinstance(layer, _BatchNorm) and layer.running_mean is not None
    }
    for call in calls:
        layer = by_path.get(call.place.module_path)
        if call.op is jax_batch_norm:
            _, _, _, mean, _, training, _, _, has_rows, _ = call.args
            if not (training and has_rows):
                continue
            if mean is not None:
                layer = by_mean[call.results[3]] = by_mean.get(mean, layer)
        elif call.op is not torch.ops.torch_bridge.device_sum.default:
            continue
        if axis := peers.axis_of(layer):
            call.op, call.checkpoints = OverAxis(call.op, axis), ()
            edited.append(call)
    return edited


class _TorchBatchNorm(TorchFunctionMode):
    def __init__(self, axis: Axis, add_up: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._axis, self._add_up = axis, add_up

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (names := _ARGUMENTS.get(function)) is not None:
            given = dict(zip(names.split(), args, strict=False)) | (kwargs or {})
            if given["training"]:
                return self._normalize(**given)
        return function(*args, **(kwargs or {}))

    def _normalize(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
        **_: object,
    ) -> Tensor:
        """Each peer writes its count, mean and variance into its own row, and all merge them."""
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        axes, per_channel = [0, *range(2, x.dim())], [-1, *[1] * (x.dim() - 2)]
        own_count = math.prod(x.shape[axis] for axis in axes)
        own_mean = x.sum(axes) / max(own_count, 1)
        centred = x - own_mean.view(per_channel)
        own_var = centred.square().sum(axes) / max(own_count, 1)
        rows = x.new_zeros(3, len(self._axis.members), x.shape[1])
        rows[:, self._axis.index] = torch.stack(
            [own_var.new_full(own_var.shape, own_count), own_mean, own_var]
        )
        counts, means, variances = self._add_up(rows)

        count = counts.detach().sum(0)
        shares = counts.detach() / count.clamp(min=1)
        mean = (shares * means).sum(0)
        var = (shares * (variances + (means - mean) ** 2)).sum(0)
        if running_mean is not None and running_var is not None:
            unbiased, rate = var * count / (count - 1).clamp(min=1), count.sign() * momentum
            for running, new in ((running_mean, mean), (running_var, unbiased)):
                running.data.add_((rate * (new - running)).detach())
        factor = (var + eps).rsqrt() * (1 if weight is None else weight)
        shift = (own_mean - mean) * factor + (0 if bias is None else bias)
        return (centred * factor.view(per_channel) + shift.view(per_channel)).to(input.dtype)


_ARGUMENTS = {
    F.batch_norm: "input running_mean running_var weight bias training momentum eps",
    torch.batch_norm: "input weight bias running_mean running_var training momentum eps cudnn",
}
