"""Copies of Synchronized-BatchNorm-PyTorch's layer, which synchronizes threads through pipes.

Its `forward` has two branches. Alone, it calls `F.batch_norm`. On several devices it sends its sums
to a master and normalizes by hand. In the original the two agree but for where `eps` goes, and the
first is used, since it is more accurate. Many copies were edited in the second branch only, which
is the one that their authors trained with. Those take it, without the pipes.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from jaxsync.extend import flatten, warn_user
from torch_bridge._graph import Args, Kwargs, find_nested, map_nested
from torch_bridge._record.on_cpu import OnCpu
from torch_bridge._record.patches import patched, recording_lock
from torch_bridge.ops import device_sum

_add_up: contextvars.ContextVar[Callable[[Tensor], Tensor] | None] = contextvars.ContextVar(
    "add_up", default=None
)


@contextlib.contextmanager
def summing_with(add_up: Callable[[Tensor], Tensor] | None) -> Iterator[None]:
    """Has the second branch add its sums to those of ranks or devices with batches of their own."""
    token = _add_up.set(add_up)
    try:
        yield
    finally:
        _add_up.reset(token)


def is_thread_based(module: object) -> bool:
    """Whether this is a copy of Synchronized-BatchNorm-PyTorch's layer."""
    return isinstance(module, _BatchNorm) and "_sync_master" in vars(module)


class BranchChoices:
    """Remembers which branch the layers of one model take, so that the user is told once.

    In a copy of a layer, it takes the place of the master, which holds locks.
    """

    __slots__ = ("_differs", "_told")
    watched_attributes = ()

    def __init__(self) -> None:
        self._differs: dict[tuple[object, ...], bool] = {}
        self._told: set[type] = set()

    def __deepcopy__(self, memo: object) -> "BranchChoices":
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return BranchChoices, ()

    def call(
        self,
        layer: _BatchNorm,
        forward: Callable[..., object],
        args: Args,
        kwargs: Kwargs,
        replicas: int = 1,
    ) -> object:
        """Calls `forward`, a method of `layer`, on the branch that it was trained with.

        There are several `replicas` only in a `pmap` of the user's own.
        """
        if not layer.training or not self._takes_second_branch(layer, args, kwargs):
            return forward(*args, **kwargs)
        # The lock must not be held while others are awaited, and then no one shares the layer.
        lock = contextlib.nullcontext() if _add_up.get() else recording_lock
        with lock, _as_master(layer, replicas):
            return forward(*args, **kwargs)

    def _takes_second_branch(self, layer: _BatchNorm, args: Args, kwargs: Kwargs) -> bool:
        if not hasattr(layer, "_data_parallel_master"):
            return False
        given = map_nested(Tensor, lambda x: f"{x.dim()}-d", (args, kwargs))
        settings = [x for x in vars(layer).items() if isinstance(x[1], bool | float | str)]
        key = type(layer), repr(given), tuple(settings)
        if key not in self._differs:
            # Another thread has none of the modes that a capture has switched on in this one.
            with recording_lock, ThreadPoolExecutor(1) as pool:
                failure = (
                    outcome := pool.submit(_branches_differ, layer, args, kwargs)
                ).exception()
            self._differs[key] = failure is None and outcome.result()
            if self._differs[key]:
                self._tell(
                    type(layer),
                    "computes something else on several devices than on one. Its multi-device "
                    "branch is used, on any number of devices, since that is how it was trained.",
                )
            elif failure is not None and not isinstance(failure, AssertionError):
                self._tell(
                    type(layer),
                    f"has a multi-device branch that cannot run here ({failure!r}). Its one-device "
                    "branch is used, synchronized. Check that the two compute the same.",
                )
        return self._differs[key]

    def _tell(self, kind: type, finding: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            warn_user(f"`{kind.__module__}.{kind.__name__}` {finding}")


_OF_OLD_PICKLES = BranchChoices()


def thread_based_layers_as_trained(replicas: int = 1) -> contextlib.AbstractContextManager[None]:
    """Has each copied layer that this thread calls take the branch that it was trained with."""

    def call(
        original: Callable[..., object], layer: Any, /, *args: object, **kwargs: object
    ) -> object:
        if not is_thread_based(layer):
            return original(layer, *args, **kwargs)
        choices = layer._sync_master
        choices = choices if isinstance(choices, BranchChoices) else _OF_OLD_PICKLES
        return choices.call(layer, original.__get__(layer), args, kwargs, replicas)

    return patched("torch.nn.modules.batchnorm._BatchNorm._call_impl", call)


class _MasterWithoutPipes:
    def __init__(self, layer: Any, replicas: int) -> None:
        self._layer, self._replicas = layer, replicas

    def run_master(self, message: object) -> object:
        """Every replica has a message of the same sizes."""

        def reduce_add(_: object, device: object, count: int, *sums: Tensor) -> tuple[Tensor, ...]:
            return sums if self._replicas == 1 else tuple(map(device_sum, sums[:count]))

        with contextlib.ExitStack() as stack:
            if add_up := _add_up.get():
                message = _summed(message, add_up)
                stack.enter_context(recording_lock)
                stack.enter_context(_CountAboveOne())
            stack.enter_context(
                patched("torch.nn.parallel._functions.ReduceAddCoalesced.apply", reduce_add)
            )
            stack.enter_context(
                patched(
                    "torch.nn.parallel._functions.Broadcast.apply",
                    lambda _, devices, *tensors: tensors * self._replicas,
                )
            )
            return self._layer._data_parallel_master(list(enumerate([message] * self._replicas)))[
                0
            ][1]


def _summed(message: object, add_up: Callable[[Tensor], Tensor]) -> object:
    """The message of all peers together. Its count, which was an int, becomes a tensor."""
    leaves, _, structure = flatten(message, "message")
    like = next(x for x in leaves if torch.is_tensor(x))
    parts = [x if torch.is_tensor(x) else like.new_full((), x, dtype=torch.float64) for x in leaves]
    totals = add_up(torch.cat([x.double().ravel() for x in parts]))
    return structure.unflatten(
        total.view(x.shape).to(x.dtype) if torch.is_tensor(x) else total.detach()[0]
        for total, x in zip(totals.split([x.numel() for x in parts]), leaves, strict=True)
    )


class _CountAboveOne(TorchFunctionMode):
    """Answers the master's `assert count > 1`, for which a captured count has no value."""

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_check = (
            function is Tensor.gt and args[0].dim() == 0 and type(args[1]) is int and args[1] == 1
        )
        return is_check or function(*args, **(kwargs or {}))


@contextlib.contextmanager
def _as_master(layer: nn.Module, replicas: int = 1) -> Iterator[None]:
    master = _MasterWithoutPipes(layer, replicas)
    state = {"_is_parallel": True, "_parallel_id": 0, "_sync_master": master}
    before = {name: vars(layer).get(name) for name in state}
    vars(layer).update(state)
    try:
        yield
    finally:
        vars(layer).update(before)


def _branches_differ(layer: _BatchNorm, args: Args, kwargs: Kwargs) -> bool:
    """Compares outputs, gradients and buffers on small random inputs, with next to no `eps`."""
    results = []
    for is_parallel in (False, True):
        generator = torch.Generator().manual_seed(0)
        probe = _with_random_weights(layer, generator)
        vars(probe).update(eps=1e-14, _is_parallel=False)
        given = map_nested(
            Tensor, functools.partial(_small_like, generator=generator), (args, kwargs)
        )
        with OnCpu(), _as_master(probe) if is_parallel else contextlib.nullcontext():
            outputs = list(find_nested(Tensor, probe.forward(*given[0], **given[1])))
        inputs = [x for x in find_nested(Tensor, given) if x.requires_grad]
        totals = [output.sin().sum() for output in outputs]
        gradients = torch.autograd.grad(totals, inputs, materialize_grads=True)
        results.append([*outputs, *gradients, *probe.buffers()])
    pairs = zip(*results, strict=True)
    return not all(torch.allclose(a.double(), b.double(), 1e-6, 1e-6) for a, b in pairs)


def _with_random_weights(module: nn.Module, generator: torch.Generator) -> nn.Module:
    probe = object.__new__(type(module))
    vars(probe).update(vars(module))
    vars(probe).pop("forward", None)  # one set on the instance would run the original
    for table in ("_parameters", "_buffers"):
        vars(probe)[table] = map_nested(
            Tensor, lambda x: _random(x.shape, x.dtype, generator), vars(module)[table]
        )
    vars(probe)["_modules"] = map_nested(
        nn.Module, lambda child: _with_random_weights(child, generator), module._modules
    )
    return probe


def _small_like(x: Tensor, generator: torch.Generator) -> Tensor:
    """All channels are kept. A vector beside the input may be one entry per row or per channel."""
    shape = [n if axis < 2 else min(n, 3) for axis, n in enumerate(x.shape)]
    return _random(shape, x.dtype, generator).requires_grad_(x.dtype.is_floating_point)


def _random(shape: Any, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    if not dtype.is_floating_point:
        return torch.zeros(shape, dtype=dtype)
    return 0.5 + torch.rand(shape, dtype=torch.float64, generator=generator)
