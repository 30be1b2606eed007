"""Makes the batch norms of an existing model synchronized."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, cast

from flax import nnx

from jaxsync._core import AXIS, AxisName, as_nnx, bridge, extend, is_torch_module, is_torch_wrapper
from jaxsync._gpu import keeps_current_gpu
from jaxsync._model import walk
from jaxsync._norm import SyncBatchNorm, synchronizing
from jaxsync._wrappers.callbacks import awaiting_hooks
from jaxsync._wrappers.data_parallel import DataParallel, DataParallelWithCallback


@keeps_current_gpu
def convert_model(module: Any, *, axis_name: AxisName = AXIS) -> Any:
    """A new NNX model with each batch norm synchronized, keeping values, modes and sharing.

    Subclasses of `nnx.BatchNorm` keep their own code. A Linen model inside `nnx.bridge.ToNNX` has
    its batch norms synchronized, and their statistics kept without `mutable=`. A torch module goes
    through `torch_bridge.convert`. Layers that are synchronized already stay as they are.

    Examples:
        >>> model = convert_model(nnx.Sequential(nnx.BatchNorm(3, rngs=nnx.Rngs(0))))
        >>> type(model.layers[0]).__name__
        'SyncBatchNorm'
    """
    if is_torch_wrapper(module):
        dim = getattr(module, "dim", 0)  # torch sets it only if there is a GPU
        wrapped = bridge().convert(module, axis_name=axis_name)
        kind = DataParallelWithCallback if awaiting_hooks(wrapped)[:1] == [()] else DataParallel
        return kind(wrapped.module, dim=dim)
    if is_torch_module(module):
        return bridge().convert(module, axis_name=axis_name)
    converted = nnx.clone(as_nnx(module))
    for _, node in walk(converted):
        if isinstance(node, nnx.BatchNorm):
            _synchronize(node, axis_name)
        elif isinstance(node, nnx.bridge.ToNNX) and not isinstance(node, SynchronizedToNNX):
            extend(node, _over_synchronized)
            cast(SynchronizedToNNX, node).to_nnx__axis_name = axis_name
    return converted


class SynchronizedToNNX(nnx.bridge.ToNNX):
    """A Linen model whose plain batch norms are synchronized as they are called."""

    to_nnx__axis_name: AxisName  # this prefix keeps it out of the Linen variables

    def __call__(self, *args: Any, mutable: Any = None, **kwargs: Any) -> Any:
        with synchronizing(self.to_nnx__axis_name):
            mutable = ["batch_stats"] if mutable is None else mutable
            return super().__call__(*args, mutable=mutable, **kwargs)


_patched_axis: ContextVar[tuple[AxisName] | None] = ContextVar("patched_axis", default=None)
_patch_lock = threading.Lock()
_plain_inits: list[Any] = []  # one entry for each open context, in any thread


@contextlib.contextmanager
def patch_sync_batchnorm(*, axis_name: AxisName = AXIS) -> Iterator[None]:
    """Every `nnx.BatchNorm` that this thread builds inside the context is synchronized.

    That holds however the class was imported, and for its subclasses.

    Examples:
        >>> with patch_sync_batchnorm():
        ...     layer = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
        >>> isinstance(layer, SyncBatchNorm)
        True
    """
    with _patch_lock:
        plain_init = _plain_inits[0] if _plain_inits else nnx.BatchNorm.__init__

        @functools.wraps(plain_init)
        def init(self: nnx.BatchNorm, *args: Any, **kwargs: Any) -> None:
            plain_init(self, *args, **kwargs)
            if wanted := _patched_axis.get():
                _synchronize(self, *wanted)

        _plain_inits.append(plain_init)
        nnx.BatchNorm.__init__ = init  # type: ignore[method-assign]
    token = _patched_axis.set((axis_name,))
    try:
        yield
    finally:
        _patched_axis.reset(token)
        with _patch_lock:
            _plain_inits.pop()
            if not _plain_inits:
                nnx.BatchNorm.__init__ = plain_init  # type: ignore[method-assign]


def _synchronize(layer: nnx.BatchNorm, axis_name: AxisName) -> None:
    if not isinstance(layer, SyncBatchNorm):
        extend(layer, _over_synchronized)
        layer.axis_name = axis_name  # type: ignore[assignment]


def _over_synchronized(original: type) -> tuple[tuple[type, ...], dict[str, Any]]:
    """Ours comes after the object's class, so that a subclass's `super().__call__` reaches it."""
    return (
        original,
        SyncBatchNorm if issubclass(original, nnx.BatchNorm) else SynchronizedToNNX,
    ), {}
