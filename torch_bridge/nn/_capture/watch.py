"""Follows the Python code that a trial run executes, for what it does outside the module.

A captured graph is replayed without that code. So each global and class attribute that the code
names joins the signature, before the code runs. A call whose effect cannot be undone or replayed,
such as `print`, ends the trial just before it happens.
"""

import contextlib
import dis
import functools
import gc
import io
import logging
import sys
import types
from collections.abc import Hashable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn
from torch.utils import checkpoint

from torch_bridge._base import leaves_in
from torch_bridge._graph import Traced
from torch_bridge.nn._capture.journal import Binding, Journal
from torch_bridge.nn._capture.signature import CallKey, NotCapturable, is_library

_IMPURE_MODULES = {"random", "_random", "secrets", "uuid", "time", "datetime", "pdb", "subprocess"}
_IMPURE_NAMES = {"print", "input", "open", "breakpoint", "urandom", "getenv"}
_IMPURE_IN_TORCH = {"manual_seed", "seed", "set_rng_state", "fork_rng", "save", "load"}


class CodeReads:
    """Adds to `signature` what the code reads, and to its journal what the code might change."""

    def __init__(self, signature: CallKey, journal: Journal, known: list[Binding]) -> None:
        self._signature, self._journal = signature, journal
        self.bindings: dict[Hashable, Binding] = {binding.key: binding for binding in known}
        self._names: set[str] = set()
        self._codes: set[types.CodeType] = set()
        self._namespaces = 0
        self._importing: types.FrameType | None = None
        #: Kept, since the code might catch it.
        self.refusal: NotCapturable | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before, collects = sys.getprofile(), gc.isenabled()
        gc.disable()  # or finalizers of unrelated objects would pass for the module's code
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            resume_profiler(before)
            if collects:
                gc.enable()
        if self.refusal is not None:
            raise self.refusal

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._importing is not None:
            if event == "return" and frame is self._importing:
                self._importing = None
            return
        try:
            if event == "call":
                self._on_call(frame)
            elif event == "c_call" and _is_users(frame):
                self._on_builtin_call(argument)
        except NotCapturable as refusal:
            self.refusal = refusal
            raise

    def _on_call(self, frame: types.FrameType) -> None:
        code, home = frame.f_code, frame.f_globals.get("__name__") or ""
        if code.co_name == "<module>":
            self._importing = frame
        elif not is_library(home):
            if code not in self._codes:
                self._codes.add(code)
                with torch._C.DisableTorchFunction():
                    self._bind_names(frame)
        elif home == checkpoint.__name__ and torch.is_grad_enabled():
            raise NotCapturable("it uses `torch.utils.checkpoint`, which needs torch's autograd")
        elif code is logging.Logger._log.__code__:
            if not any(caller.f_code.co_name.endswith("_once") for caller in _callers(frame, 4)):
                raise NotCapturable("it writes to a log")
        elif code is nn.TransformerEncoder.forward.__code__:
            _refuse_nested_tensors(**frame.f_locals)
        elif home in ("torch.random", "torch.serialization") and code.co_name in _IMPURE_IN_TORCH:
            _refuse_call(f"torch.{code.co_name}")
        elif home in _IMPURE_MODULES and any(map(_is_users, _callers(frame, 1))):
            _refuse_call(f"{home}.{code.co_name}")

    def _on_builtin_call(self, function: Any) -> None:
        owner, name = getattr(function, "__self__", None), function.__name__
        if isinstance(owner, types.ModuleType):
            is_impure = name in _IMPURE_NAMES or (name == "next" and self._signature.has_iterator)
            if is_impure or owner.__name__ in _IMPURE_MODULES:
                _refuse_call(f"{owner.__name__}.{name}".removeprefix("builtins."))
            return
        kind = owner if isinstance(owner, type) else type(owner)
        if kind.__module__ in _IMPURE_MODULES or issubclass(kind, io.IOBase | torch.Generator):
            _refuse_call(f"{kind.__module__}.{name}")

    def _bind_names(self, frame: types.FrameType) -> None:
        code, signature = frame.f_code, self._signature
        global_names, imports = _globals_and_imports(code)
        for name in global_names:
            self._bind(Binding(frame.f_globals, name))
        for name in imports:
            if name in sys.modules and not is_library(name):
                self._bind(Binding(sys.modules, name))  # type: ignore[arg-type]
        texts = (text for text in code.co_consts if isinstance(text, str) and text.isidentifier())
        names = {code.co_name, *code.co_names, *texts} - self._names
        self._names |= names
        if "random" in names:
            self._journal.name = "numpy.random"
            self._journal.note(np.random.rand.__self__)  # type: ignore[attr-defined]
        # Any name in the code may be an attribute of any class or Python module within its reach.
        for owner in list(signature.namespaces.values())[: self._namespaces]:
            self._bind_attributes(owner, names)
        while self._namespaces < len(signature.namespaces):
            fresh = list(signature.namespaces.values())[self._namespaces :]
            self._namespaces += len(fresh)
            for owner in fresh:
                self._bind_attributes(owner, self._names)

    def _bind_attributes(self, owner: type | types.ModuleType, names: set[str]) -> None:
        for name in sorted(names & vars(owner).keys() - _NEVER_BOUND):
            self._bind(Binding(owner if isinstance(owner, type) else vars(owner), name))

    def _bind(self, binding: Binding) -> None:
        if binding.key not in self.bindings:
            self.bindings[binding.key] = binding
            self._signature.add_binding(binding)

    def clear_caches(self) -> None:
        """A function under `functools.lru_cache` may have kept a tensor without values."""
        for cache in self._signature.caches:
            held = [x for x in gc.get_referents(cache) if x is not vars(cache)]
            if any(isinstance(leaf, Traced) for leaf in leaves_in(held)):
                cache.cache_clear()


_NEVER_BOUND = {"__dict__", "__builtins__", "__spec__", "__loader__", "__doc__", "__annotations__"}


def resume_profiler(profiler: Any) -> None:
    """Undoes `sys.setprofile`. What `cProfile` leaves there is no function."""
    if profiler is None or callable(profiler):
        sys.setprofile(profiler)
    else:
        profiler.enable()


def _is_users(frame: types.FrameType) -> bool:
    return not is_library(frame.f_globals.get("__name__"))


def _callers(frame: types.FrameType, count: int) -> Iterator[types.FrameType]:
    while frame.f_back is not None and count:
        frame, count = frame.f_back, count - 1
        yield frame


def _refuse_call(name: str) -> NoReturn:
    raise NotCapturable(f"it calls `{name}`")


def _refuse_nested_tensors(
    self: nn.TransformerEncoder, src_key_padding_mask: object = None, **_: object
) -> None:
    """Torch's shortcut for inference gives zeros at padded positions, unlike its usual way."""
    is_trained = torch.is_grad_enabled() and any(p.requires_grad for p in self.parameters())
    is_inference = not (self.layers[0].training or is_trained)
    if is_inference and src_key_padding_mask is not None and self.use_nested_tensor:
        raise NotCapturable("a `TransformerEncoder` makes nested tensors of padded sequences")


@functools.lru_cache(4096)
def _globals_and_imports(code: types.CodeType) -> tuple[list[str], list[str]]:
    instructions = list(dis.get_instructions(code))
    return (
        [one.argval for one in instructions if one.opname.endswith("_GLOBAL")],
        [one.argval for one in instructions if one.opname == "IMPORT_NAME"],
    )
