"""Runs a method that is no computation on arrays, such as `save_pretrained`, in torch itself."""

import contextlib
import types
import weakref
from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from typing import Any

import jax
import torch
from flax import nnx
from torch import nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from jaxsync.extend import is_array, is_immutable, keeps_current_gpu
from torch_bridge._base import CaptureError, flatten, flatten_call, leaves_in, to_jax, to_torch
from torch_bridge._graph import digest
from torch_bridge._module.call import call
from torch_bridge._module.exact_types import layers_for_a_loop
from torch_bridge._module.source import SourceTwin, twin_of
from torch_bridge._module.twin import Twin
from torch_bridge._state import MODULE_INTERNALS, Node, NoValues, is_being_captured, without_loading

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
#: These of `nn.Module`'s methods read no values, and give the variables themselves.
_ON_VARIABLES = {
    *("parameters", "named_parameters", "get_parameter", "requires_grad_"),
    *("buffers", "named_buffers", "get_buffer"),
}
#: For each torch parameter that was assigned, the `just_assigned` of the layer that got it.
_assigned_to = WeakIdKeyDictionary()


@keeps_current_gpu
def call_method(node: Node, method: str, /, *args: object, **kwargs: object) -> Any:
    """A method that is given arrays is captured. Any other runs on a twin, if it can."""
    leaves = leaves_in((args, kwargs))
    has_arrays = any(is_array(leaf) or isinstance(leaf, nnx.Variable) for leaf in leaves)
    is_torchs = hasattr(nn.Module, method) or type(node._origin.module) in CONTAINERS
    if not is_being_captured() and method != "forward" and (is_torchs or not has_arrays):
        with contextlib.suppress(NoValues, _Samples):
            return _run_in_torch(node, method, args, kwargs)
    try:
        return call(node, method, *args, **kwargs)
    except CaptureError as error:
        if is_being_captured() or method == "forward":
            raise
        raise CaptureError(
            f"`{method}` cannot be converted, so call it in PyTorch: "
            f"`net.load_state_dict(torch_bridge.state_dict(model))`, then `net.{method}(...)`, "
            f"where `net` is the torch module. The reason: {error}"
        ) from error


class _Samples(Exception):
    """The method returns random numbers, which have to come from the model's own stream."""


def _run_in_torch(node: Node, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    twin, generator = twin_of(node), torch.get_rng_state()
    given = flatten_call(args, kwargs)
    weights = [] if isinstance(twin, SourceTwin) else _torch_parameters(given.leaves)
    leaves = [_in_torch(twin, leaf) for leaf in given.leaves]
    if any(new is not old for new, old in zip(leaves, given.leaves, strict=True)):
        args, kwargs = given.structure.unflatten(leaves)
    with without_loading() if method in _ON_VARIABLES else contextlib.nullcontext():
        result = getattr(twin.module_of(node), method)(*args, **kwargs)
        if isinstance(result, Iterator | KeysView | ValuesView | ItemsView):
            result = iter(list(result)) if isinstance(result, Iterator) else list(result)
    has_drawn = not isinstance(twin, SourceTwin) and not torch.get_rng_state().equal(generator)
    if has_drawn and any(type(leaf) is torch.Tensor for leaf in leaves_in(result)):
        torch.set_rng_state(generator)
        raise _Samples
    with without_loading():
        held = set(map(id, twin.module_of(node).parameters() if weights else ()))
    weights = [weight for weight in weights if id(weight) in held]
    if any(id(weight) in _assigned_to.get(weight, ()) for weight in weights):
        raise ValueError(
            "This torch layer or parameter has just been assigned elsewhere, where it was copied, "
            "so the two would not be tied. Share the copy, as in `model.second = model.first`, or "
            "assign a `copy.deepcopy`."
        )
    result = _converted(twin, node, result, gives_variables=method in _ON_VARIABLES)
    for weight in weights:
        _assigned_to[weight] = node._origin.just_assigned
        node._origin.just_assigned[id(weight)] = weakref.ref(weight), digest(weight)
    return result


def _torch_parameters(values: list[Any]) -> list[nn.Parameter]:
    """Those among `values`, and those of the torch modules among them."""
    tables = [x._parameters | x._modules for x in values if issubclass(type(x), nn.Module)]
    inner = [x for table in tables for x in _torch_parameters(list(table.values()))]
    return [x for x in values if isinstance(x, nn.Parameter)] + inner


def _in_torch(twin: Twin, value: object) -> object:
    """Also replaces the converted layers in a torch module: `nn.Sequential(dropout, model.fc)`."""
    if isinstance(value, Node):
        return twin.module_of(value)
    if isinstance(value, types.MethodType) and isinstance(value.__self__, Node):
        return types.MethodType(value.__func__, twin.module_of(value.__self__))
    if isinstance(value, nn.Module):
        value._modules.update({k: _in_torch(twin, x) for k, x in value._modules.items()})  # type: ignore[misc]
    if isinstance(value, nnx.Variable):
        return twin.tensor_of(value)
    return to_torch(value) if isinstance(value, jax.Array) else value


def _converted(twin: Twin, node: Node, result: object, gives_variables: bool = False) -> Any:
    """Pushes what a method has changed, and gives its result in the converted model's terms."""
    is_lazy = isinstance(result, Iterator)
    leaves, _, structure = flatten(list(result) if is_lazy else result, "result")  # type: ignore[call-overload]
    twin.push()
    known = twin.converted()
    if new := [
        leaf for leaf in leaves if issubclass(type(leaf), nn.Module) and id(leaf) not in known
    ]:
        twin.push(*new)
        known = twin.converted()

    def convert(leaf: Any) -> object:
        if isinstance(found := known.get(id(leaf), leaf), nnx.Variable) and not gives_variables:
            return found[...]
        if isinstance(leaf, RemovableHandle):
            return _Handle(node, leaf.id)
        if isinstance(leaf, contextlib.AbstractContextManager) and not is_immutable(leaf):
            return _entered(twin, node, leaf)
        return to_jax(found) if isinstance(found, torch.Tensor) else found

    whole: Any = (
        convert(result) if id(result) in known else structure.unflatten(map(convert, leaves))
    )
    return layers_for_a_loop(whole) if is_lazy else whole


@contextlib.contextmanager
def _entered(twin: Twin, node: Node, manager: Any) -> Iterator[object]:
    """The model may be trained or edited inside the block, so the twin catches up at its end."""
    with contextlib.ExitStack() as stack:
        twin.refresh()
        stack.callback(twin.push)
        value = stack.enter_context(manager)
        stack.callback(twin.refresh)
        yield _converted(twin, node, value)


class _Handle(contextlib.ExitStack):
    """Removes a hook, by `remove()` or at the end of a `with`, as torch's handle does."""

    def __init__(self, node: Node, number: int) -> None:
        super().__init__()
        self.id = number
        self.callback(call_method, node, "apply", self._remove_from)

    def remove(self) -> None:
        self.close()

    def _remove_from(self, module: nn.Module) -> None:
        for name in (name for name in MODULE_INTERNALS if "_hooks" in name):
            vars(module)[name].pop(self.id, None)
