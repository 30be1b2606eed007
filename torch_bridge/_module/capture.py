"""Turns one run of a converted module's method, or of a function, into a program."""

import contextlib
import functools
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn.modules.module import _has_any_global_hook

from jaxsync.extend import Structure, Watch, is_watched
from torch_bridge._base import CaptureError, flatten
from torch_bridge._capture import Change, TorchWatch, Trial
from torch_bridge._graph import LoweredGraph, Source, Value, digest
from torch_bridge._module.arguments import GivenArguments
from torch_bridge._module.effects import Run, settle
from torch_bridge._module.repeated import RepeatedCalls
from torch_bridge._module.traced_weights import TracedWeights, traced
from torch_bridge._record import KEPT_MESSAGE, SelectingRecorder, patched, recording_lock
from torch_bridge._state import (
    FlatModel,
    Node,
    captured_replica,
    join,
)

#: The name of a method of the model, or a function.
Callee = str | Callable[..., object]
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
    #: The result and the edits of the arguments: their leaves, with a `Value` for each array.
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


def capture(flat: FlatModel, method: Callee, leaves: list[object], structure: Structure) -> Capture:
    """`leaves` and `structure` make up `(args, kwargs)`, with an `ArraySpec` for each array."""
    _check_assigned(flat)
    tracer = _Tracer(flat, method, leaves, structure)
    run = tracer.run(repeats_calls=callable(method) and is_watched())
    try:
        if tracer.recorder.graph.must_run_again:
            run.report.watch.undo()
            tracer.weights.rebuild()
            run = tracer.run()
        flipped = tracer.weights.replica.flipped()
        has_arrays = any(isinstance(leaf, ArraySpec | Value) for leaf in (*leaves, *run.leaves))
        assigned = settle(run, tracer.run, tracer.title, has_arrays)
        lowered = LoweredGraph(tracer.inputs, run.values(), flat.axis_name, run.ranges)
        sources = {x for x in lowered.used if x.call is None and x.constant is None}
        if not sources.issubset(tracer.inputs):
            raise CaptureError(KEPT_MESSAGE)
    except BaseException:
        run.report.watch.undo()
        raise
    run.structure.children[0].register_with_jax()
    watch = run.report.watch
    if is_pure := not (watch.writes() or watch.gap):
        watch.accept()
    # A call with no arrays in or out, such as `train()`, is plain Python.
    is_reusable = is_pure and has_arrays and not (assigned or flipped)
    updated, guard = list(run.updates), watch if is_reusable else None
    return Capture(lowered, run.leaves, run.structure, updated, flipped, assigned, guard)


def _check_assigned(flat: FlatModel) -> None:
    """Refuses `model.fc = layer` followed by an edit of `layer`, of which the model has a copy."""
    for number, node in enumerate(flat.nodes):
        assigned = list(node._origin.just_assigned.values())
        node._origin.just_assigned.clear()
        if any((x := reference()) is not None and digest(x) != old for reference, old in assigned):
            raise ValueError(
                f"A torch layer or parameter was edited after it was assigned to "
                f"`{flat.full_path(number) or 'the model'}`, which holds a copy and so missed the "
                "edit. Assign it after editing it, or edit it inside `model.apply(fn)`."
            )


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

    def run(self, repeats_calls: bool = False) -> Run:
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
        title = self.title if callable(callee) else flat.full_path(0)
        trial = Trial(
            self.recorder, modules, replica.copies | shared, [*replica.tensors, *tensors], title
        )
        function = getattr(replica.root, callee) if isinstance(callee, str) else callee

        def call(*args: object, **kwargs: object) -> object:
            result = function(*args, **kwargs)
            return list(result) if isinstance(result, _LAZY) else result

        def new_watch() -> TorchWatch:
            return TorchWatch(self.recorder, replica.modules, self._is_converted)

        watch, repeated = new_watch(), RepeatedCalls(self.recorder, replica, trial, new_watch)
        repeating = patched("torch.nn.Module._call_impl", repeated)
        watch.add(self.title, function)
        if _has_any_global_hook():
            watch.on_gap("torch has a global hook")
        token = captured_replica.set(replica)
        try:
            before = GivenArguments(arguments := self.structure.unflatten(given))
            with recording_lock, repeating if repeats_calls else contextlib.nullcontext():
                report = trial.run(call, arguments, watch, self.device, flat.replicas())
        finally:
            captured_replica.reset(token)
        try:
            leaves, _, structure = flatten((report.result, before.edits()), "result")
            leaves = list(map(self._result, leaves))
            updates = self.weights.take_updates()
        except BaseException:
            watch.undo()
            raise
        changes = [change for change in report.changes if self._lasts(change)]
        return Run(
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
                f"`{self.title}` returns a new {type(leaf).__name__}, which would have no "
                "weights. Call it on the torch module, and convert the result."
            )
        if isinstance(leaf, torch.Tensor) and leaf.device.type == "meta":
            raise CaptureError(f"`{self.title}` returns a meta tensor, which has no values.")
        return self.recorder.adopt(leaf).cell.read() if isinstance(leaf, torch.Tensor) else leaf

    def _lasts(self, change: Change) -> bool:
        """Whether the change is to be kept. Scratch is not, and weights are the graph's results."""
        is_weight = change.name in self.flat.positions[change.node]
        is_update = is_weight and getattr(change.module, change.name, None) is not change.value
        return not (is_update or change.name in self.flat.scratch)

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

    @property
    def title(self) -> str:
        if not isinstance(self.method, str):
            return getattr(self.method, "__name__", type(self.method).__name__)
        method = "forward" if self.method == "__call__" else self.method
        return f"{type(self.weights.replica.root).__name__}.{method}"
