"""Runs a method of a module once without values, and turns what it did into a program."""

import contextlib
import functools
import itertools
import sys
import types
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from jaxsync.extend import StaticWatch as Watch
from jaxsync.extend import Structure
from torch_bridge._base import CallSite, CaptureError, flatten, leaves_in
from torch_bridge._graph import LoweredGraph, Source, Traced, Value
from torch_bridge._module.closed_over import ClosedOverModules
from torch_bridge._module.traced_weights import TracedWeights, traced
from torch_bridge._record import CumulativeMomentum, SelectingRecorder, recording
from torch_bridge._state import (
    Change,
    Copier,
    FlatModel,
    captured_replica,
    changed_trainability,
    changes_since,
    check_same_submodules,
    hook_changes,
    hook_tables,
    join,
    path_of,
    snapshot,
)

#: The name of a method of the model, or a function.
Callee = str | Callable[..., object]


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
    #: False for a call with no arrays in or out, such as `train()`: plain Python, run each time.
    is_reusable: bool
    #: The globals and class attributes that the code can reach.
    watch: Watch


class _TracedRun(NamedTuple):
    leaves: list[object]
    structure: Structure
    updates: dict[int, Value]

    def values(self) -> list[Value]:
        return [*(x for x in self.leaves if isinstance(x, Value)), *self.updates.values()]


def capture(flat: FlatModel, method: Callee, leaves: list[object], structure: Structure) -> Capture:
    """`leaves` and `structure` make up `(args, kwargs)`, with an `ArraySpec` for each array."""
    tracer = _Tracer(flat, method, leaves, structure)
    replica = tracer.replica
    before, watch = snapshot(replica), tracer.new_watch()
    hooks = hook_tables(replica)
    with tracer.closed_over.watched() if callable(method) else contextlib.nullcontext():
        run = tracer.run()
        check_same_submodules(replica)
        assigned = tracer.kept_changes(list(changes_since(before, replica)))
        flipped = changed_trainability(replica)
        has_arrays = any(isinstance(leaf, ArraySpec | Value) for leaf in (*leaves, *run.leaves))
        if (hooked := hook_changes(hooks, replica)) and has_arrays:
            # Hooks installed on first use go with the replica, and so must the flags that say so.
            assigned = [change for change in assigned if change.name == "training"]
        else:
            assigned += map(tracer.checked_hooks, hooked)
        if has_arrays:
            watch = tracer.check_repeatable(run, watch)
    run.structure.register_with_jax()
    lowered = LoweredGraph(tracer.inputs, run.values(), flat.axis_name, tracer.recorder.ranges)
    return Capture(
        lowered, run.leaves, run.structure, list(run.updates), flipped, assigned, has_arrays, watch
    )


class _Tracer:
    def __init__(
        self, flat: FlatModel, method: Callee, leaves: list[object], structure: Structure
    ) -> None:
        self.flat, self.method, self.leaves, self.structure = flat, method, leaves, structure
        self.recorder = SelectingRecorder(self._locate)
        if callable(method):
            self.recorder.check_outsider = self._check_outsider
        self._numbers: dict[int, int] = {}
        specs = [leaf for leaf in leaves if isinstance(leaf, ArraySpec)]
        self.device = specs[0].device if specs else flat.device()
        self.weights = TracedWeights(flat, self.recorder, self.device)
        self.state, self.replica = self.weights.inputs, self.weights.replica
        arguments = [Value(x.shape, x.dtype, Source.ARGUMENT, device=x.device) for x in specs]
        self.inputs = self.state + arguments
        self._numbers = {id(module): i for i, module in enumerate(self.replica.modules)}
        self.closed_over = ClosedOverModules(self._numbers)
        for module in self.replica.modules:
            if isinstance(module, _BatchNorm) and module.momentum is None:
                module.momentum = CumulativeMomentum(module)

    def run(self) -> _TracedRun:
        traced_run = self._run_once()
        return self._run_once() if self.recorder.graph.must_run_again else traced_run

    def _run_once(self) -> _TracedRun:
        self.recorder.draws, self.recorder.ranges = itertools.count(), {}
        self.recorder.graph.begin_run()
        arrays = map(traced, self.inputs[len(self.state) :])
        copier = Copier(self.recorder.adopt)

        def argument(leaf: object) -> object:
            if isinstance(leaf, Submodule):
                return self.replica.modules[leaf.node]
            if isinstance(leaf, ArraySpec):
                return next(arrays)
            return leaf if callable(leaf) else copier(leaf)

        args, kwargs = self.structure.unflatten(map(argument, self.leaves))
        token = captured_replica.set(self.replica)
        try:
            with recording(self.recorder, self.device, replicas=self.flat.replicas()):
                callee = self.method
                callee = getattr(self.replica.root, callee) if isinstance(callee, str) else callee
                result = callee(*args, **kwargs)
                if isinstance(result, Iterator | KeysView | ValuesView | ItemsView):
                    result = list(result)
        finally:
            captured_replica.reset(token)
        leaves, _, structure = flatten(result, "result")
        return _TracedRun(
            [self._result(leaf) for leaf in leaves], structure, self.weights.take_updates()
        )

    def _result(self, leaf: object) -> object:
        if isinstance(leaf, torch.nn.Module) and id(leaf) in self._numbers:
            return Submodule(self._numbers[id(leaf)])
        if isinstance(leaf, torch.nn.Module):
            raise CaptureError(
                f"{self._title()} returns a new {type(leaf).__name__}, which would have no "
                "weights. Call it on the torch module, and convert the result."
            )
        return self.recorder.adopt(leaf).cell.read() if isinstance(leaf, torch.Tensor) else leaf

    def kept_changes(self, changes: list[Change]) -> list[Change]:
        """The assignments to repeat on the converted module.

        A stored tensor that depends only on weights is a cache, and is dropped. Any other raises.
        """
        caching = set()
        scratch = self.flat.scratch
        changes = [change for change in changes if change.name not in scratch]
        for change in changes:
            tensors = _tensors_in(change.value)
            if not tensors and not _holds_module(change.value):
                continue
            caching.add(change.node)
            module = self.replica.modules[change.node]
            saved = {*module._parameters, *module._buffers} - module._non_persistent_buffers_set
            if change.name in saved:
                raise CaptureError(
                    f"The call creates or resizes `{path_of(change, self.flat)}`. "
                    "Weights keep their shapes, so make that call before `convert`."
                )
            varying = Source.ARGUMENT | Source.RANDOM
            if any(isinstance(x, Traced) and x.cell.read().sources & varying for x in tensors):
                raise CaptureError(
                    f"The call stores a tensor in `{path_of(change, self.flat)}`, "
                    "where it would be lost. Return it, or keep it in a buffer of a fixed shape. "
                    f"If no one reads it afterwards, convert with `scratch=[{change.name!r}]`."
                )
        # Such a module's other attributes describe its cache, and are dropped along with it.
        return [c for c in changes if c.node not in caching or c.name == "training"]

    def checked_hooks(self, change: Change) -> Change:
        """A hook that a method registers is kept, unless it is bound to the replica."""
        for hook in change.value.values():
            cells = getattr(hook, "__closure__", None) or ()
            held = [hook, getattr(hook, "args", ()), *(cell.cell_contents for cell in cells)]
            if _holds_module(held) or _tensors_in(held):
                raise CaptureError(
                    f"{self._title()} registers a hook in `{path_of(change, self.flat)}` that "
                    "refers to a module or a tensor. Call it before `convert`."
                )
        return change

    def new_watch(self) -> Watch:
        sources = (node._origin.module for node in self.flat.nodes)
        roots = {path or "model": x for path, x in zip(self.flat.paths, sources, strict=True)}
        return Watch(
            {self._name(): self.method, **roots, "arguments": tuple(filter(callable, self.leaves))}
        )

    def check_repeatable(self, first: _TracedRun, watch: Watch) -> Watch:
        """Raises unless a second call does what the first did, since all calls replay one graph."""
        for _ in range(3):  # another thread may have drawn a number meanwhile
            state, drawn = snapshot(self.replica), watch.drawn_from()
            watch, assignments = self.new_watch(), self.closed_over.assignments()
            second = self.run()
            if not (used := drawn and watch.drawn_from()):
                break
        else:
            raise CaptureError(
                f"{self._title()} draws from `{used}`, and the graph would keep the first draw "
                "for ever. Draw with torch (`torch.rand(())`) and choose with `torch.where`, or "
                "switch that option off."
            )
        scratch = self.flat.scratch
        for change in changes_since(state, self.replica):
            if change.name not in scratch:
                raise CaptureError(
                    f"`{path_of(change, self.flat)}` changes on every call, but Python "
                    "code runs only while the graph is captured. Keep such state in a buffer "
                    "(`register_buffer`), and draw random numbers with torch. If the result does "
                    f"not depend on it, convert with `scratch=[{change.name!r}]`."
                )
        for key, now in self.closed_over.assignments().items():
            if assignments.get(key, now) != now:
                raise CaptureError(
                    f"`{key[1]}` changes on every call, but a module that {self._title()} closes "
                    "over is a constant. Keep such state in a buffer, and make the module a "
                    "submodule of the model."
                )
        if first.values() != second.values() or list(first.updates) != list(second.updates):
            raise CaptureError(
                f"{self._title()} computes something else on its second call than on its first, "
                "so it depends on Python state: a flag, a counter, the time, or a random generator "
                "that is not torch's. Keep state in buffers. If the first call only initializes "
                "the module, make that call before `convert`."
            )
        return self.new_watch() if watch.changed() else watch  # it may have written to a log

    def _check_outsider(self, tensor: torch.Tensor) -> None:
        """A function may close over parameters, as constants, but not over those being trained."""
        if tensor.is_meta:
            self.recorder.refuse_outsider(tensor)
        if (path := self._source_parameters.get(id(tensor))) is not None:
            raise CaptureError(
                f"In {self._locate()}, `{path}` is read from the torch module that the model was "
                "converted from, which is not the one being trained. Use the model that the "
                "function is given. For a teacher that stays as it is, close over a "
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
        return f"{type(self.replica.root).__name__}.{method}"

    def _title(self) -> str:
        return f"`{self._name()}`"

    def _locate(self) -> CallSite:
        """The module and the line that are running, from the Python stack."""
        number, line = None, ""
        frame: types.FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code is not _Tracer._run_once.__code__:
            code = frame.f_code
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if not line and package not in ("torch", "torch_bridge", "contextlib"):
                line = f"{code.co_filename}:{frame.f_lineno}"
            if number is None and package != "torch_bridge" and code.co_varnames[:1] == ("self",):
                number = self._numbers.get(id(frame.f_locals.get("self")))
            if line and number is not None:
                break
            frame = frame.f_back
        if number is None and callable(self.method):
            return CallSite(self._name(), line)
        return CallSite(self.flat.full_path(number or 0), line)


def _tensors_in(value: object) -> list[torch.Tensor]:
    return [x for x in leaves_in(value) if isinstance(x, torch.Tensor)]


def _holds_module(value: object) -> bool:
    return any(isinstance(x, torch.nn.Module | types.MethodType) for x in leaves_in(value))
