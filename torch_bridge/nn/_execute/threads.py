"""The devices of one process as peers, each with a thread.

Autograd runs one node at a time, so a device's backward pass could never meet another's. Their
nodes are therefore joined into one, whose backward pass starts the threads again.
"""

import contextlib
import contextvars
import functools
import itertools
import operator
import threading
import types
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import torch
from torch import Tensor, nn

from torch_bridge.nn._execute.peers import Axis, Peers

#: From the values that some threads have brought, in their order, an answer for each.
Combine = Callable[[list[Any]], Iterable[Any]]

_meeting: contextvars.ContextVar["_Meeting"] = contextvars.ContextVar("meeting")


def in_threads(tasks: Sequence[Callable[[], Any]], gpus: Sequence[int]) -> list[Any]:
    """Runs each task in a thread that has this one's modes, and its stream of the task's GPU."""
    meeting = _Meeting(len(tasks))
    has_gradient, is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    dtypes = {kind: torch.get_autocast_dtype(kind) for kind in kinds}

    def run(task: Callable[[], Any], stream: torch.cuda.Stream | None) -> Any:
        _meeting.set(meeting)
        with contextlib.ExitStack() as modes:
            modes.callback(meeting.leave)
            for kind, dtype in dtypes.items():
                modes.enter_context(torch.autocast(kind, dtype))
            if stream is not None:  # a new thread has no GPU, and the default stream
                torch.cuda.set_device(stream.device)
                modes.enter_context(torch.cuda.stream(stream))
            modes.enter_context(torch.inference_mode(is_inference))
            modes.enter_context(torch.set_grad_enabled(has_gradient))
            return task()

    streams = [torch.cuda.current_stream(gpu) if gpu >= 0 else None for gpu in gpus]
    with ThreadPoolExecutor(len(tasks)) as pool:
        return list(pool.map(run, tasks, streams))


class _Meeting:
    """Once each thread waits or is done, those that wait under one label combine their values."""

    def __init__(self, threads: int) -> None:
        self._running = threads
        self._condition = threading.Condition()
        self._waiting: dict[Hashable, dict[int, tuple[Any, Combine]]] = defaultdict(dict)
        self._answers: dict[int, Any] = {}

    def leave(self) -> None:
        with self._condition:
            self._running -= 1
            self._condition.notify_all()

    def meet(self, index: int, label: Hashable, value: object, combine: Combine) -> Any:
        with self._condition:
            self._waiting[label][index] = value, combine
            self._running -= 1
            self._condition.wait_for(lambda: index in self._answers or not self._running)
            if index not in self._answers:
                for requests in self._waiting.values():
                    self._answer(dict(sorted(requests.items())))
                self._waiting.clear()
                self._condition.notify_all()
            answer = self._answers.pop(index)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _answer(self, requests: dict[int, tuple[Any, Combine]]) -> None:
        values, combines = zip(*requests.values(), strict=True)
        try:
            self._answers.update(zip(requests, combines[0](list(values)), strict=True))
        except Exception as error:
            self._answers.update(dict.fromkeys(requests, error))
        self._running += len(requests)


class Threads(Peers):
    """The view of task number `index` of `in_threads`. Every batch norm is synchronized."""

    def __init__(self, index: int, gpus: Sequence[int]) -> None:
        self.axis, self._gpus = Axis(tuple(range(len(gpus))), index), gpus

    def _meet(self, label: Hashable, value: object, combine: Combine) -> Any:
        if (meeting := _meeting.get(None)) is None:
            raise RuntimeError(
                "A batch norm runs again under `torch.utils.checkpoint`, without the other "
                "devices' batches. Give the devices one batch, or use `DistributedDataParallel`."
            )
        return meeting.meet(self.axis.own, label, value, combine)

    def axis_of(self, module: nn.Module | None) -> Axis:
        return self.axis

    def vote(self, place: str, ballot: int) -> list[int]:
        ballots = self._meet(("vote", place), ballot, lambda ballots: [ballots] * len(ballots))
        return ballots + [-1] * (len(self._gpus) - len(ballots))

    def sum(self, axis: Axis, vector: jax.Array) -> jax.Array:
        def add_up(vectors: list[jax.Array]) -> list[jax.Array]:
            total = functools.reduce(operator.add, jax.device_put(vectors, vectors[0].sharding))
            return [jax.device_put(total, own.sharding) for own in vectors]

        return self._meet(("sum", vector.shape), vector, add_up)

    def sum_tensors(self, axis: Axis, place: str, tensor: Tensor) -> Tensor:
        def add_up(tensors: list[Tensor]) -> list[Tensor]:
            total = torch.stack([x.to(tensors[0].device) for x in tensors]).sum(0)
            return [total.to(own.device) for own in tensors]

        return self._meet(("tensors", place, tensor.shape), tensor, add_up)

    def apply(self, function: type[torch.autograd.Function], *args: object) -> tuple[Tensor, ...]:
        def join(members: list[Any]) -> list[tuple[Tensor, ...]]:
            contexts, results, arguments = zip(*members, strict=True)
            flat = itertools.chain(*arguments)
            attached = _Joint.apply((function, contexts, self._gpus), results, *flat)
            return _chunks(attached, list(map(len, results)))

        with torch.no_grad():
            results = function.forward(own := _Context(args), *args)
        return self._meet(function, (own, results, args), join)


class _Context(types.SimpleNamespace):
    """Stands in for one device's `ctx`."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = [torch.is_tensor(x) and x.requires_grad for x in args]

    def save_for_backward(self, *tensors: Tensor) -> None:
        self.to_save = tensors

    def set_materialize_grads(self, value: bool) -> None:
        pass


class _Joint(torch.autograd.Function):
    """One node for several applications of a function, whose forward passes are done."""

    @staticmethod
    def forward(ctx: Any, members: Any, results: Sequence[Any], *_: object) -> tuple[Tensor, ...]:
        ctx.function, ctx.contexts, ctx.gpus = members
        saved = [vars(own).pop("to_save") for own in ctx.contexts]
        ctx.counts = list(map(len, saved)), list(map(len, results))
        ctx.save_for_backward(*itertools.chain(*saved))
        ctx.set_materialize_grads(False)
        return tuple(itertools.chain(*results))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        shares = map(_chunks, (ctx.saved_tensors, gradients), ctx.counts)
        tasks = [
            functools.partial(
                ctx.function.backward,
                types.SimpleNamespace(**vars(own), saved_tensors=saved),
                *given,
            )
            for own, saved, given in zip(ctx.contexts, *shares, strict=True)
        ]
        return None, None, *itertools.chain(*in_threads(tasks, ctx.gpus))


def _chunks(items: Sequence[Any], counts: Sequence[int]) -> list[tuple[Any, ...]]:
    remaining = iter(items)
    return [tuple(itertools.islice(remaining, count)) for count in counts]
