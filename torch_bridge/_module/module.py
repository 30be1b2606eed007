"""The converted module, as its user sees it."""

import copyreg
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any, Self

import torch
from flax import nnx
from torch import nn

from torch_bridge._base import leaves_in, to_jax
from torch_bridge._module.call import call
from torch_bridge._module.eager import CONTAINERS, call_method
from torch_bridge._module.exact_types import NoTorchClass, layers_for_a_loop
from torch_bridge._module.hooks import run_hook
from torch_bridge._record import is_thread_based
from torch_bridge._state import (
    HOOK,
    MODULE_INTERNALS,
    CallThrough,
    Node,
    Origin,
    Replica,
    contents,
    is_immutable,
    walk,
)

#: The methods of `nn.Module` that could not do here what they do in torch, and what to use.
_INSTEAD = {
    "state_dict": "`torch_bridge.state_dict(model)`, which gives copies",
    "zero_grad": "`nnx.grad` or `jaxsync.Trainer`, which keep no gradients",
    "compile": "`nnx.jit`",
    **dict.fromkeys(
        ["to", "to_empty", "cpu", "cuda", "xpu", "ipu", "mtia", "double", "type", "_apply"],
        "`jaxsync.deep_to(model, ...)`",
    ),
    **dict.fromkeys(
        [
            "register_backward_hook",
            "register_full_backward_hook",
            "register_full_backward_pre_hook",
        ],
        "a `torch.autograd.Function`, or `torch_bridge.nn.DataParallel`",
    ),
    "share_memory": "it on the torch module",
}
_MISSING = object()


class TorchModule(Node, metaclass=NoTorchClass):
    """An NNX module that computes what a torch module does. `convert` makes them.

    Submodules, parameters, buffers, methods and plain attributes have their torch names, and
    `isinstance` finds the torch class. What cannot take effect as it does in PyTorch raises.

    Examples:
        >>> import torch_bridge
        >>> model = torch_bridge.convert(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)))
        >>> for layer in model.modules():
        ...     if isinstance(layer, nn.BatchNorm1d):
        ...         layer.weight.requires_grad = False
        >>> [name for name, weight in model.named_parameters() if weight.requires_grad]
        ['0.weight', '0.bias', '1.bias']
    """

    @classmethod
    def make(cls, origin: Origin, contents: dict[str, object]) -> "TorchModule":
        is_container = isinstance(origin.module, CONTAINERS)
        return (TorchContainer if is_container else TorchModule)(origin, contents)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this too. JAX, Flax and `type` see the real class."""
        return type(vars(self)["_origin"].module if "_origin" in vars(self) else self)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Pickle's own way would believe `__class__`."""
        return copyreg._reconstructor, (type(self), object, None), self.__getstate__()  # type: ignore[attr-defined]

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return call(self, "__call__", *args, **kwargs)

    def train(self, mode: bool = True, **attributes: object) -> Self:  # type: ignore[override]
        """Does what the source's `train` does, and sets `attributes` as Flax's does."""
        if not isinstance(mode, bool):
            raise ValueError(f"The training mode must be True or False, but is {mode!r}.")
        return self._switch("train", (mode,), attributes)

    def eval(self, **attributes: object) -> Self:
        """Does what the source's `eval` does, and sets `attributes` as Flax's does."""
        return self._switch("eval", (), attributes)

    def set_view(
        self, deterministic: bool | None = None, use_running_average: bool | None = None
    ) -> None:
        """Lets `nnx.view` set the mode.

        Args:
          deterministic: Whether layers other than batch norm are in eval mode.
          use_running_average: Whether batch norm is in eval mode.
        """
        is_eval = deterministic if "deterministic" in vars(self) else use_running_average
        if is_eval is not None:
            self.training = not is_eval

    def _switch(self, method: str, args: tuple[bool, ...], attributes: dict[str, Any]) -> Self:
        nodes = [node for _, node, _ in walk(self)]
        if any(_overrides(node, "train") for node in nodes) or _overrides(self, method):
            call(self, method, *args)
        else:
            for node in nodes:
                node.training = args == (True,)
        if attributes:
            self.set_attributes(**attributes, raise_if_not_found=False)
        return self

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(value, nnx.Module) and not isinstance(value, Node):
            raise TypeError(
                f"`{name}` is called from torch code, so it cannot be a Flax module. Assign a "
                "torch module, or assign `torch.nn.Identity()` and call both from a Flax module "
                "of your own."
            )
        has_setter = isinstance(getattr(self.__class__, name, None), property)
        bound = (value.func, *value.args) if type(value) is functools.partial else ()
        if bound[:1] == (call_method,) and bound[1:] == (self, name) and name in vars(self):
            delattr(self, name)  # the method is put back, after it was replaced for a while
        elif _is_torch_part(value) or (has_setter and not hasattr(type(self), name)):
            call_method(self, "__setattr__", name, value)
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        origin: Origin | None = vars(self).get("_origin")
        if origin is None or (name.startswith(("__", "_pytree__")) and name != HOOK):
            raise AttributeError(name)
        module, boxed = origin.module, vars(self).get(f"_boxed_{name}")
        if name in MODULE_INTERNALS:
            return self._table(name, boxed.value if boxed else vars(module).get(name))
        if boxed is not None:
            return boxed.value
        if name in origin.scratch or name in ("deterministic", "use_running_average"):
            raise AttributeError(f"A converted {type(module).__name__} does not keep `{name}`.")
        if name in _INSTEAD and name not in vars(module):
            raise AttributeError(f"A converted module has no `{name}`. Use {_INSTEAD[name]}.")
        for table in (module._parameters, module._buffers, module._modules):
            if name in table and table[name] is None:
                return None
        found = origin.own_attributes.get(name, inspect.getattr_static(module, name, _MISSING))
        if name == HOOK:
            return self._replication_hook(found)
        if found is _MISSING:
            return self._forwarded(name)
        if inspect.isroutine(found) and not isinstance(found, functools.cached_property):
            return functools.partial(call_method, self, name)
        if isinstance(found, functools.partial | functools.partialmethod):
            return functools.partial(call_method, self, name)
        if isinstance(found, torch.Tensor) and not found.is_meta:
            return to_jax(found)
        kinds = property, functools.cached_property, torch.Tensor, nn.Module
        if not is_immutable(found) and any(
            isinstance(x, kinds) for x in (found, *leaves_in(found))
        ):
            value = call_method(self, "__getattribute__", name)
            return _READ_ONLY[type(found)](value) if type(found) in _READ_ONLY else value
        return found

    def _table(self, name: str, own: object) -> object:
        """One of torch's own tables, such as `_modules`, to read. An edit of it would be lost."""
        if not isinstance(own, dict):
            return frozenset(own) if isinstance(own, set) else own
        held = contents(self)
        if name in ("_parameters", "_buffers", "_modules"):
            new = (key for key in held if isinstance(held[key], Node) and name == "_modules")
            own = {key: held.get(key) for key in (*own, *new) if key in held or own[key] is None}
        return types.MappingProxyType(own)

    def _replication_hook(self, found: object) -> Any:
        module = self._origin.module
        if isinstance(module, CallThrough) and module.awaits_hooks:
            return lambda ctx, copy_id: setattr(self, "awaits_hooks", False)
        if found is _MISSING or is_thread_based(module):
            raise AttributeError(HOOK)
        return functools.partial(run_hook, self)

    def _forwarded(self, name: str) -> Any:
        """What a wrapper, such as a peft model, gets from the model inside it."""
        kind: Any = self.__class__
        if kind is CallThrough:
            return getattr(next(iter(contents(self).values())), name)
        if kind.__getattr__ is not nn.Module.__getattr__:
            return kind.__getattr__(self, name)
        raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")

    def __dir__(self) -> list[str]:
        return sorted({*dir(type(self)), *vars(self), *dir(self._origin.module)} - {*_INSTEAD})

    def __repr__(self) -> str:
        replica = Replica.without_values(self)
        trained = sum(weight.array.size for weight in replica.flat.weights if weight.is_trained)
        mode = "training" if self.training else "eval"
        return f"TorchModule: {trained:,} trainable values, {mode} mode\n{replica.root!r}"

    __str__ = __repr__

    def __nnx_repr__(self) -> Iterator[Any]:
        """Inside a Flax model it shows its variables, under the name of its torch class."""
        for part in super().__nnx_repr__():
            if hasattr(part, "type"):
                part.type = f"Torch{type(self._origin.module).__name__}"
            if getattr(part, "key", None) != "_rngs":
                yield part


class TorchContainer(TorchModule):
    """A converted `Sequential`, or a list or dictionary of modules or parameters."""

    def _entries(self) -> dict[str, Any]:
        of_weights = isinstance(self._origin.module, nn.ParameterList | nn.ParameterDict)
        kind = nnx.Variable if of_weights else Node
        return {name: x for name, x in contents(self).items() if isinstance(x, kind)}

    def _is_mapping(self) -> bool:
        return isinstance(self._origin.module, nn.ModuleDict | nn.ParameterDict)

    def __getitem__(self, index: int | str | slice) -> Any:
        entries = self._entries()
        if isinstance(index, str):
            return entries[index]
        if not isinstance(index, slice):
            return list(entries.values())[index]
        origin = self._origin
        chosen = dict(list(entries.items())[index])
        if isinstance(origin.module, nn.ModuleList):
            chosen = {str(number): layer for number, layer in enumerate(chosen.values())}
        elif not isinstance(origin.module, nn.Sequential):
            return list(chosen.values())
        kind = nn.Sequential if isinstance(origin.module, nn.Sequential) else nn.ModuleList
        skeleton = kind().train(self.training)
        for name in chosen:
            skeleton.add_module(name, None)
        return TorchContainer(
            Origin(skeleton, origin.path, origin.axis_name, origin.scratch), chosen
        )

    def __setitem__(self, index: int | str, value: object) -> None:
        if _is_torch_part(value) or isinstance(value, Node):
            call_method(self, "__setitem__", index, value)
        else:
            setattr(self, index if isinstance(index, str) else list(self._entries())[index], value)

    def __delitem__(self, index: int | str | slice) -> None:
        call_method(self, "__delitem__", index)

    def __iter__(self) -> Iterator[Any]:
        entries = self._entries()
        return iter(entries) if self._is_mapping() else layers_for_a_loop(entries.values())

    def __len__(self) -> int:
        return len(self._entries())


def _is_torch_part(value: object) -> bool:
    """Whether only torch can assign this: a new layer or weight, or what refers to a layer."""
    if isinstance(value, list | tuple | dict | types.MethodType):
        return any(isinstance(getattr(x, "__self__", x), nn.Module) for x in leaves_in(value))
    return issubclass(type(value), nn.Module) or isinstance(value, nn.Parameter | nn.Buffer)


def _read_only(kind: type) -> type:
    """For the copy of a plain list or dict that holds layers or tensors."""

    def refuse(*args: object, **kwargs: object) -> None:
        raise TypeError(
            f"This {kind.__name__} holds layers or tensors, so the converted module gave a copy, "
            f"and an edit would be lost. Assign a new {kind.__name__} to the attribute."
        )

    edits = """__setitem__ __delitem__ __iadd__ __ior__ append extend insert remove pop popitem
        clear reverse sort update setdefault"""
    members = {name: refuse for name in edits.split() if hasattr(kind, name)}
    return type(kind.__name__, (kind,), members | {"__reduce__": lambda x: (kind, (x.copy(),))})


_READ_ONLY: dict[type, type] = {kind: _read_only(kind) for kind in (list, dict)}


def _overrides(node: Node, method: str) -> bool:
    own = inspect.getattr_static(node._origin.module, method)
    return own is not getattr(nn.Module, method) or method in contents(node)
