"""Batch norm under the names of Synchronized-BatchNorm-PyTorch, and its `convert_model`."""

from torch import nn

from torch_bridge.nn._data_parallel import DataParallelWithCallback


class SynchronizedBatchNorm1d(nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, for inputs of shape (N, C) or (N, C, L).

    Inside `DataParallel` every batch norm uses the whole batch's statistics, so this class adds
    nothing but its name. It divides by `sqrt(var + eps)`, on any number of devices.
    """


class SynchronizedBatchNorm2d(nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, for the shape (N, C, H, W). See `SynchronizedBatchNorm1d`."""


class SynchronizedBatchNorm3d(nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, for the shape (N, C, D, H, W). See `SynchronizedBatchNorm1d`."""


_SYNCHRONIZED: dict[type, type[nn.Module]] = {
    nn.BatchNorm1d: SynchronizedBatchNorm1d,
    nn.BatchNorm2d: SynchronizedBatchNorm2d,
    nn.BatchNorm3d: SynchronizedBatchNorm3d,
}


def convert_model(module: nn.Module) -> nn.Module:
    """Makes a model's batch norms `SynchronizedBatchNorm`s, in place, and returns it.

    A `torch.nn.DataParallel`, at the top or inside, is replaced by a `DataParallelWithCallback`.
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
        for name, child in list(one._modules.items()):
            if child is not None and _is_torchs_wrapper(child):
                one._modules[name] = _rewrapped(child)
    return _rewrapped(module) if _is_torchs_wrapper(module) else module


def _is_torchs_wrapper(module: nn.Module) -> bool:
    """Or a subclass that only changes how copies are made, as a code base's own wrapper does."""
    kind, steps = type(module), ("forward", "scatter", "parallel_apply", "gather")
    return issubclass(kind, nn.DataParallel) and all(
        getattr(kind, step) is getattr(nn.DataParallel, step) for step in steps
    )


def _rewrapped(wrapper: nn.Module) -> nn.Module:
    held = vars(wrapper)  # without a GPU, torch sets neither `dim` nor `output_device`
    ours = DataParallelWithCallback(
        wrapper.get_submodule("module"),
        held["device_ids"],
        held.get("output_device"),
        held.get("dim", 0),
    )
    ours.training = wrapper.training
    return ours
