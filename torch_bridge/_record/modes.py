"""Puts torch in the state in which a recorder sees everything that a module does."""

import contextlib
import functools
from collections.abc import Hashable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from torch_bridge._base import CaptureError, autocast_policy, precision_settings, registry_revision
from torch_bridge._graph import (
    CPU,
    Args,
    Cell,
    Kwargs,
    Source,
    Traced,
    Value,
    View,
    cast,
    find_nested,
    overwrite,
)
from torch_bridge._record.autograd import custom_functions_captured
from torch_bridge._record.batch_norm import functional_batch_norm
from torch_bridge._record.gradients import checkpoints_captured, grad, make_leaf
from torch_bridge._record.mixed_precision import autocast_for_both_device_types
from torch_bridge._record.on_cpu import (
    call_on_cpu,
    call_unpinned,
    without_gpus,
    without_process_groups,
)
from torch_bridge._record.patches import patched, recording_lock, returning
from torch_bridge._record.recorder import Recorder
from torch_bridge._record.scalar_index import narrow_to_scalars
from torch_bridge._record.selection import SIZE_QUERIES, Selection
from torch_bridge._record.thread_based import thread_based_layers_as_trained
from torch_bridge.ops.rewrites import REWRITES

_Tensor: Any = torch.Tensor
_READERS = {
    getattr(_Tensor, name)
    for name in ("tolist", "numpy", "__array__", "__float__", "__int__", "__index__", "__bool__")
}
_REFUSED = {
    **dict.fromkeys(
        [_Tensor.register_hook, _Tensor.register_post_accumulate_grad_hook, _Tensor.retain_grad],
        "a hook is put on a tensor's gradient, and JAX would never call it. "
        "Change gradients with a `torch.autograd.Function`.",
    ),
    **dict.fromkeys(
        [torch.autograd.grad, torch.autograd.backward, _Tensor.backward],
        "torch's autograd is called. Return the loss, and take its gradient with `jax.grad`.",
    ),
    **dict.fromkeys(
        [_Tensor.data_ptr, _Tensor.untyped_storage, _Tensor.storage, _Tensor.__dlpack__],
        "a tensor's memory is asked for, and a captured tensor has none. Use torch's operators.",
    ),
}
#: What autograd would say of a tensor that is computed from parameters.
_IF_COMPUTED = {
    _Tensor.requires_grad.__get__: True,
    _Tensor.is_leaf.__get__: False,
    _Tensor.grad_fn.__get__: "a node that JAX has in torch's place",
}
_ASK_FOR_GRADIENT = (_Tensor.requires_grad_, _Tensor.requires_grad.__set__)
_Key = torch._C.DispatchKey
# With autograd out of the way, composite operators reach the recorder whole.
_AUTOGRAD = functools.reduce(
    lambda keys, key: keys | torch._C.DispatchKeySet(key),
    [_Key.AutogradOther, _Key.AutogradNestedTensor, _Key.ADInplaceOrView],
    torch._C.DispatchKeySet(_Key.AutogradFunctionality),
)

_AUTOCAST = {
    "cpu": torch._C.DispatchKeySet(_Key.AutocastCPU),
    "cuda": torch._C.DispatchKeySet(_Key.AutocastCUDA),
}


@contextlib.contextmanager
def recording(
    recorder: Recorder, device: torch.device | None = CPU, *, replicas: int = 1
) -> Iterator[None]:
    """Hands `recorder` each operator that this thread calls.

    Args:
        device: Where a converted model's tensors are. Its code runs with gradients on, under
            `torch_bridge.autocast`, and for a model on the CPU any GPU that it names is the CPU.
            None for a call from a PyTorch program, which runs as torch is set at that moment.
        replicas: The size of the user's own map around the call.
    """
    has_gpus = torch.cuda.is_available() if device is None else device.type == "cuda"
    follows_cuda = has_gpus or (device is not None and autocast_policy() == "cuda")
    has_gradient = device is not None or torch.is_grad_enabled()
    with (
        recording_lock,
        torch.inference_mode(False),
        torch.set_grad_enabled(has_gradient),
        torch.autocast("cpu", enabled=torch.is_autocast_enabled("cpu"), cache_enabled=False),
        autocast_for_both_device_types(device.type) if device else contextlib.nullcontext(),
        torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD),
        patched("torch.compiler.is_compiling", returning(True)),
        patched("torch.nn.modules.transformer._detect_is_causal_mask", _is_declared_causal),
        patched("torch.nn.RNNBase.flatten_parameters", returning(None)),
        without_process_groups() if has_gpus else without_gpus(),
        thread_based_layers_as_trained(replicas),
        checkpoints_captured(recorder),
        custom_functions_captured(recorder),
        _PythonCalls(recorder, has_gpus, follows_cuda, takes_gradients=device is not None),
        recorder,
    ):
        yield


class LayerSettings:
    """What the bridge's own layers read. No watch looks inside a library."""

    eps_mode = "plus"


def torch_settings() -> Hashable:
    """The global settings that a graph depends on."""
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return (
        registry_revision(),
        torch.get_default_dtype(),
        torch.get_default_device(),
        gpu,
        precision_settings(),
        LayerSettings.eps_mode,
    )


class _PythonCalls(TorchFunctionMode):
    """Treats the calls that never become an operator, or look at a tensor before they do."""

    def __init__(
        self, recorder: Recorder, has_gpus: bool, follows_cuda: bool, takes_gradients: bool
    ) -> None:
        super().__init__()
        self._recorder, self._takes_gradients = recorder, takes_gradients
        self._kind, self._call = ("cuda", call_unpinned) if has_gpus else ("cpu", call_on_cpu)
        self._follows_cuda = follows_cuda
        self._rewriting: list[Any] = []

    def __torch_function__(
        self, function: Any, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        with self._recorder.keeping_failures():
            return self._treat(function, args, kwargs or {})

    def _treat(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        recorder = self._recorder
        if function in SIZE_QUERIES and isinstance(args[0], Selection) and not self._rewriting:
            return SIZE_QUERIES[function](*args, **kwargs)
        if function is F.batch_norm:
            with _disable_current_modes():
                return functional_batch_norm(recorder, *args, **kwargs)
        if function in _READERS:
            with _disable_current_modes():
                known = recorder.concrete(args[0], "a Python number or branch")
                return function(known, *args[1:], **kwargs)
        if function == _Tensor.data.__set__ and isinstance(args[0], Traced):
            with _disable_current_modes():
                return self._assign(args[0], recorder.adopt(args[1]))
        if function in (_Tensor.__getitem__, _Tensor.__setitem__):
            args = (*narrow_to_scalars(recorder, *args[:2]), *args[2:])
        if function in _IF_COMPUTED and isinstance(args[0], Traced) and _carries_gradient(args[0]):
            return _IF_COMPUTED[function]
        if self._takes_gradients and function is torch.autograd.grad:
            return grad(recorder, *args, **kwargs)
        if self._takes_gradients and function in _ASK_FOR_GRADIENT and _is_activation(args[0]):
            with _disable_current_modes():
                make_leaf(recorder, args[0])
        if function in _REFUSED and _is_list_of_traced(args):
            raise CaptureError(f"In {recorder.locate()}, {_REFUSED[function]}")
        if isinstance(function, torch._ops.HigherOrderOperator):
            raise CaptureError(
                f"In {recorder.locate()}, torch's `{function.name()}` takes a function, which "
                "cannot be captured. Write it out, with `torch.where` or a Python loop."
            )
        if function in (torch.tensor, torch.as_tensor) and args and _is_list_of_traced(args[0]):
            where = {"device": kwargs.get("device") or CPU, "dtype": kwargs.get("dtype")}
            return self._call(_Tensor.to, (_stacked(args[0]).detach(),), where)
        if function is _Tensor.__deepcopy__ and isinstance(args[0], Traced):
            return args[0].detach().clone()
        if function is _Tensor.__format__:
            return repr(args[0])
        if function in REWRITES and function not in self._rewriting:
            return self._rewrite(function, args, kwargs)
        if not (self._follows_cuda and torch.is_autocast_enabled(self._kind)):
            return self._call(function, args, kwargs)
        recorder.cuda_autocast = self._kind, torch.get_autocast_dtype(self._kind)
        try:
            with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST[self._kind]):
                return self._call(function, args, kwargs)
        finally:
            recorder.cuda_autocast = None

    def _rewrite(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """A rewrite may call batch norm, other rewritten functions, and the one it replaces."""
        self._rewriting.append(function)
        try:
            with self:
                return REWRITES[function](*args, **kwargs)
        finally:
            self._rewriting.pop()

    def _assign(self, target: Traced, source: Traced) -> None:
        """`target.data = source`: the source's memory, and the target's place in autograd.

        Views of the target keep the memory that it had.
        """
        apply, old = self._recorder.apply, target.cell.read()
        if source.cell is target.cell:
            return
        if target.shape != source.shape or not source.is_floating_point():
            with torch.no_grad():
                target.become(self._recorder.dispatch(torch.ops.aten.alias.default, (source,), {}))
            return

        def replace(old: Value, new: Value) -> Value:
            old = old if old.dtype == new.dtype else apply(cast, (old,), new)
            return apply(overwrite, (old, new), new)

        seen = source.cell.read()
        view = View(source.cell, seen, lambda new, own: replace(own, new), replace)
        target.become(Traced(Cell(replace(old, seen), view), source.meta))


def _is_activation(tensor: object) -> bool:
    """Whether this is a tensor that asks for a gradient for the first time."""
    if type(tensor) is not Traced or isinstance(tensor, nn.Parameter):
        return False
    return not tensor.requires_grad and not _carries_gradient(tensor)


def _is_list_of_traced(data: object) -> bool:
    return isinstance(data, list | tuple) and any(True for _ in find_nested(Traced, data))


def _stacked(data: object) -> torch.Tensor:
    if isinstance(data, list | tuple):
        return torch.stack([_stacked(item).cpu() for item in data])
    return torch.as_tensor(data).reshape(())


def _carries_gradient(tensor: Traced) -> bool:
    value = (tensor.padded if isinstance(tensor, Selection) else tensor).cell.value
    is_computed = value.call is not None and value.dtype.is_floating_point
    return is_computed and bool(value.sources & Source.PARAMETER)


def _is_declared_causal(
    original: object, mask: object, is_causal: bool | None = None, size: object = None
) -> bool:
    return is_causal is True
