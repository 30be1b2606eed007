"""Batch norm under the names of Synchronized-BatchNorm-PyTorch, with its functions."""

import contextlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn import DataParallel as TorchDataParallel
from torch.nn.modules.batchnorm import _BatchNorm

from torch_bridge._record import LayerSettings
from torch_bridge.nn._adoption import adopt, patch_replication_callback

#: Beside an `eps` this large, any variance is lost in rounding.
_HUGE = 2.0**70


class SyncBatchNorm(nn.SyncBatchNorm):
    """`torch.nn.SyncBatchNorm`. The wrappers synchronize it as they do any batch norm."""

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: object = None) -> nn.Module:
        """Replaces each batch norm in `module` by this class, and returns the result."""
        converted = super().convert_sync_batchnorm(module, process_group)
        if type(converted) is nn.SyncBatchNorm:
            converted.__class__ = cls
        return converted


class _Synchronized(_BatchNorm):
    """`set_sbn_eps_mode` chooses its `forward`, so that by default TorchScript finds torch's."""

    def _clamped(self, input: Tensor) -> Tensor:
        output = _BatchNorm.forward(self, input)
        if not self.training:
            return output
        # Only batch norm itself sees the other ranks' rows, so both cases are made of it.
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        by_variance = F.batch_norm(x, None, None, training=True, eps=1 / _HUGE)
        by_eps = F.batch_norm(x, None, None, training=True, eps=_HUGE) * (_HUGE / self.eps) ** 0.5
        is_above_eps = (by_variance.abs() < by_eps.abs()).any((0, *range(2, x.dim())), True)
        y = torch.where(is_above_eps, by_variance, by_eps).movedim(1, -1)
        return (y * self.weight + self.bias if self.affine else y).movedim(-1, 1).to(output.dtype)


class SynchronizedBatchNorm1d(_Synchronized, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, for inputs of shape (N, C) or (N, C, L).

    Inside `DataParallel` every batch norm uses the whole batch's statistics, so this class adds
    nothing but its name and `set_sbn_eps_mode`. Its result is the same on any number of devices.
    """


class SynchronizedBatchNorm2d(_Synchronized, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, for the shape (N, C, H, W). See `SynchronizedBatchNorm1d`."""


class SynchronizedBatchNorm3d(_Synchronized, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, for the shape (N, C, D, H, W). See `SynchronizedBatchNorm1d`."""


_SYNCHRONIZED: dict[type, type[nn.Module]] = {
    nn.BatchNorm1d: SynchronizedBatchNorm1d,
    nn.BatchNorm2d: SynchronizedBatchNorm2d,
    nn.BatchNorm3d: SynchronizedBatchNorm3d,
}


def set_sbn_eps_mode(mode: str) -> None:
    """Chooses what the `SynchronizedBatchNorm` layers divide by in training.

    Args:
        mode: "plus" for torch's `sqrt(var + eps)`, which is the default, or "clamp" for
            `sqrt(max(var, eps))`, which is that of Synchronized-BatchNorm-PyTorch on several GPUs.
    """
    if mode not in ("plus", "clamp"):
        raise ValueError(f"`mode` must be 'plus' or 'clamp', but is {mode!r}.")
    LayerSettings.eps_mode = mode
    _Synchronized.forward = _Synchronized._clamped if mode == "clamp" else _BatchNorm.forward  # type: ignore[method-assign, assignment]


@contextlib.contextmanager
def patch_sync_batchnorm() -> Iterator[None]:
    """Inside, `torch.nn.BatchNorm1d`, `2d` and `3d` are the `SynchronizedBatchNorm` layers."""
    before = {kind.__name__: getattr(nn, kind.__name__) for kind in _SYNCHRONIZED}
    vars(nn).update((kind.__name__, ours) for kind, ours in _SYNCHRONIZED.items())
    try:
        yield
    finally:
        vars(nn).update(before)


def convert_model(module: nn.Module) -> nn.Module:
    """Makes a model's batch norms `SynchronizedBatchNorm`s, in place, and returns it.

    A `torch.nn.DataParallel`, at the top or inside, becomes a `DataParallelWithCallback`.
    The layers keep their tensors, modes and hooks, so an optimizer that exists already goes on
    working. Subclasses of batch norm keep their class, and are synchronized all the same.

    Examples:
        >>> model = convert_model(nn.DataParallel(nn.Sequential(nn.BatchNorm2d(3))))
        >>> type(model).__name__, type(model.module[0]).__name__
        ('DataParallelWithCallback', 'SynchronizedBatchNorm2d')
    """
    if not issubclass(type(module), nn.Module):
        raise TypeError(
            f"`convert_model` takes a `torch.nn.Module`, but got a {type(module).__name__}. "
            "For a Flax model, use `jaxsync.convert_model`."
        )
    for one in list(module.modules()):
        if type(one) in _SYNCHRONIZED:
            one.__class__ = _SYNCHRONIZED[type(one)]
        # A code base's own `replicate` runs the hooks itself.
        if isinstance(one, TorchDataParallel) and not adopt(one)._overrides("replicate"):
            patch_replication_callback(one)
    return module
