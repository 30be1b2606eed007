"""Puts torch in the state in which a recorder sees everything that a module does."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from torch_bridge._base import CaptureError, autocast_dtype
from torch_bridge._graph import Cell, Source, Traced, find_nested
from torch_bridge._record.autograd import custom_functions_captured
from torch_bridge._record.batch_norm import functional_batch_norm
from torch_bridge._record.recorder import Recorder
from torch_bridge._record.scalar_index import narrow_to_scalars
from torch_bridge._record.selection import SIZE_QUERIES, Selection
from torch_bridge.ops.rewrites import REWRITES

_Tensor: Any = torch.Tensor
_READERS = {
    getattr(_Tensor, name)
    for name in ("tolist", "numpy", "__array__", "__float__", "__int__", "__index__", "__bool__")
}
_NO_AUTOGRAD = "torch's autograd is called. Take that gradient with `jax.grad`, around the model."
_REFUSED = {
    _Tensor.register_hook: "a hook is put on a tensor's gradient, and JAX would never call it. "
    "Change gradients with a `torch.autograd.Function`.",
    **dict.fromkeys([torch.autograd.grad, torch.autograd.backward, _Tensor.backward], _NO_AUTOGRAD),
}
_Key = torch._C.DispatchKey
# With autograd out of the way, composite operators reach the recorder whole.
_AUTOGRAD = functools.reduce(
    lambda keys, key: keys | torch._C.DispatchKeySet(key),
    [_Key.AutogradOther, _Key.AutogradNestedTensor, _Key.ADInplaceOrView],
    torch._C.DispatchKeySet(_Key.AutogradFunctionality),
)

# Some of the settings below are global, so one thread records at a time.
recording_lock = threading.RLock()


@contextlib.contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    dtype = autocast_dtype()
    with (
        recording_lock,
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", dtype, enabled=dtype is not None, cache_enabled=False),
        torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD),
        # Libraries skip their shortcuts that look at data while `torch.compiler.is_compiling()`.
        _replaced(torch.compiler, "_is_compiling_flag", True),
        _replaced(nn.modules.transformer, "_detect_is_causal_mask", _is_declared_causal),
        custom_functions_captured(recorder),
        _PythonCalls(recorder),
        recorder,
    ):
        yield


class _PythonCalls(TorchFunctionMode):
    """Treats the calls that never become an operator, or look at a tensor before they do."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._rewriting: list[Any] = []

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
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
        if function == _Tensor.requires_grad.__get__ and isinstance(args[0], Traced):
            return function(*args) or _carries_gradient(args[0])
        if function in _REFUSED:
            raise CaptureError(f"In {recorder.locate()}, {_REFUSED[function]}")
        if isinstance(function, torch._ops.HigherOrderOperator):
            raise CaptureError(
                f"In {recorder.locate()}, torch's `{function.name()}` takes a function, which "
                "cannot be captured. Write it out, with `torch.where` or a Python loop."
            )
        if function is _Tensor.cuda:
            return args[0]
        if function is _Tensor.to or "device" in kwargs:
            args, kwargs = _on_cpu(function, args, kwargs)
        if function in (torch.tensor, torch.as_tensor) and args and _is_list_of_traced(args[0]):
            return _stacked(args[0]).detach().to(kwargs.get("dtype"))
        if function is _Tensor.__deepcopy__ and isinstance(args[0], Traced):
            return args[0].detach().clone()
        if function is _Tensor.__format__:
            return repr(args[0])
        if function in REWRITES and function not in self._rewriting:
            return self._rewrite(function, args, kwargs)
        return function(*args, **kwargs)

    def _rewrite(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A rewrite may call batch norm, other rewritten functions, and the one it replaces."""
        self._rewriting.append(function)
        try:
            with self:
                return REWRITES[function](*args, **kwargs)
        finally:
            self._rewriting.pop()

    def _assign(self, target: Traced, source: Traced) -> None:
        if (target.shape, target.dtype) != (source.shape, source.dtype):
            target.become(Traced(Cell(source.cell.read()), source.meta))
            return
        with torch.no_grad():
            self._recorder.write(target, source.cell.read())


def _on_cpu(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """JAX decides where arrays live, so code that names a GPU works without one."""
    if function is _Tensor.to:
        args = tuple("cpu" if isinstance(x, str | torch.device) else x for x in args)
    return args, kwargs | {"device": "cpu"} if kwargs.get("device") is not None else kwargs


def _is_list_of_traced(data: Any) -> bool:
    return isinstance(data, list | tuple) and any(True for _ in find_nested(Traced, data))


def _stacked(data: Any) -> torch.Tensor:
    if isinstance(data, list | tuple):
        return torch.stack([_stacked(item) for item in data])
    return torch.as_tensor(data).reshape(())


def _carries_gradient(tensor: Traced) -> bool:
    value = (tensor.padded if isinstance(tensor, Selection) else tensor).cell.value
    is_computed = value.call is not None and value.dtype.is_floating_point
    return is_computed and bool(value.sources & Source.PARAMETER)


def _is_declared_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """Torch would compare the mask's values with a causal one's, only to choose a kernel."""
    return is_causal is True


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
