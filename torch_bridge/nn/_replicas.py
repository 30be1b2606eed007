"""Copies of a module, one for each device, for subclasses and hooks that work on them.

Copies that stay alike, and share out one batch, are never run: the module runs on the whole batch.
Copies that were made to differ, or were given unrelated inputs, have no whole-batch program. Each
runs on a device of its own, as a rank would, and they meet in batch norm.
"""

import functools
import itertools
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from jaxsync.extend import MISSING, REPLICATION_HOOK, is_same
from torch_bridge._record import is_thread_based
from torch_bridge.nn._capture import own_attributes
from torch_bridge.nn._execute import Peers, Threads, in_threads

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


def differ(copies: Sequence[nn.Module]) -> bool:
    """Whether one has an attribute, at any depth, that another does not share."""
    distinct = {id(copy): copy for copy in copies}.values()
    return any(
        not is_same(a.get(key, MISSING), b.get(key, MISSING))
        for a, b in itertools.pairwise(map(_contents, distinct) if len(distinct) > 1 else ())
        for key in a | b
    )


def _contents(module: nn.Module) -> dict[tuple[str, str], object]:
    return {
        (path, name): value
        for path, one in module.named_modules()
        for held in (own_attributes(one), one._parameters, one._buffers, {"__class__": type(one)})
        for name, value in held.items()
        if name not in (*_TABLES, REPLICATION_HOOK)
    }


def run_side_by_side(
    module: nn.Module,
    replicas: Sequence[nn.Module],
    gpus: Sequence[int],
    run: Callable[[nn.Module, Peers], object],
) -> list[object]:
    """What `run` gives for each copy, in a thread. The first copy has the module's buffers."""
    copies = list(map(shallow_copy, replicas))
    layers = {path: one for path, one in module.named_modules() if is_thread_based(one)}
    for index, copy in enumerate(copies):
        for path, one in copy.named_modules():
            if index:
                one._buffers.update(
                    {k: v.clone() for k, v in one._buffers.items() if v is not None}
                )
            elif path in layers:  # it may assign its statistics, and not write into them
                one._buffers = layers[path]._buffers
    with torch.random.fork_rng([]):  # the generator moves on only if a copy draws
        seeds = torch.randint(2**62, (len(copies),)).tolist()
    draws = list(map(_OwnDraws, seeds, gpus))

    def task(index: int) -> object:
        with draws[index]:
            return run(copies[index], Threads(index, gpus))

    outputs = in_threads([functools.partial(task, i) for i in range(len(copies))], gpus)
    if any(own.has_drawn for own in draws):
        torch.randint(2**62, (len(copies),))
    return outputs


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
