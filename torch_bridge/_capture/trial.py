"""One run of torch code on a twin, and the report of what it did beside calling operators.

Take this `forward`:

    def forward(self, x):
        self.calls += 1
        self.last = self.layer(x) * OPTIONS.gain
        LOG.append(len(x))
        return self.last

The recorder gets `linear` and `mul`. The twin is thrown away, so `calls` and `last` are reported
as `changes`, for the caller to repeat on the real model. `LOG` is no part of the twin: the append
has really happened, and is among the `writes`, which the report's watch can undo. The watch also
knows `OPTIONS.gain`, and so can tell later whether the graph is still the right one.
"""

import sys
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import _disable_current_modes

from jaxsync.extend import MISSING, Place, is_library, is_stand_in
from torch_bridge._base import CallSite, leaves_in
from torch_bridge._capture.watch import TorchWatch
from torch_bridge._graph import Traced
from torch_bridge._record import CumulativeMomentum, Recorder, recording
from torch_bridge._state import DERIVED, Identity, fingerprint, join

_NOT_ATTRIBUTES = {"_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", *DERIVED}
#: No copy is made of these, so a twin has the very objects that its model has.
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_PLAIN, _TABLES = {type(None), bool, int, float, str}, (dict, OrderedDict)
_OPEN = (*_TABLES, list, set, np.ndarray, weakref.ref, types.MethodType)


class Change(NamedTuple):
    """An attribute of the twin's module at position `node`. Either value may be `MISSING`."""

    node: int
    name: str
    value: Any
    #: The same object as `value`, if that was edited in place.
    old: Any
    module: nn.Module
    path: str


class Report(NamedTuple):
    result: Any
    changes: list[Change]
    #: The places outside the twin that now hold something else. The paths of those that the model
    #: holds start with `self`, and of those in the arguments with `args`.
    writes: list[Place]
    edits_arguments: bool
    watch: TorchWatch


class Trial:
    """A twin, ready to run.

    Args:
        modules: The twin's modules, each with its path.
        copies: The memo of the `Copier` that made it. What maps to itself there is not the twin's.
        inputs: The tensors that stand for the graph's inputs. Writes to them are in the graph.
        title: What messages call the code outside any module.
    """

    def __init__(
        self,
        recorder: Recorder,
        modules: Sequence[tuple[str, nn.Module]],
        copies: Mapping[int, object],
        inputs: Sequence[torch.Tensor],
        title: str,
    ) -> None:
        self._recorder, self._modules, self._copies, self._title = recorder, modules, copies, title
        self._inputs = {id(tensor): tensor for tensor in inputs}
        self._paths = {id(module): path for path, module in modules}
        for _, module in modules:
            if isinstance(module, _BatchNorm) and module.momentum is None:
                module.momentum = CumulativeMomentum(module)

    def run(
        self,
        function: Callable[..., object],
        arguments: tuple[Sequence[object], Mapping[str, object]],
        watch: TorchWatch,
        device: torch.device | None,
        replicas: int = 1,
    ) -> Report:
        """If this raises, what the code wrote outside the twin is undone. See `recording`."""
        recorder, given = self._recorder, self._summary(arguments, "args", watch)
        before = self._before = self._attributes(watch)
        recorder.begin_run(self._locate)
        try:
            with _disable_current_modes(), recording(recorder, device, replicas=replicas), watch:
                result = function(*arguments[0], **arguments[1])
            if recorder.failure is not None:  # which the code has caught
                raise recorder.failure
            after, nothing = self._attributes(), (MISSING, None)
        except BaseException:
            watch.undo()
            raise
        finally:
            watch.clear_caches()
            recorder.failure = None  # its traceback holds the caller's tensors
        changes = []
        for node, name in before | after:
            old, was = before.get((node, name), nothing)
            new, now = after.get((node, name), nothing)
            if was != now:
                path, module = self._modules[node]
                changes.append(Change(node, name, new, old, module, join(path, name)))
        return Report(result, changes, watch.writes(), self._summary(arguments) != given, watch)

    def is_unchanged(self, watch: TorchWatch | None = None) -> bool:
        """Whether the twin is as the run found it. What is not its own is handed to `watch`."""
        now = self._attributes(watch)
        are_equal = (new[1] == old[1] for new, old in zip(now.values(), self._before.values()))  # noqa: B905
        return list(now) == list(self._before) and all(are_equal)

    def _attributes(self, watch: TorchWatch | None = None) -> dict[Any, tuple[object, Hashable]]:
        """Each attribute's value and summary, by its module's position and its name."""
        found: dict[Any, tuple[object, Hashable]] = {}
        # Many layers may hold one config. A layer's own attributes are listed in their turn.
        summaries: dict[int, Hashable] = {key: key for key in self._paths}
        for number, (path, module) in enumerate(self._modules):
            prefix = f"self.{path}." if path else "self."
            held = vars(module) | module._parameters | module._buffers | module._modules
            for name, value in (held | {"__class__": type(module)}).items():
                if type(value) in _PLAIN:
                    found[number, name] = value, repr(value)
                elif name not in _NOT_ATTRIBUTES:
                    if id(value) not in summaries:
                        summaries[id(value)] = self._summary(value, prefix + name, watch)
                    found[number, name] = value, summaries[id(value)]
        return found

    def _summary(self, value: object, path: str = "", watch: TorchWatch | None = None) -> Hashable:
        """A fingerprint of what is the twin's own in `value`. The rest is handed to `watch`."""
        is_empty = type(value) in _TABLES and not value and self._is_own(value)
        if is_empty or (type(value) is tuple and _PLAIN.issuperset(map(type, value))):
            return () if is_empty else repr(value)  # as most are: tables of hooks, and sizes
        own = _own_attributes(value) if id(value) in self._inputs else None
        if own is not None and _PLAIN.issuperset(map(type, own.values())):
            return id(value), repr(own)

        def substitute(part: Any) -> object:
            if is_stand_in(part):
                return ()
            if id(part) in self._inputs:
                return id(part), _own_attributes(part)
            is_others = isinstance(part, nn.Module) and id(part) not in self._paths
            is_real = isinstance(part, torch.Tensor) and not isinstance(part, Traced)
            is_shared = isinstance(part, _CODE) or not self._is_own(part)
            is_outside = is_shared or is_others or is_real or isinstance(part, Iterator)
            # An object written in C may hide its state, and the watch knows which do.
            if watch and (is_outside or not (hasattr(part, "__dict__") or type(part) in _OPEN)):
                watch.add(part.__name__ if isinstance(part, type) else path, part)
            if not is_outside:
                return None
            # No one can tell whether a copy of an iterator has moved, so take it that it has.
            return Identity(object() if isinstance(part, Iterator) and not is_shared else part)

        return fingerprint(value, substitute)

    def _is_own(self, value: object) -> bool:
        return self._copies.get(id(value), MISSING) is not value

    def _locate(self) -> CallSite:
        """The module and the line that are running, from the Python stack."""
        path, line = None, ""
        frame: types.FrameType | None = sys._getframe(1)
        while frame and frame.f_code is not Trial.run.__code__ and (path is None or not line):
            code = frame.f_code
            if not line and not is_library(frame.f_globals.get("__name__")):
                line = f"{code.co_filename}:{frame.f_lineno}"
            if path is None and code.co_varnames[:1] == ("self",):
                path = self._paths.get(id(frame.f_locals.get("self")))
            frame = frame.f_back
        return CallSite(self._title if path is None else path, line)


def _own_attributes(tensor: object) -> dict[str, object]:
    return {name: x for name, x in vars(tensor).items() if name not in ("cell", "meta")}


def traced_in(value: object) -> list[Traced]:
    """The tensors without values in `value`, at any depth."""
    return [leaf for leaf in leaves_in(value) if isinstance(leaf, Traced)]
