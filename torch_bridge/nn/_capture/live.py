"""Tries a call of a live module on a twin, and declines whatever a replay would not repeat."""

import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import checkpoint

from jaxsync.extend import MISSING, Flat, Snapshot, flatten, is_immutable, reachable
from torch_bridge._base import CaptureError, UnsupportedOpError
from torch_bridge._capture import Change, Report, TorchWatch, Trial, traced_in
from torch_bridge._graph import Traced, Value
from torch_bridge._record import (
    BranchChoices,
    is_our_fault,
    is_thread_based,
    recording_lock,
    without_process_groups,
)
from torch_bridge._state import Copier
from torch_bridge.nn._capture.arguments import Arguments, Edits, dicts_in, take_back_edits
from torch_bridge.nn._capture.recorder import PartRecorder, ancestry
from torch_bridge.nn._capture.signature import (
    NotCapturable,
    Signature,
    StandInForward,
    is_bystander,
)


class Captured(NamedTuple):
    """What a replay has to do."""

    #: The result with the edits of dicts among the arguments, and the values of `assigned`.
    returned: Flat
    #: The attributes that it set, each with its module's position in the signature.
    assigned: list[tuple[int, str]]
    #: The new values of the inputs that it changed in place, by position.
    written: dict[int, Value]
    #: Those among them whose `.data` it assigned.
    rebound: set[int]


class _Tripwire:
    """Takes a bystander's place in a twin."""

    watched_attributes = ()

    def __init__(self, name: str, recorder: PartRecorder) -> None:
        super().__init__()
        vars(self).update(_name=name, _recorder=weakref.proxy(recorder))

    def _trip(self, *args: object, **kwargs: object) -> Any:
        self._recorder.refuse(NotCapturable(f"it uses a {self._name}"))

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("__") else self._trip()

    forward = __setattr__ = __getitem__ = __iter__ = __contains__ = _trip


class _ModuleTripwire(_Tripwire, nn.Module):
    """For a submodule, which `modules()` and `parameters()` may pass through."""


class _TwinCopier(Copier):
    def __init__(
        self, choices: BranchChoices, recorder: PartRecorder, replace: Callable[..., Any]
    ) -> None:
        super().__init__(replace)
        self._branch_choices, self._recorder = choices, recorder

    def __call__(self, value: Any) -> Any:
        if is_bystander(value) and id(value) not in self.memo:
            kind = _ModuleTripwire if isinstance(value, nn.Module) else _Tripwire
            return self._keep(value, kind(type(value).__name__, self._recorder))
        if issubclass(type(value), StandInForward):
            return self(value.__wrapped__)
        if id(value) not in self.memo and _is_config(value):
            return self._keep(value, value)  # so that a first call can note something in it
        return super().__call__(value)


def _is_config(value: object) -> bool:
    """As those of transformers are, whose classifiers set `config.problem_type` once."""
    kinds = torch.Tensor | nn.Module
    return hasattr(type(value), "to_dict") and not any(
        isinstance(part, kinds) for part in reachable(value, lambda x: isinstance(x, kinds))
    )


class _Watch(TorchWatch):
    """The call may yet have to run in torch, so it is stopped before anything that would last."""

    def on_gap(self, reason: str) -> None:
        super().on_gap(reason)
        if self.gap:
            self.recorder.refuse(NotCapturable(self.gap))

    def on_call(self, frame: types.FrameType) -> None:
        super().on_call(frame)
        if frame.f_globals is vars(checkpoint) and torch.is_grad_enabled():
            reason = "it uses `torch.utils.checkpoint`, which needs torch's autograd"
            self.recorder.refuse(NotCapturable(reason))
        if frame.f_code is nn.TransformerEncoder.forward.__code__ and _nests(**frame.f_locals):
            reason = "a `TransformerEncoder` makes nested tensors of padded sequences"
            self.recorder.refuse(NotCapturable(reason))


class LiveTrial:
    """One attempt to capture a call. It leaves the module and the arguments as they are."""

    def __init__(
        self, module: nn.Module, path: str, arguments: Arguments, choices: BranchChoices
    ) -> None:
        self._module, self._path, self._arguments, self._choices = module, path, arguments, choices
        self.signature = Signature(module)
        self.signature.add(module)
        first = len(self.signature.tensors)
        self.signature.add(arguments)
        self.recorder = PartRecorder(self.signature, range(first, len(self.signature.tensors)))
        #: The tensors that the code can reach by other ways, such as a global, with their keys.
        self.outside: list[tuple[torch.Tensor, Hashable]] = []
        #: Knows the other values that the latest run could read, and can undo its writes.
        self.watch = Snapshot({})
        #: A place outside the module that the call has set. A replay would not.
        self.effect: str | None = None
        self.edits: Edits = {}

    def run(self) -> Captured:
        """Raises `CaptureError` or `UnsupportedOpError` if the call has to run in torch."""
        report = self._run(twin := self._twin())
        if report.writes or _plain(report.changes):
            # It may have filled a cache or noted a shape. If it goes on, it is counting or drawing.
            try:
                again = self._run(twin)
            finally:
                self.watch.undo()
                report.watch.undo()
                self.watch = report.watch
            if names := [c.path for c in _plain(again.changes)] + [p.path for p in again.writes]:
                raise NotCapturable(f"it changes `{names[0]}` at each call")
            report = self._run(twin := self._twin())
        for place in report.writes:
            self.effect = place.path
            if traced_in(place.read()) or _describes_a_tensor(place.read()):
                raise NotCapturable(f"it keeps a tensor in `{place.path}`")
        dicts = dicts_in(self._arguments)
        if self.edits and any(place.holder is x for place in self.watch.places() for x in dicts):
            raise NotCapturable(
                "it edits a dict among its arguments that it also reaches otherwise"
            )
        if not report.writes:
            report.watch.accept()
        assigned = [change[:2] for change in report.changes]
        returned = self._flatten((report.result, [c.value for c in report.changes]), twin)
        return Captured(returned, assigned, *self._written())  # type: ignore[arg-type]

    def run_in_torch(
        self, arguments: Arguments, replace: Callable[[torch.Tensor], torch.Tensor]
    ) -> tuple[object, Copier]:
        """Calls a copy of the module on a copy of `arguments`, whose tensors `replace` makes."""
        copier = _TwinCopier(self._choices, self.recorder, replace)
        root = copier(self._module)
        with recording_lock, without_process_groups():  # other ranks may not be doing this
            return call_as_trained(root, root.forward, copier(arguments), self._choices), copier

    def _twin(self) -> Copier:
        """Copies the module and its arguments. Tensors in them become the graph's inputs."""
        self.recorder.forget_tensors()
        copier = _TwinCopier(self._choices, self.recorder, lambda tensor: tensor)
        tensors = self.signature.tensors[: self.recorder.arguments.stop]
        copier.memo.update((id(tensor), self.recorder.adopt(tensor)) for tensor in tensors)
        for hooks in (self._module._forward_pre_hooks, self._module._forward_hooks):
            copier.memo[id(hooks)] = type(hooks)()
        copier((self._module, self._arguments))
        for tensor in tensors:
            vars(copier(tensor)).update(copier(vars(tensor)))
        return copier

    def _run(self, twin: Copier) -> Report:
        recorder, root = self.recorder, twin(self._module)
        paths = {id(module): path for path, module in root.named_modules(prefix=self._path)}
        modules = [
            (paths.get(id(one), self._path), one) for one in map(twin, self.signature.modules)
        ]
        trial = Trial(recorder, modules, twin.memo, list(recorder.traced.values()), self._path)
        self.watch = watch = _Watch(recorder, (one for _, one in modules), self._is_input)
        has_gradient = torch.is_grad_enabled()

        def forward(*args: object, **kwargs: object) -> object:
            before = list(map(dict, dicts_in((args, kwargs))))
            try:
                result = call_as_trained(root, root.forward, (args, kwargs), self._choices)
            except Exception as error:
                if isinstance(error, CaptureError | UnsupportedOpError) or is_our_fault(error):
                    raise
                # If the input is at fault, torch is about to say so in its own words.
                reason = f"without values it raises {type(error).__name__}: {str(error)[:200]}"
                raise recorder.failure or NotCapturable(reason) from error
            if torch.is_grad_enabled() != has_gradient:
                raise NotCapturable("it switches gradients on or off for its caller")
            self.edits = take_back_edits((args, kwargs), before)
            return result, self.edits

        report = trial.run(forward, twin(self._arguments), watch, None)
        if report.edits_arguments or watch.gap:
            raise NotCapturable(watch.gap or "it edits a Python object among its arguments")
        for change in report.changes:
            module = self.signature.modules[change.node]
            if change.value is change.old:
                raise NotCapturable(f"it edits `{change.path}` in place")
            is_new = change.name in change.module._buffers.keys() - module._buffers.keys()
            is_layer = change.name in {*change.module._modules, *change.module._parameters}
            if change.value is MISSING or is_new or is_layer:
                raise NotCapturable(f"it adds, removes or replaces `{change.path}`")
        return report

    def _is_input(self, value: object) -> bool:
        """A tensor is read anew at each replay, so the watch need not compare its values."""
        if isinstance(value, torch.jit.ScriptModule):
            self.recorder.refuse(NotCapturable("it uses a TorchScript module"))
        if not isinstance(value, torch.Tensor) or isinstance(value, Traced):
            return False
        with torch._C.DisableTorchFunction(), self.recorder.keeping_failures():
            self.outside.append((value, self.signature.add(value)))
        return True

    def _flatten(self, returned: object, twin: Copier) -> Flat:
        """Anything that is rebuilt at a replay must be new, or it would lose its identity."""
        known = set(map(id, twin.memo.values()))

        def refuse_if_known(node: object) -> bool:
            if id(node) in known and not torch.is_tensor(node):
                raise NotCapturable(
                    f"it returns or stores a {type(node).__name__} that it was given"
                )
            return False

        try:
            flat = flatten(returned, "result", refuse_if_known, objects=True)
        except ValueError as error:  # a cycle, or too many entries
            raise NotCapturable(str(error)) from error
        for leaf in flat.leaves:
            if hasattr(leaf, "stands_for_an_int") or _describes_a_tensor(leaf):
                raise NotCapturable("it returns or stores a count or a text that depends on values")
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


def call_as_trained(
    module: nn.Module, forward: Callable[..., object], arguments: Arguments, choices: BranchChoices
) -> object:
    """Calls `forward`. A thread-based batch norm takes the branch that it takes on several GPUs."""
    if isinstance(module, _BatchNorm) and is_thread_based(module):
        return choices.call(module, forward, *arguments)
    return forward(*arguments[0], **arguments[1])


def _plain(changes: list[Change]) -> list[Change]:
    return [change for change in changes if not traced_in(change.value)]


def _describes_a_tensor(value: object) -> bool:
    return isinstance(value, str) and f"{Traced.__name__}(shape=" in value


def _nests(self: nn.TransformerEncoder, src_key_padding_mask: object = None, **_: object) -> bool:
    """Torch's shortcut for inference gives zeros at padded positions, unlike its usual way."""
    is_trained = torch.is_grad_enabled() and any(p.requires_grad for p in self.parameters())
    is_inference = not (self.layers[0].training or is_trained)
    return is_inference and src_key_padding_mask is not None and self.use_nested_tensor
