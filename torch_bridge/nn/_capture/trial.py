"""Runs a module's `forward` on a copy, with tensors that have no values, and notes what it did."""

import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import _disable_current_modes

from jaxsync.extend import Flat, flatten
from torch_bridge._base import CallSite
from torch_bridge._graph import Traced, Value
from torch_bridge._record import (
    BranchChoices,
    CumulativeMomentum,
    is_our_fault,
    is_thread_based,
    recording,
)
from torch_bridge._state import Copier, is_immutable
from torch_bridge.nn._capture.journal import MISSING, Binding, Entry, Journal, as_dict, is_same
from torch_bridge.nn._capture.recorder import REASONS, PartRecorder, ancestry
from torch_bridge.nn._capture.signature import (
    DERIVED,
    CallKey,
    NotCapturable,
    StandInForward,
    is_library,
)
from torch_bridge.nn._capture.watch import CodeReads

Arguments = tuple[tuple[object, ...], dict[str, object]]


class TrialResult(NamedTuple):
    """What one run did."""

    #: The result, and the values of `assigned`.
    returned: Flat
    #: The attributes that it set, each with its module's position in the signature.
    assigned: list[tuple[int, str]]
    #: The new values of the inputs that it changed in place, by position.
    written: dict[int, Value]
    #: Those among them whose `.data` it assigned.
    rebound: set[int]

    def summary(self) -> list[object]:
        leaves = (x.cell.read() if isinstance(x, Traced) else repr(x) for x in self.returned.leaves)
        return [*leaves, self.returned.structure, self.assigned, self.written]


class _TwinCopier(Copier):
    def __init__(self, choices: BranchChoices) -> None:
        super().__init__(lambda tensor: tensor)
        self._branch_choices = choices

    def __call__(self, value: Any) -> Any:
        return super().__call__(value.__wrapped__ if isinstance(value, StandInForward) else value)


class Trial:
    """One attempt to capture a call. `undo` takes back whatever it did to real objects."""

    def __init__(
        self,
        module: nn.Module,
        path: str,
        arguments: Arguments,
        bindings: list[Binding],
        choices: BranchChoices,
    ) -> None:
        self._choices = choices
        self._module, self._path, self._arguments = module, path, arguments
        self._journal = Journal()
        self.signature = CallKey(module, self._journal)
        self.recorder = PartRecorder(self._locate, self.signature)
        self.signature.add(module)
        first = len(self.signature.tensors)
        self.signature.add(arguments)
        self.recorder.arguments = range(first, len(self.signature.tensors))
        self._modules = list(self.signature.modules)
        for binding in bindings:
            self.signature.add_binding(binding)
        self.watch = CodeReads(self.signature, self._journal, bindings)
        self._paths: dict[int, str] = {}
        #: Whether it set a value outside the module, such as a cache. A replay would not.
        self.has_effects = False

    def undo(self) -> None:
        self._journal.undo()
        self.watch.clear_caches()

    def run(self) -> TrialResult:
        """Raises unless the call does the same each time, and nothing that a replay would lose."""
        with _disable_current_modes():
            first = self._run(self._twin())
            summary, after = first.summary(), self._journal.again()
            for entry in self._journal.changes():
                self.has_effects = True
                self._refuse_kept_tensors(entry, after)
            twin = self._twin()
            second = self._run(twin)
            if changes := after.changes():
                raise NotCapturable(f"it changes `{changes[0].name}` at each call")
            if second.summary() != summary:
                raise NotCapturable("it computes something else at each call")
            if _plain_assignments(second):
                self._refuse_counters(twin)
                second = self._run(self._twin())
        return second

    def _refuse_kept_tensors(self, entry: Entry, journal: Journal) -> None:
        target, journal.name = entry.target, entry.name
        kept = CallKey(self._module, journal)
        kept.add(target.get() if isinstance(target, Binding) else target)
        if any(isinstance(tensor, Traced) for tensor in kept.tensors):
            raise NotCapturable(f"it keeps a tensor in `{entry.name}`")

    def _refuse_counters(self, twin: Copier) -> None:
        if counters := _plain_assignments(self._run(twin)):
            number, name = counters[0]
            raise NotCapturable(f"it changes {self._title(number, name)} at each call")

    def _twin(self) -> Copier:
        """Copies the module and its arguments. Tensors in them become the graph's inputs."""
        self.recorder.restart()
        copier = _TwinCopier(self._choices)
        tensors = self.signature.tensors[: self.recorder.arguments.stop]
        copier.memo.update((id(tensor), self.recorder.adopt(tensor)) for tensor in tensors)
        for hooks in (self._module._forward_pre_hooks, self._module._forward_hooks):
            copier.memo[id(hooks)] = type(hooks)()
        root = copier(self._module)
        copier(self._arguments)
        for tensor in tensors:
            vars(copier(tensor)).update(copier(vars(tensor)))
        self._paths = {id(twin): name for name, twin in root.named_modules()}
        for twin in root.modules():
            if isinstance(twin, _BatchNorm) and twin.momentum is None:
                twin.momentum = CumulativeMomentum(twin)
        return copier

    def _run(self, twin: Copier) -> TrialResult:
        root, (args, kwargs), journal = twin(self._module), twin(self._arguments), Journal()
        CallKey(root, journal).add((root, args, kwargs))
        has_gradient = torch.is_grad_enabled()
        with recording(self.recorder, None):
            try:
                with self.watch.watching():
                    result = call_as_trained(root, root.forward, (args, kwargs), self._choices)
            except Exception as error:
                if isinstance(error, REASONS) or is_our_fault(error):
                    raise
                # If the input is at fault, torch is about to say so in its own words.
                reason = f"without values it raises {type(error).__name__}: {str(error)[:200]}"
                raise self.recorder.failure or NotCapturable(reason) from error
            is_as_before = torch.is_grad_enabled() == has_gradient
        self.watch.clear_caches()
        if self.recorder.failure is not None:
            raise self.recorder.failure
        if not is_as_before:
            raise NotCapturable("it switches gradients on or off for its caller")
        assigned = dict(self._assignments(twin, journal))
        returned = self._flatten((result, list(assigned.values())), journal)
        return TrialResult(returned, list(assigned), *self._written())

    def _assignments(
        self, twin: Copier, journal: Journal
    ) -> Iterator[tuple[tuple[int, str], object]]:
        tables = {}
        for number, module in enumerate(map(twin, self._modules)):
            tables[id(vars(module))] = tables[id(module._buffers)] = number
        tensors = {id(vars(traced)) for traced in self.recorder.traced.values()}
        for entry in journal.changes():
            if id(entry.target) in tensors and set(_differing(entry)) <= {"cell", "meta"}:
                continue  # an assignment to `.data`
            if id(entry.target) not in tables:
                raise NotCapturable(f"it edits a Python object in place, near {entry.name}")
            number, before, now = tables[id(entry.target)], as_dict(entry), entry.target
            is_buffers = now is twin(self._modules[number])._buffers
            for name in _differing(entry):
                if name not in now or (is_buffers and name not in before):
                    raise NotCapturable(f"it adds or removes {self._title(number, name)}")
                yield (number, name), now[name]

    def _flatten(self, returned: object, journal: Journal) -> Flat:
        """Anything that is rebuilt at a replay must be new, or it would lose its identity."""

        def refuse_if_known(node: object) -> bool:
            is_known = node in journal or getattr(node, "__dict__", None) in journal
            if is_known and not torch.is_tensor(node):
                raise NotCapturable(
                    f"it returns or stores a {type(node).__name__} that it was given"
                )
            return False

        try:
            flat = flatten(returned, "result", refuse_if_known, objects=True)
        except ValueError as error:  # a cycle, or too many entries
            raise NotCapturable(str(error)) from error
        for leaf in flat.leaves:
            is_closure = isinstance(leaf, types.FunctionType) and leaf.__closure__
            if is_closure or not (isinstance(leaf, torch.Tensor) or is_immutable(leaf)):
                raise NotCapturable(f"it returns or stores a {type(leaf).__name__}")
        leaves = (self.recorder.adopt(x) if torch.is_tensor(x) else x for x in flat.leaves)
        return flat._replace(leaves=list(leaves))

    def _written(self) -> tuple[dict[int, Value], set[int]]:
        written, rebound, recorder = {}, set(), self.recorder
        for cell, position in recorder.input_cells.items():
            traced, real = recorder.traced[position], self.signature.tensors[position]
            before = recorder.inputs[position]
            if traced.requires_grad != real.requires_grad:
                raise NotCapturable("it sets `requires_grad` on a parameter or an input")
            if traced.cell is not cell:
                is_new = ancestry(traced.cell)[-1] not in recorder.input_cells
                is_alike = (traced.shape, traced.dtype) == (real.shape, real.dtype)
                if not (is_new and is_alike and cell.read() is before):
                    raise NotCapturable(
                        "it reshapes a tensor in place, or gives it another's memory"
                    )
                rebound.add(position)
            if traced.cell.read() is not before:
                written[position] = traced.cell.read()
        return written, rebound

    def _title(self, number: int, name: str) -> str:
        paths = {id(module): path for path, module in self._module.named_modules()}
        return f"`{_join(self._path, paths.get(id(self._modules[number]), ''), name)}`"

    def _locate(self) -> CallSite:
        """The module and the line that are running, from the Python stack."""
        path, line = None, ""
        frame: types.FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code is not Trial._run.__code__:
            code = frame.f_code
            if not line and not is_library(frame.f_globals.get("__name__")):
                line = f"{code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"
            if path is None and code.co_name == "forward":
                path = self._paths.get(id(frame.f_locals.get("self")))
            if line and path is not None:
                break
            frame = frame.f_back
        return CallSite(_join(self._path, path or ""), line)


def call_as_trained(
    module: nn.Module, forward: Callable[..., object], arguments: Arguments, choices: BranchChoices
) -> object:
    """Calls `forward`. A thread-based batch norm takes the branch that it takes on several GPUs."""
    if isinstance(module, _BatchNorm) and is_thread_based(module):
        return choices.call(module, forward, *arguments)
    return forward(*arguments[0], **arguments[1])


def _differing(entry: Entry) -> list[str]:
    """The names whose values have changed in an attribute dictionary."""
    before, now = as_dict(entry), entry.target
    names = (name for name in {**before, **now} if name not in DERIVED)
    return [n for n in names if not is_same(before.get(n, MISSING), now.get(n, MISSING))]


def _plain_assignments(outcome: TrialResult) -> list[tuple[int, str]]:
    _, values = outcome.returned.structure.unflatten(outcome.returned.leaves)
    pairs = zip(outcome.assigned, values, strict=True)
    return [place for place, value in pairs if is_immutable(value)]


def _join(*names: str) -> str:
    return ".".join(filter(None, names))
