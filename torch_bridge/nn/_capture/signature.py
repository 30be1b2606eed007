"""Everything that a call of a module can see: its tensors, and a key made of all the rest.

Two calls with equal keys run the same Python code in the same way, so they share a captured graph.
"""

import contextvars
import enum
import functools
import hashlib
import io
import logging
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from torch_bridge._graph import Traced
from torch_bridge.nn._capture.journal import GENERATORS, Binding, Journal, SlotOf, cell_contents

#: Reading more than this at each call would cost more than it gains.
MAX_VALUES = 500_000
MAX_ARRAY_BYTES = 16 << 20

_ATOMS = {type(None), bool, int, str, bytes, range, torch.dtype, torch.device, torch.Size}
_LIBRARIES = {"torch", "torch_bridge", "jaxsync", "jax", "numpy", "typing_extensions"}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
#: A recurrent layer makes these from its parameters, whenever they are out of date.
DERIVED = {"_flat_weights", "_flat_weight_refs"}
_BOOKKEEPING = {*vars(nn.Module()), "_compiled_call_impl", "_sync_master", *DERIVED} - {
    *("training", "_parameters", "_buffers", "_modules")
}
_BY_IDENTITY = (enum.Enum, logging.Logger, io.IOBase, torch.Generator, torch._ops.OperatorBase)
_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
LruCache = type(functools.cache(int))


class NotCapturable(Exception):
    """Why a call runs in torch."""


class StandInForward:
    """Takes the place of a module's `forward` for a while. Signatures and copies skip it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        #: A `forward` that had been set on the module itself.
        self.own: Callable[..., object] | None = vars(module).get("forward")
        self.__wrapped__: Callable[..., object] = module.forward

    def __reduce__(self) -> tuple[object, ...]:
        return _forward_of, (self.module, self.own)


def _forward_of(module: nn.Module, own: Callable[..., object] | None) -> Callable[..., object]:
    return own or types.MethodType(type(module).forward, module)


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """`vars(module)` as its owner left it."""
    held = dict(vars(module))
    if isinstance(forward := held.get("forward"), StandInForward):
        del held["forward"]
        if forward.own is not None:
            held["forward"] = forward.own
    return held


def is_library(module_name: str | None) -> bool:
    """Whether this is code whose state is none of the model's business."""
    package = (module_name or "").partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


def is_compiled(module: nn.Module) -> bool:
    """Whether this is what `torch.compile` wraps a module in."""
    return "_orig_mod" in module._modules and type(module).__name__ == "OptimizedModule"


class CallKey:
    """Walks through values, and collects their tensors and a token for everything else.

    Args:
        root: The module being called. Its own hooks run around its `forward`, and are left out.
        journal: Is told of each mutable object on the way.
    """

    def __init__(self, root: nn.Module, journal: Journal | None = None) -> None:
        self.root, self.journal = root, journal
        self.tokens: list[object] = []
        self.tensors: list[torch.Tensor] = []
        self.modules: list[nn.Module] = []
        #: The user's classes and Python modules, of which only the names in use matter.
        self.namespaces: dict[int, type | types.ModuleType] = {}
        self.caches: list[Any] = []
        self.has_iterator = False
        #: The objects whose `id` is a token. A stored key must keep them alive.
        self.pinned: list[object] = []
        self._seen: dict[int, tuple[int, object]] = {}

    def add(self, value: object) -> None:
        """Raises `NotCapturable` on meeting something that only torch can run."""
        tokens, seen, pending = self.tokens, self._seen, [value]
        while pending:
            value = pending.pop()
            kind = type(value)
            if kind in _ATOMS:
                tokens += kind, value
            elif kind is float:
                tokens.append(repr(value))
            elif kind is tuple:
                tokens += tuple, len(value)  # type: ignore[arg-type]
                pending += value[::-1]  # type: ignore[index]
            elif id(value) in seen:
                tokens += "again", seen[id(value)][0]
            else:
                seen[id(value)] = len(seen), value
                tokens.append(kind)
                pending += self._open(value)[::-1]
            if len(tokens) > MAX_VALUES:
                raise NotCapturable(f"it can reach more than {MAX_VALUES:,} Python values")

    def add_binding(self, binding: Binding) -> None:
        if self.journal is not None:
            self.journal.name = binding.name
            self.journal.note(binding)
        self.add(binding.get())

    def _open(self, value: Any) -> list[object]:
        """Adds the tokens of the object itself, and returns what it holds."""
        if type(value) is dict:
            return self._items(value)
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if type(value) in weakref.ProxyTypes:
            return [value.__repr__.__self__]
        if isinstance(value, nn.Module):
            return self._module(value)
        if isinstance(value, type | types.ModuleType):
            self._namespace(value)
            return self._identity(value)
        if isinstance(value, _BY_IDENTITY):
            return self._identity(value)
        if isinstance(value, GENERATORS):  # their state only matters to a call that changes it
            self._note(value)
            return []
        if isinstance(value, np.ndarray):
            return self._array(value)
        held = self._function(value)
        return self._object(value) if held is None else held

    def _note(self, target: object) -> None:
        if self.journal is not None:
            self.journal.note(target)

    def _identity(self, value: object) -> list[object]:
        self.tokens.append(id(value))
        self.pinned.append(value)
        return []

    def _items(self, mapping: dict[Any, Any]) -> list[object]:
        self._note(mapping)
        self.tokens.append(len(mapping))
        return [*mapping, *mapping.values()]

    def _tensor(self, tensor: torch.Tensor) -> list[object]:
        if nn.parameter.is_lazy(tensor):
            raise NotCapturable("it has lazy parameters that are not made yet")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise NotCapturable("it has a sparse or nested tensor")
        if type(tensor) not in (torch.Tensor, nn.Parameter) and not isinstance(tensor, Traced):
            raise NotCapturable(f"it has a {type(tensor).__name__}, which is no plain tensor")
        self.tensors.append(tensor)
        self.tokens += tensor.shape, tensor.stride(), tensor.dtype, tensor.device
        self.tokens.append(tensor.requires_grad)
        self._note(vars(tensor))
        return [vars(tensor)] if vars(tensor) and not isinstance(tensor, Traced) else []

    def _module(self, module: nn.Module) -> list[object]:
        if isinstance(module, (*_WRAPPERS, torch.jit.ScriptModule)):
            raise NotCapturable(f"{self._title(module)} is a {type(module).__name__}")
        self.modules.append(module)
        self._namespace(type(module))
        if self.journal is not None:
            self.journal.name = type(module).__name__
        self._note(vars(module))
        if is_compiled(module):
            return [module._modules]
        held = {k: v for k, v in own_attributes(module).items() if k not in _BOOKKEEPING}
        hooks = [hook for table in _HOOKS for hook in vars(module)[table].values()]
        if module is self.root:
            hooks = []
        elif any(getattr(nn.modules.module, f"_global{table}") for table in _HOOKS):
            raise NotCapturable("a hook is registered for all modules")
        # Torch's own hooks (pruning, weight norm and spectral norm) only compute a weight.
        if not all(type(hook).__module__.startswith("torch.nn.utils.") for hook in hooks):
            raise NotCapturable(f"{self._title(module)} has a hook")
        self.tokens.append(tuple(held))
        return [*held.values(), tuple(hooks)]

    def _title(self, module: nn.Module) -> str:
        names = (name for name, child in self.root.named_modules() if child is module)
        return f"`{name}`" if (name := next(names, "")) else "a module that it uses"

    def _namespace(self, owner: type | types.ModuleType) -> None:
        if id(owner) in self.namespaces:
            return
        if isinstance(owner, type):
            self.namespaces |= {id(c): c for c in owner.__mro__ if not is_library(c.__module__)}
        elif not is_library(vars(owner).get("__name__")):
            self.namespaces[id(owner)] = owner

    def _array(self, array: np.ndarray) -> list[object]:
        if array.nbytes > MAX_ARRAY_BYTES:
            raise NotCapturable(f"it holds a NumPy array of more than {MAX_ARRAY_BYTES >> 20} MiB")
        self._note(array)
        self.tokens += array.shape, array.dtype
        if array.dtype == object:
            return list(array.flat)
        self.tokens.append(hashlib.blake2b(array.tobytes()).digest())
        return []

    def _function(self, value: Any) -> list[object] | None:
        if isinstance(value, types.FunctionType):
            self._identity(value.__code__)
            if is_library(value.__globals__.get("__name__")):
                return [
                    getattr(value, "__wrapped__", None),
                    *map(_atom_in, value.__closure__ or ()),
                ]
            held = value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
            return list(held)
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, types.BuiltinFunctionType):
            return [value.__name__, value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, weakref.ref):
            return [value()]
        if isinstance(value, LruCache):
            self.caches.append(value)
            return [value.__wrapped__]
        if isinstance(value, torch._ops.OpOverloadPacket):
            return self._identity(value)
        return None

    def _object(self, value: Any) -> list[object]:
        kind = type(value)
        if isinstance(value, types.CellType):
            self._note(value)
            return [cell_contents(value)]
        if isinstance(value, contextvars.ContextVar):
            return [value.get(None)]
        if isinstance(value, slice):
            return [value.start, value.stop, value.step]
        if isinstance(value, int | float | complex | str | np.generic):
            self.tokens.append(repr(value))
            return []
        self._namespace(kind)
        self.has_iterator |= isinstance(value, Iterator)
        held: list[object] | None = None
        if isinstance(value, dict):
            held = self._items(value)
        elif isinstance(value, tuple | frozenset | list | set | deque | bytearray):
            if not isinstance(value, tuple | frozenset):
                self._note(value)
            held = list(value)
            self.tokens.append(len(held))
        elif isinstance(value, types.MappingProxyType):
            held = [tuple(value.items())]
        for member in _slots(kind):  # type: ignore[arg-type]
            self._note(slot := SlotOf(value, member))
            held = [*(held or ()), slot.get()]
        if kind.__dictoffset__ or kind.__name__ == "_local":
            held = [*(held or ()), vars(value)]
        return self._identity(value) if held is None else held


def _atom_in(cell: types.CellType) -> object:
    """A library's closure may hold settings or the user's function, but also its own state."""
    value = cell_contents(cell)
    is_plain = type(value) in _ATOMS or isinstance(value, float | types.FunctionType)
    return value if is_plain else None


@functools.lru_cache(1024)
def _slots(kind: type) -> list[types.MemberDescriptorType]:
    owners = [vars(owner) for owner in kind.__mro__ if "__slots__" in vars(owner)]
    members = (member for owner in owners for member in owner.values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]
