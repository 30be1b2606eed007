"""Turns one run of a converted module's method, or of a function, into a program.

The run is a `Trial`. This file decides what becomes of each thing in its report:

| The code | What happens |
|---|---|
| Assigns a plain value to a module | It is assigned to the converted module too |
| Counts, draws or logs, anywhere else | That has happened. The next call runs the code again. |
| Stores a tensor made of weights and constants | It is a cache, and is dropped with its keys |
| Stores a tensor made of the input, in the model | An error, since it has no values |
"""

import functools
import types
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from dataclasses import dataclass
from typing import NamedTuple

import jax
import torch

from jaxsync.extend import MISSING, Place, Structure, Watch, is_watched
from torch_bridge._base import CaptureError, flatten, leaves_in
from torch_bridge._capture import Change, Report, TorchWatch, Trial, traced_in
from torch_bridge._graph import LoweredGraph, Range, Source, Traced, Value
from torch_bridge._module.traced_weights import TracedWeights, traced
from torch_bridge._record import KEPT, KEPT_MESSAGE, SelectingRecorder
from torch_bridge._state import (
    MODULE_INTERNALS,
    FlatModel,
    Node,
    captured_replica,
    join,
)

#: The name of a method of the model, or a function.
Callee = str | Callable[..., object]
_HOOK_TABLES = {name for name in MODULE_INTERNALS if "_hooks" in name}
_LAZY = (Iterator, KeysView, ValuesView, ItemsView)


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Submodule(NamedTuple):
    """An argument or a result that is one of the modules, by its position in the `FlatModel`."""

    node: int


@dataclass
class Capture:
    #: From the weights and then the arguments, to the results and then the updated weights.
    lowered: LoweredGraph
    #: The leaves of the result, with a `Value` for each array, and its containers.
    leaves: list[object]
    structure: Structure
    #: Positions among the model's weights.
    updated: list[int]
    flipped: list[int]
    assigned: list[Change]
    #: Tells whether the graph is still right. None if the code has to run again at each call.
    watch: Watch | None


class UnlistedModule(BaseException):
    """Ends a capture that has met a converted module which is not among its own.

    It is no `Exception`, so that the code being captured lets it through.
    """

    def __init__(self, node: Node) -> None:
        self.node = node


class _Run(NamedTuple):
    report: Report
    leaves: list[object]
    structure: Structure
    updates: dict[int, Value]
    ranges: dict[Range, None]

    def values(self) -> list[Value]:
        return [*(x for x in self.leaves if isinstance(x, Value)), *self.updates.values()]


def capture(flat: FlatModel, method: Callee, leaves: list[object], structure: Structure) -> Capture:
    """`leaves` and `structure` make up `(args, kwargs)`, with an `ArraySpec` for each array."""
    tracer = _Tracer(flat, method, leaves, structure)
    run = tracer.run()
    try:
        if tracer.recorder.graph.must_run_again:
            run.report.watch.undo()
            tracer.weights.rebuild()
            run = tracer.run()
        flipped = tracer.weights.replica.flipped()
        has_arrays = any(isinstance(leaf, ArraySpec | Value) for leaf in (*leaves, *run.leaves))
        assigned = tracer.settle(run, has_arrays)
        lowered = LoweredGraph(tracer.inputs, run.values(), flat.axis_name, run.ranges)
        sources = {x for x in lowered.used if x.call is None and x.constant is None}
        if not sources.issubset(tracer.inputs):
            raise CaptureError(KEPT_MESSAGE)
    except BaseException:
        run.report.watch.undo()
        raise
    run.structure.register_with_jax()
    watch = run.report.watch
    if is_pure := not (watch.writes() or watch.gap):
        watch.accept()
    # A call with no arrays in or out, such as `train()`, is plain Python.
    is_reusable = is_pure and has_arrays and not (assigned or flipped)
    updated, guard = list(run.updates), watch if is_reusable else None
    return Capture(lowered, run.leaves, run.structure, updated, flipped, assigned, guard)


def is_under_jit() -> bool:
    return isinstance(jax.lax.full((), 0) + 0, jax.core.Tracer)


class _Tracer:
    def __init__(
        self, flat: FlatModel, method: Callee, leaves: list[object], structure: Structure
    ) -> None:
        self.flat, self.method, self.leaves, self.structure = flat, method, leaves, structure
        self.recorder = SelectingRecorder()
        if callable(method):
            self.recorder.check_outsider = self._check_outsider
        specs = [leaf for leaf in leaves if isinstance(leaf, ArraySpec)]
        self.device = specs[0].device if specs else flat.device()
        self.weights = TracedWeights(flat, self.recorder, self.device)
        self.arguments = [Value(x.shape, x.dtype, Source.ARGUMENT, device=x.device) for x in specs]
        self.inputs = self.weights.inputs + self.arguments

    def run(self) -> _Run:
        """Runs the code on the replica, as the last run has left it but for its weights."""
        flat, replica, callee = self.flat, self.weights.replica, self.method
        tensors = list(map(traced, self.arguments))
        arrays = iter(tensors)
        given = [
            next(arrays)
            if type(x) is ArraySpec
            else replica.modules[x.node]
            if type(x) is Submodule
            else x
            for x in self.leaves
        ]
        shared = {id(x): x for x in (callee, *self.leaves)}
        modules = [(flat.full_path(number), one) for number, one in enumerate(replica.modules)]
        title = self._name() if callable(callee) else flat.full_path(0)
        self.trial = Trial(
            self.recorder, modules, replica.copies | shared, [*replica.tensors, *tensors], title
        )
        function = getattr(replica.root, callee) if isinstance(callee, str) else callee

        def call(*args: object, **kwargs: object) -> object:
            result = function(*args, **kwargs)
            return list(result) if isinstance(result, _LAZY) else result

        watch = TorchWatch(self.recorder, replica.modules, self._is_converted)
        watch.add(self._name(), function)
        token = captured_replica.set(replica)
        try:
            arguments = self.structure.unflatten(given)
            report = self.trial.run(call, arguments, watch, self.device, flat.replicas())
        finally:
            captured_replica.reset(token)
        try:
            leaves, _, structure = flatten(report.result, "result")
            leaves = list(map(self._result, leaves))
            updates = self.weights.take_updates()
        except BaseException:
            watch.undo()
            raise
        changes = [change for change in report.changes if self._lasts(change)]
        return _Run(
            report._replace(changes=changes), leaves, structure, updates, self.recorder.ranges
        )

    def _is_converted(self, value: object) -> bool:
        """A function's converted models are found before it runs, so that it runs only once."""
        if not isinstance(value, Node):
            return False
        if callable(self.method) and id(value) not in self.weights.replica.by_node:
            raise UnlistedModule(value)
        return True

    def _result(self, leaf: object) -> object:
        modules = self.weights.replica.modules
        if isinstance(leaf, torch.nn.Module) and leaf in modules:
            return Submodule(modules.index(leaf))
        if isinstance(leaf, torch.nn.Module):
            raise CaptureError(
                f"`{self._name()}` returns a new {type(leaf).__name__}, which would have no "
                "weights. Call it on the torch module, and convert the result."
            )
        return self.recorder.adopt(leaf).cell.read() if isinstance(leaf, torch.Tensor) else leaf

    def _lasts(self, change: Change) -> bool:
        """Not if it is scratch, or a weight's new value, which is in the graph."""
        is_weight = change.name in self.flat.positions[change.node]
        now = (
            getattr(self.weights.replica.modules[change.node], change.name, None)
            if is_weight
            else None
        )
        is_put_back = now is change.old is not change.value and is_weight
        return not (is_put_back or change.name in self.flat.scratch)

    def settle(self, run: _Run, has_arrays: bool) -> list[Change]:
        """The assignments to repeat on the converted model. Raises for what would be lost."""
        changes, watch = run.report.changes, run.report.watch
        self._release_tensors(run.report.writes)
        caches = [change for change in changes if self._is_cache(change)]
        writes = watch.writes()
        stored = [place for place in writes if _is_derived(place.read())]
        is_frozen = (
            has_arrays and (changes or writes or watch.gap) and not is_watched() and is_under_jit()
        )
        if not (caches or stored or is_frozen):
            return changes

        # A second run tells state, which changes again, from what only describes a cache.
        second = self.run()
        second.report.watch.undo()
        second.report.watch.accept()
        is_alike = (run.values(), list(run.updates)) == (second.values(), list(second.updates))
        state = {self.trial.path_of(change): change for change in second.report.changes}
        again = {place.path for place in second.report.writes}
        for path, change in state.items():
            if change[:2] in [cache[:2] for cache in caches]:
                raise CaptureError(
                    f"`{path}` changes on every call, and holds a tensor or a layer. Keep such "
                    "state in a buffer (`register_buffer`). If the result does not depend on it, "
                    f"convert with `scratch=[{change.name!r}]`."
                )
        # Hooks that are installed on first use, and the flags that say so, may be anywhere.
        is_anywhere = stored or any(cache.name in _HOOK_TABLES for cache in caches)
        nodes = range(len(self.flat.nodes)) if is_anywhere else {cache.node for cache in caches}
        kept = [
            c
            for c in changes
            if c.node not in nodes or c.name == "training" or self.trial.path_of(c) in state
        ]
        undone = [p for p in writes if p in stored or ((caches or stored) and p.path not in again)]
        _take_back(undone)
        has_dropped = len(changes) - len(kept) + len(undone) > len(caches) + len(stored)
        is_explained = (state or again or watch.gap) and list(run.updates) == list(second.updates)
        if is_frozen:
            draws = (
                p.path for p in second.report.writes if p.key is None or p.path.startswith("self")
            )
            self._require_no_state(next(iter([*state, *draws]), None), is_alike)
        elif not is_alike and (watch.has_iterator or (has_dropped and not is_explained)):
            raise CaptureError(
                f"`{self._name()}` keeps a tensor between calls, and computes something else on "
                "its second call than on its first. Keep that tensor in a buffer. If the first "
                "call only initializes the module, make that call before `convert`."
            )
        return kept

    def _require_no_state(self, state: str | None, is_alike: bool) -> None:
        if state or not is_alike:
            what = (
                f"changes `{state}` on every call"
                if state
                else "computes something else on its second call"
            )
            raise CaptureError(
                f"`{self._name()}` {what}, but under a `jit` of your own its Python code runs only "
                "once. Call it outside `jit`, or through `jaxsync.Trainer` or `DataParallel`. Or "
                "keep state in buffers, and draw random numbers with torch."
            )

    def _release_tensors(self, writes: list[Place]) -> None:
        """Deals with the tensors made of the input that the code has left outside the twin."""
        for place in (place for place in writes if _varies(place.read())):
            if place.path.startswith("args"):  # such as a cache of keys, which is also returned
                _take_back([other for other in writes if other.path.startswith("args")])
            elif place.path.startswith("self") and ".<" not in place.path:
                raise _lost(place.path.removeprefix("self."), "")
            elif isinstance(place.read(), Traced):
                place.assign(KEPT)

    def _is_cache(self, change: Change) -> bool:
        """Raises if it is neither that nor a plain value."""
        module, path = self.weights.replica.modules[change.node], self.trial.path_of(change)
        if change.name in module._modules or change.value is MISSING or change.name == "__class__":
            raise CaptureError(
                f"The call replaces the submodule `{path}`, or deletes it. "
                "Do that before `convert`, or assign a torch module to the converted one."
            )
        if change.name in _HOOK_TABLES:
            return True
        if not _refers_to_model(change.value):
            return False
        saved = {*module._parameters, *module._buffers} - module._non_persistent_buffers_set
        if change.name in saved and change.value is not change.old:
            raise CaptureError(
                f"The call creates or resizes `{path}`. "
                "Weights keep their shapes, so make that call before `convert`."
            )
        if _varies(change.value):
            raise _lost(path, change.name)
        return True

    def _check_outsider(self, tensor: torch.Tensor) -> None:
        """A function may close over parameters, as constants, but not over those being trained."""
        if tensor.is_meta:
            self.recorder.refuse_outsider(tensor)
        if (path := self._source_parameters.get(id(tensor))) is not None:
            raise CaptureError(
                f"In {self.recorder.locate()}, `{path}` is read from the torch module that the "
                "model was converted from, which is not the one being trained. Use the model that "
                "the function is given. For a teacher that stays as it is, close over a "
                "`copy.deepcopy` of the module."
            )

    @functools.cached_property
    def _source_parameters(self) -> dict[int, str]:
        return {
            id(parameter): join(self.flat.full_path(number), name)
            for number, node in enumerate(self.flat.nodes)
            for name, reference in node._origin.source_parameters.items()
            if (parameter := reference()) is not None
        }

    def _name(self) -> str:
        if not isinstance(self.method, str):
            return getattr(self.method, "__name__", type(self.method).__name__)
        method = "forward" if self.method == "__call__" else self.method
        return f"{type(self.weights.replica.root).__name__}.{method}"


def _refers_to_model(value: object) -> bool:
    kinds = torch.Tensor | torch.nn.Module | types.MethodType
    return any(isinstance(leaf, kinds) for leaf in leaves_in(value))


def _varies(value: object) -> bool:
    """Whether it holds a tensor that depends on the input, or on chance."""
    varying = Source.ARGUMENT | Source.RANDOM
    return any(x.cell.read().sources & varying for x in traced_in(value))


def _is_derived(value: object) -> bool:
    return bool(traced_in(value)) and not _varies(value)


def _take_back(places: list[Place]) -> None:
    for place in reversed(places):  # the end of a list first
        if place.can_be_assigned:
            place.assign(place.value)


def _lost(path: str, name: str) -> CaptureError:
    name = name or path.partition("[")[0].rpartition(".")[2]
    return CaptureError(
        f"The call stores a tensor in `{path}`, where it would be lost. Return it, or keep it in "
        "a buffer of a fixed shape. If no one reads it afterwards, convert with "
        f"`scratch=[{name!r}]`."
    )
