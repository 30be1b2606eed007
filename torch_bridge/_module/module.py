"""The converted module, as its user sees it."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any, Self

import torch
from flax import nnx
from torch import nn

from torch_bridge._base import leaves_in, to_jax
from torch_bridge._module.builder import Builder
from torch_bridge._module.call import call
from torch_bridge._module.eager import call_method
from torch_bridge._module.hooks import run_hook
from torch_bridge._record import is_thread_based
from torch_bridge._state import (
    HOOK,
    CallThrough,
    Node,
    Origin,
    Replica,
    contents,
    is_immutable,
    join,
    walk,
)

_KEPT_METHODS = {
    *("forward", "requires_grad_", "get_submodule"),
    *("children", "named_children", "modules", "named_modules"),
}
_INSTEAD = {
    "state_dict": "`torch_bridge.state_dict(model)`",
    "load_state_dict": "`torch_bridge.load_state_dict(model, source)`",
    **dict.fromkeys(["parameters", "named_parameters"], "`nnx.state(model, nnx.Param)`"),
    **dict.fromkeys(
        ["to", "cuda", "cpu", "half", "float", "double"], "`jaxsync.deep_to(model, ...)`"
    ),
}


class TorchModule(Node):
    """An NNX module that computes what a torch module does. `convert` makes them.

    Submodules, parameters, buffers, methods and plain attributes have their torch names.
    """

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
        if isinstance(value, nn.Module):
            origin = self._origin
            path = join(origin.path, name)
            value = Builder(value, path, origin.axis_name, origin.scratch, 0, make_node).root
        elif isinstance(value, nnx.Module) and not isinstance(value, Node):
            raise TypeError(
                f"`{name}` is called from torch code, so it cannot be a Flax module. Assign a "
                "torch module, or assign `torch.nn.Identity()` and call both from a Flax module "
                "of your own."
            )
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        origin: Origin | None = vars(self).get("_origin")
        if origin is None or (name.startswith(("__", "_pytree__")) and name != HOOK):
            raise AttributeError(name)
        module = origin.module
        if (boxed := vars(self).get(f"_boxed_{name}")) is not None:
            return boxed.value
        if name in origin.scratch or name in ("deterministic", "use_running_average"):
            raise AttributeError(f"A converted {type(module).__name__} does not keep `{name}`.")
        for table in (module._parameters, module._buffers, module._modules):
            if name in table and table[name] is None:
                return None
        found = origin.own_attributes.get(name, inspect.getattr_static(module, name, _MISSING))
        if name == HOOK and isinstance(module, CallThrough) and module.awaits_hooks:
            return lambda ctx, copy_id: setattr(self, "awaits_hooks", False)
        if name == HOOK and found is not _MISSING and not is_thread_based(module):
            return functools.partial(run_hook, self)
        if found is _MISSING or name == HOOK:
            if isinstance(module, CallThrough) and name != HOOK:
                return getattr(next(iter(contents(self).values())), name)
            raise AttributeError(f"{type(module).__name__!r} object has no attribute {name!r}")
        if callable(getattr(nn.Module, name, None)) and name not in _KEPT_METHODS:
            instead = _INSTEAD.get(name, "it on the torch module, before `convert`")
            raise AttributeError(f"A converted module has no `{name}`. Use {instead}.")
        if isinstance(found, property | functools.cached_property):
            return call(self, "__getattribute__", name)
        if inspect.isroutine(found) or isinstance(
            found, functools.partial | functools.partialmethod
        ):
            return functools.partial(call_method, self, name)
        return self._plain(name, found)

    def _plain(self, name: str, value: object) -> Any:
        if is_immutable(value):
            return value
        if isinstance(value, torch.Tensor) and not value.is_meta:
            return to_jax(value)
        if any(isinstance(x, torch.Tensor | nn.Module) for x in leaves_in(value)):
            return call(self, "__getattribute__", name)
        return value

    def __dir__(self) -> list[str]:
        own = set(dir(self._origin.module)) - set(dir(nn.Module()))
        return sorted({*super().__dir__(), *own, *_KEPT_METHODS})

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
        held = contents(self).items()
        return {name: x for name, x in held if isinstance(x, Node | nnx.Variable)}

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
        if not isinstance(origin.module, nn.Sequential):
            return list(chosen.values())
        skeleton = nn.Sequential().train(self.training)
        for name in chosen:
            skeleton.add_module(name, None)
        return TorchContainer(
            Origin(skeleton, origin.path, origin.axis_name, origin.scratch), chosen
        )

    def __setitem__(self, index: int | str, value: object) -> None:
        setattr(self, index if isinstance(index, str) else list(self._entries())[index], value)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries() if self._is_mapping() else self._entries().values())

    def __len__(self) -> int:
        return len(self._entries())


CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_MISSING = object()


def make_node(origin: Origin, held: dict[str, object]) -> TorchModule:
    return (TorchContainer if isinstance(origin.module, CONTAINERS) else TorchModule)(origin, held)


def _overrides(node: Node, method: str) -> bool:
    return inspect.getattr_static(node._origin.module, method) is not getattr(nn.Module, method)
