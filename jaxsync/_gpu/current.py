"""Keeps the GPU that `tensor.cuda()` means as the caller left it.

XLA makes a GPU current in the thread to work on it, and leaves it so. This asks the driver, and not
torch, which would have to start CUDA to answer, and cannot do that in a loader's worker.
"""

import ctypes
import functools
import gc
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

#: The CUDA context that was current when the innermost call of ours began.
_callers: ContextVar[int | None] = ContextVar("callers")
_before_collection: list[int | None] = []


@functools.cache
def _driver() -> Any:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    gc.callbacks.append(_around_collection)
    return driver


def _current() -> int | None:
    context = ctypes.c_void_p()
    if _driver():
        _driver().cuCtxGetCurrent(ctypes.byref(context))
    return context.value


def _make_current(context: int | None) -> None:
    if context != _current():
        _driver().cuCtxSetCurrent(ctypes.c_void_p(context))


def _around_collection(phase: str, _: object) -> None:
    """XLA also changes GPUs to unload a program, which the collector may free at any moment."""
    if phase == "start":
        _before_collection[:] = [_current()]
    elif _before_collection:
        _make_current(_before_collection.pop())


def _keeping(function: Any) -> Any:
    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        token = _callers.set(context := _current())
        try:
            return function(*args, **kwargs)
        finally:
            _make_current(context)
            _callers.reset(token)

    return call


def keeps_current_gpu(target: T) -> T:
    """Decorates a function or a class that calls JAX."""
    return decorate_entries(_keeping, target)


def decorate_entries(decorator: Callable[[Any], Any], target: T) -> T:
    """Decorates a function, or each public method and property of a class."""
    if isinstance(target, property):
        return target.getter(decorator(target.fget))  # type: ignore[return-value]
    if not isinstance(target, type):
        return decorator(target)
    for name, member in list(vars(target).items()):
        is_public = not name.startswith("_") or name in ("__init__", "__call__", "__repr__")
        if is_public and (inspect.isfunction(member) or isinstance(member, property)):
            setattr(target, name, decorate_entries(decorator, member))
    return target


def on_callers_gpu(function: Callable[..., T], *args: Any) -> T:
    """Calls the user's code, such as a loader or a callback, from inside a call of ours."""
    _make_current(_callers.get(_current()))
    return function(*args)
