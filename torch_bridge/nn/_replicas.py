"""Copies of a module, one for each device, for subclasses and hooks that work on them.

Copies that stay alike, and share out one batch, are never run: the module runs on the whole batch.
Copies that were made to differ, or were given unrelated inputs, have no whole-batch program. They
run in torch as its own `DataParallel` would run them, a thread each, and meet in batch norm.
"""

import contextlib
import functools
import threading
import types
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from jaxsync.extend import MISSING, REPLICATION_HOOK, is_same
from torch_bridge._graph import find_nested, map_nested
from torch_bridge._record import BranchChoices, is_thread_based
from torch_bridge.nn._capture import Arguments, call_as_trained, own_attributes

_TABLES = ("_parameters", "_buffers", "_modules")


def has_hooks(module: nn.Module) -> bool:
    return any(
        hasattr(one, REPLICATION_HOOK) and not is_thread_based(one) for one in module.modules()
    )


def shallow_copy(module: nn.Module) -> nn.Module:
    """New modules around the same tensors."""
    copies = {id(one): object.__new__(type(one)) for one in module.modules()}
    for one in module.modules():
        held = vars(copies[id(one)])
        held.update(own_attributes(one))
        held.update((table, dict(held[table].items())) for table in _TABLES)
        held["_modules"].update(
            (k, copies[id(v)]) for k, v in one._modules.items() if v is not None
        )
        if getattr(held.get("forward"), "__self__", None) is one:
            held["forward"] = types.MethodType(held["forward"].__func__, copies[id(one)])
        if is_thread_based(one):  # it is synchronized without its pipes
            held[REPLICATION_HOOK] = _do_nothing
    return copies[id(module)]


def _do_nothing(context: object, copy_id: int) -> None:
    pass


def first_difference(module: nn.Module, others: Sequence[nn.Module]) -> str:
    """The path of an attribute that one of the others does not share, or an empty string."""
    ours = [(path, _contents(one)) for path, one in module.named_modules()]
    for other in others:
        theirs = [(path, _contents(one)) for path, one in other.named_modules()]
        if [path for path, _ in ours] != [path for path, _ in theirs]:
            return "submodules"
        for (path, a), (_, b) in zip(ours, theirs, strict=True):
            for name in {**a, **b}:
                if not is_same(a.get(name, MISSING), b.get(name, MISSING)):
                    return f"{path}.{name}".lstrip(".")
    return ""


def _contents(module: nn.Module) -> dict[str, object]:
    held = {
        k: v for k, v in own_attributes(module).items() if k not in (*_TABLES, REPLICATION_HOOK)
    }
    return {"__class__": type(module), **held, **module._parameters, **module._buffers}


def run_side_by_side(
    module: nn.Module,
    replicas: Sequence[nn.Module],
    inputs: Sequence[Arguments],
    gpus: Sequence[int],
    choices: BranchChoices,
) -> list[object]:
    """Each copy's output on its own input. Only the first copy's buffers are the module's."""
    copies, meeting = list(map(shallow_copy, replicas)), _Meeting(len(replicas))
    trained = {
        path: one for path, one in module.named_modules() if is_thread_based(one) and one.training
    }
    for index, copy in enumerate(copies):
        for path, one in copy.named_modules():
            if path in trained:
                vars(one)["forward"] = functools.partial(
                    _through_original, meeting, index, trained[path], choices
                )
    layers: dict[int, Hashable] = {}
    for index, copy in enumerate(copies):
        for path, one in copy.named_modules():
            for name, buffer in one._buffers.items():
                if buffer is not None:
                    own = one._buffers[name] = buffer.clone() if index else buffer
                    layers[id(own)] = path, name
    seeds = torch.randint(2**62, (len(copies),), generator=_fork_of_default_generator()).tolist()
    has_gradient, is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    dtypes = {kind: torch.get_autocast_dtype(kind) for kind in kinds}
    draws = list(map(_OwnDraws, seeds, gpus))
    streams = [torch.cuda.current_stream(gpu) if gpu >= 0 else None for gpu in gpus]

    def run(index: int) -> object:
        with meeting.attending(), contextlib.ExitStack() as modes:
            for kind, dtype in dtypes.items():
                modes.enter_context(torch.autocast(kind, dtype))
            if streams[index] is not None:  # a new thread has no GPU, and the default stream
                torch.cuda.set_device(gpus[index])
                modes.enter_context(torch.cuda.stream(streams[index]))
            modes.enter_context(torch.inference_mode(is_inference))
            modes.enter_context(torch.set_grad_enabled(has_gradient))
            with _Synchronized(meeting, index, layers), draws[index]:
                return copies[index](*inputs[index][0], **inputs[index][1])

    with ThreadPoolExecutor(len(copies)) as pool:
        outputs = list(pool.map(run, range(len(copies))))
    if any(own.has_drawn for own in draws):
        torch.randint(2**62, (len(copies),))
    return outputs


def _through_original(
    meeting: "_Meeting",
    index: int,
    layer: nn.Module,
    choices: BranchChoices,
    *args: object,
    **kwargs: object,
) -> Tensor:
    """A thread-based layer sees all rows at once, since its branches may keep other statistics."""

    def normalize(*tensors: Tensor) -> Any:
        remaining = iter(tensors)
        arguments = map_nested(Tensor, lambda _: next(remaining), (args, kwargs))
        with torch._C.DisableTorchFunction():
            return call_as_trained(layer, layer.forward, arguments, choices)

    request = _Request(list(find_nested(Tensor, (args, kwargs))), normalize)
    return meeting.normalized(index, id(layer), request)


def _fork_of_default_generator() -> torch.Generator:
    return torch.Generator().set_state(torch.get_rng_state())


class _OwnDraws(TorchDispatchMode):
    """Gives a thread random numbers that do not depend on how the threads take turns."""

    _lock = threading.Lock()

    def __init__(self, seed: int, gpu: int) -> None:
        super().__init__()
        self._generators = [torch.default_generator]
        self._generators += [torch.cuda.default_generators[gpu]] if gpu >= 0 else []
        own = (torch.Generator(shared.device).manual_seed(seed) for shared in self._generators)
        self._states = [generator.get_state() for generator in own]
        self.has_drawn = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **(kwargs or {}))
        with self._lock:
            before, shared = self._states, self._exchange(self._states)
            try:
                return op(*args, **(kwargs or {}))
            finally:
                self._states = self._exchange(shared)
                self.has_drawn |= not all(map(torch.equal, before, self._states))

    def _exchange(self, states: list[Tensor]) -> list[Tensor]:
        old = [generator.get_state() for generator in self._generators]
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)
        return old


class _Synchronized(TorchFunctionMode):
    def __init__(self, meeting: "_Meeting", index: int, layers: dict[int, Hashable]) -> None:
        super().__init__()
        self._meeting, self._index, self._layers = meeting, index, layers

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not F.batch_norm:
            return function(*args, **(kwargs or {}))
        given = dict(zip(("input", "running_mean", "running_var"), args, strict=False)) | kwargs
        if not given["training"]:
            return function(**given)
        mean = given["running_mean"]
        layer = given["input"].shape[1] if mean is None else self._layers.get(id(mean), id(mean))
        weight, bias, x = given.pop("weight"), given.pop("bias"), given.pop("input")
        request = _Request([x], functools.partial(function, **given))
        y = self._meeting.normalized(self._index, layer, request)
        per_channel = -1, *[1] * (x.dim() - 2)
        y = y if weight is None else y * weight.view(per_channel)
        return (y if bias is None else y + bias.view(per_channel)).to(x.dtype)


class _Request(NamedTuple):
    #: The input, and any others with an entry for each row, such as a conditional gain.
    tensors: list[Tensor]
    normalize: Callable[..., Tensor]


class _Meeting:
    """Once each thread waits in a batch norm or is done, those in one layer pool their rows."""

    def __init__(self, threads: int) -> None:
        self._running = threads
        self._condition = threading.Condition()
        self._waiting: dict[Hashable, dict[int, _Request]] = defaultdict(dict)
        self._answers: dict[int, Tensor | Exception] = {}

    @contextlib.contextmanager
    def attending(self) -> Iterator[None]:
        try:
            yield
        finally:
            with self._condition:
                self._running -= 1
                self._condition.notify_all()

    def normalized(self, index: int, layer: Hashable, request: _Request) -> Tensor:
        with self._condition:
            self._waiting[layer][index] = request
            self._running -= 1
            self._condition.wait_for(lambda: index in self._answers or not self._running)
            if index not in self._answers:
                for calls in self._waiting.values():
                    self._answers |= _pooled(dict(sorted(calls.items())))
                    self._running += len(calls)
                self._waiting.clear()
                self._condition.notify_all()
            answer = self._answers.pop(index)
        if isinstance(answer, Exception):
            raise answer
        return answer


def _pooled(calls: dict[int, _Request]) -> dict[int, Tensor | Exception]:
    try:
        homes = [request.tensors[0].device for request in calls.values()]
        requests = [r._replace(tensors=[x.to(homes[0]) for x in r.tensors]) for r in calls.values()]
        return dict(zip(calls, map(Tensor.to, _normalize_together(requests), homes), strict=True))
    except Exception as error:
        return dict.fromkeys(calls, error)


def _normalize_together(requests: list[_Request]) -> Sequence[Tensor]:
    normalize, inputs = requests[0].normalize, [request.tensors[0] for request in requests]
    if len({x.shape[1:] for x in inputs}) == 1:
        columns = zip(*(request.tensors for request in requests), strict=True)
        parts = normalize(*map(torch.cat, columns)).split(list(map(len, inputs)))
        return [part.clone() for part in parts]  # an activation may work in place
    # The images differ in size, so each pixel becomes a row.
    images = [x.movedim(1, -1) for x in inputs]
    rows = [image.flatten(0, -2) for image in images]
    pooled = normalize(torch.cat(rows)[..., *[None] * (inputs[0].dim() - 2)])
    return [
        part.view(image.shape).movedim(-1, 1).clone(memory_format=torch.contiguous_format)
        for part, image in zip(pooled.split(list(map(len, rows))), images, strict=True)
    ]
