"""Copies torch modules, including those that `copy.deepcopy` refuses or copies by half."""

import copy
import dataclasses
import functools
import gc
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from jaxsync import extend
from jaxsync.extend import REPLICATION_HOOK, in_parallel_call, is_immutable, is_stand_in
from torch_bridge._graph import Traced
from torch_bridge._record import BranchChoices, is_thread_based
from torch_bridge._state.deferred import LoadingTable
from torch_bridge._state.sharing import Ties, tie_key

HOOK = REPLICATION_HOOK
#: A recurrent layer makes these from its parameters, whenever they are out of date.
DERIVED = {"_flat_weights", "_flat_weight_refs"}
_ATOMS = {type(None), bool, int, float, str}


@dataclasses.dataclass(frozen=True)
class Identity:
    """In a fingerprint, stands for an object whatever it holds."""

    value: object
    watched_attributes = None


def fingerprint(value: object, substitute: Callable[[Any], object] = lambda _: None) -> Hashable:
    """Equal for a value and its copy, until one is edited. Layers and functions are not opened."""

    def stand_in(part: Any) -> object:
        if (other := substitute(part)) is not None:
            return other
        if isinstance(part, Traced):
            return Identity(part.cell.read())
        if type(part) is set:  # whose copy may have another order
            return Identity(frozenset(part))
        if isinstance(part, weakref.ref):
            return ()
        return Identity(part) if isinstance(part, nn.Module | types.FunctionType) else None

    return extend.fingerprint(value, stand_in)


class CallThrough(nn.Module):
    """Stands in for `DataParallel` or `torch.compile`: the same keys, and a plain call."""

    #: Whether the wrapper would have run replication hooks, which no one has run in its place.
    awaits_hooks = False

    def forward(self, *args: object, **kwargs: object) -> Any:
        if self.awaits_hooks and in_parallel_call():
            raise ValueError(
                "The model is in a `torch.nn.DataParallel` that runs replication hooks, which "
                "only `jaxsync.DataParallel` can do in its place. Use its `.module` here."
            )
        (wrapped,) = self.children()
        return wrapped(*args, **kwargs)


class Copier:
    """A deep copy in which `replace` decides what becomes of each tensor.

    What cannot be copied, such as a lock, is shared. Closures follow the modules they refer to.
    """

    #: Objects of these classes are shared too.
    shared: tuple[type, ...] = ()

    def __init__(self, replace: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._replace = replace
        #: Copies by the `id` of their originals.
        self.memo: dict[int, Any] = {}
        self._originals: list[object] = []
        self._branch_choices = BranchChoices()

    def __call__(self, value: Any) -> Any:
        if type(value) in _ATOMS or id(value) in self.memo:
            return self.memo.get(id(value), value)
        if type(value) in (dict, OrderedDict, LoadingTable):  # a module has a dozen
            mapping = self._keep(value, OrderedDict() if type(value) is OrderedDict else {})
            for key, item in value.items():
                mapping[key] = self(item)
            return mapping
        if isinstance(value, types.FunctionType) and value.__closure__:
            return self._function(value)
        if is_stand_in(value) or (not isinstance(value, tuple) and is_immutable(value)):
            return value
        if isinstance(value, torch.Tensor):
            return self._keep(value, self._replace(value))
        if issubclass(type(value), nn.Module):  # a converted one only claims to be
            return self._module(value)
        if type(value) is list:
            items = self._keep(value, [])
            items.extend(map(self, value))
            return items
        if type(value) in (tuple, set):
            return type(value)(map(self, value))
        if isinstance(value, types.MethodType):
            return types.MethodType(self(value.__func__), self(value.__self__))
        if type(value) is functools.partial:
            return functools.partial(self(value.func), *self(value.args), **self(value.keywords))
        return self._keep(value, value) if isinstance(value, self.shared) else self._object(value)

    def _keep(self, original: object, made: Any) -> Any:
        self.memo[id(original)] = made
        self._originals.append(original)  # so that its id is not used again
        return made

    def _module(self, module: nn.Module) -> nn.Module:
        if _is_wrapper(module):
            wrapper = self._keep(module, CallThrough().train(module.training))
            if _runs_hooks(module):
                wrapper.awaits_hooks = True
            name = "_orig_mod" if "_orig_mod" in module._modules else "module"
            wrapper.add_module(name, self(module._modules[name]))
            return wrapper
        made = self._keep(module, object.__new__(type(module)))
        attributes = vars(module) | {"_compiled_call_impl": None}
        if is_thread_based(module):
            master = attributes["_sync_master"]
            master = master if isinstance(master, BranchChoices) else self._branch_choices
            attributes |= {"_sync_master": master, "_slave_pipe": None, "_is_parallel": False}
        if isinstance(module, nn.SyncBatchNorm):
            attributes["process_group"] = None
        vars(made).update((name, self(value)) for name, value in attributes.items())
        return made

    def _function(self, function: Any) -> Any:
        cells = list(function.__closure__)
        bound = [i for i, cell in enumerate(cells) if _holds_part_of_model(cell, {id(function)})]
        if not bound:
            return function
        for i in bound:
            cells[i] = types.CellType()
        made = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, tuple(cells)
        )
        made.__kwdefaults__ = function.__kwdefaults__
        self._keep(function, functools.update_wrapper(made, function))
        for i in bound:
            cells[i].cell_contents = self(function.__closure__[i].cell_contents)
        return made

    def _object(self, value: object) -> object:
        known = len(self.memo)
        try:
            if _is_just_attributes(value):
                made = self._keep(value, object.__new__(type(value)))
                vars(made).update((name, self(item)) for name, item in vars(value).items())
                return made
            return copy.deepcopy(value, self.memo)
        except Exception:
            for unfinished in list(self.memo)[known:]:
                del self.memo[unfinished]
            return self._keep(value, value)


def _holds_part_of_model(value: object, seen: set[int]) -> bool:
    """Also through other functions, as when `forward` has been wrapped twice."""
    if issubclass(type(value), nn.Module | torch.Tensor) or id(value) in seen:
        return id(value) not in seen
    seen.add(id(value))
    if isinstance(value, types.CellType):
        held = gc.get_referents(value)  # nothing, if it is not assigned yet
    elif isinstance(value, types.FunctionType):
        held = [*(value.__closure__ or ())]
    elif isinstance(value, types.MethodType):
        held = [value.__self__, value.__func__]
    else:
        held = [value.func, *value.args] if type(value) is functools.partial else []
    return any(_holds_part_of_model(part, seen) for part in held)


def _is_just_attributes(value: object) -> bool:
    kind = type(value)
    return (
        kind.__new__ is object.__new__
        and hasattr(value, "__dict__")
        and kind.__reduce_ex__ is object.__reduce_ex__
        and kind.__reduce__ is object.__reduce__
        and not any(
            hasattr(kind, name) for name in ("__deepcopy__", "__setstate__", "__slots__", "__del__")
        )
    )


def _is_wrapper(module: nn.Module) -> bool:
    if type(module).__name__ == "OptimizedModule":
        return "_orig_mod" in module._modules
    return isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)


def _runs_hooks(wrapper: nn.Module) -> bool:
    """Both `patch_replication_callback` and `DataParallelWithCallback` replace `replicate`."""
    if not isinstance(wrapper, nn.DataParallel):
        return False
    is_plain = getattr(wrapper.replicate, "__func__", None) is nn.DataParallel.replicate
    return not is_plain and any(
        hasattr(layer, HOOK) and not is_thread_based(layer) for layer in wrapper.module.modules()
    )


def copy_module(module: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """An independent copy on the CPU, with floats in `dtype`. Views of weights stay views."""
    weights = named_weights(module)
    ties, registered = Ties(weights), set(map(id, weights.values()))
    tied: dict[object, torch.Tensor] = {}

    def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
        derivation = None if id(tensor) in registered else ties.derivation(tensor)
        if derivation is not None and derivation.view is not None:
            return derivation.view_of(copier(derivation.weights[0]))
        wanted = dtype if dtype and tensor.is_floating_point() else tensor.dtype
        made = tensor.detach().to("cpu", wanted, copy=True, memory_format=torch.contiguous_format)
        if isinstance(tensor, nn.Parameter):
            made = tied.setdefault(tie_key(tensor), nn.Parameter(made, tensor.requires_grad))
        copier.memo[id(tensor)] = made
        vars(made).update(copier(vars(tensor)))
        return made

    copier = Copier(copy_tensor)
    return copier(module)


def named_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())
