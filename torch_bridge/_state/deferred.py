"""Tensors that get their values only when someone looks at them.

Copying every weight to torch after each step would cost more than many steps do. So the tensor's
class is swapped for a subclass that notices the first use, loads the values, and swaps itself back.
The object stays the same, so references that the user holds, such as an optimizer's, stay good.
"""

from collections.abc import Callable
from typing import Any

import jax
import torch
from torch.utils._python_dispatch import _disable_current_modes

from jaxsync.extend import on_own_devices
from torch_bridge._base import to_torch
from torch_bridge._graph import Args, Kwargs, find_nested

_Tensor: Any = torch.Tensor
_PROPERTIES = "shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_meta", "is_leaf", "grad"
#: These read or write no value.
_WITHOUT_VALUES = {
    *(getattr(_Tensor, name).__get__ for name in (*_PROPERTIES, "requires_grad")),
    *(_Tensor.size, _Tensor.dim, _Tensor.numel, _Tensor.is_floating_point, _Tensor.is_complex),
    *(_Tensor.requires_grad.__set__, _Tensor.requires_grad_),
}

#: Inside this context deferred tensors stay so, and hold any values.
without_loading = torch._C.DisableTorchFunctionSubclass


class Deferred:
    """Mixed into a tensor's class. `fill` is set by `deferred_class`."""

    __slots__ = ()
    fill: Callable[[torch.Tensor], None]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if function in _WITHOUT_VALUES:
            with without_loading():
                return function(*args, **kwargs or {})
        for tensor in find_nested(Deferred, (args, kwargs)):
            loaded(tensor)
        return function(*args, **kwargs or {})

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        return loaded(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return loaded(self).__reduce_ex__(protocol)


def deferred_class(kind: type, fill: Callable[[torch.Tensor], None]) -> type:
    """Assign it to the `__class__` of a tensor of this `kind`. `fill` may raise."""
    members = {"fill": staticmethod(fill), "__module__": __name__}
    return type(f"Deferred{kind.__name__}", (Deferred, kind), members)


def loaded(tensor: Any) -> Any:
    if isinstance(tensor, Deferred):
        with torch._C.DisableTorchFunction(), _disable_current_modes():  # also during a capture
            on_own_devices(tensor.fill)(tensor)  # type: ignore[arg-type]
        tensor.__class__ = undeferred(type(tensor))
    return tensor


def undeferred(kind: Any) -> Any:
    """The class that a deferred class was made from. Anything else is returned as it is."""
    return kind.__bases__[1] if isinstance(kind, type) and issubclass(kind, Deferred) else kind


class LoadingTable(dict[str, Any]):
    """A module's `_parameters` or `_buffers`, which loads the tensors that are taken from it.

    Some of torch reads a tensor without asking its class: `torch.tensor`, `torch.jit`, extensions.
    """

    def __getitem__(self, name: str) -> Any:
        return _loaded_if_possible(super().__getitem__(name))

    def values(self) -> Any:
        return [self[name] for name in self]

    def items(self) -> Any:
        return [(name, self[name]) for name in self]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.items(),)


class NoValues(Exception):
    """A weight's values are asked for under `jit` or `grad`."""


def _loaded_if_possible(tensor: object) -> object:
    try:
        return loaded(tensor) if torch._C._is_torch_function_enabled() else tensor
    except NoValues:
        return tensor


def holds(tensor: torch.Tensor, array: jax.Array) -> bool:
    """Whether the tensor has these very bits, once it is rounded as JAX would hold it."""
    theirs = as_tensor(array, tensor.device)
    ours = tensor.detach().resolve_conj().to(theirs.dtype)
    return ours.shape == theirs.shape and torch.equal(_bytes(ours), _bytes(theirs))


def as_tensor(array: jax.Array, device: torch.device) -> torch.Tensor:
    """To read, at once: it may be the array's own memory."""
    if isinstance(array, jax.core.Tracer):
        raise NoValues("A weight's values are needed, which are unknown under `jit` or `grad`.")
    platform, *others = (place.platform for place in array.devices())
    if not others and (platform, device.type) == ("gpu", "cuda"):
        copy = torch.from_dlpack(array).to(device, copy=True)
        torch.cuda.current_stream(device).synchronize()  # the next step writes over the array
        return copy
    is_shared = not others and platform == "cpu"
    return (torch.from_dlpack(array) if is_shared else to_torch(array)).to(device)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.reshape(-1).contiguous()
    return flat.as_strided(flat.shape, [1]).view(torch.uint8)
