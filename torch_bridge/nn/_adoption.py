"""Turns a wrapper that was built as torch's into ours, in place."""

import functools
from typing import Any

from torch import nn
from torch.nn import DataParallel as TorchDataParallel
from torch.nn.parallel import DistributedDataParallel as TorchDistributed

import jaxsync
from jaxsync.extend import extend_class
from torch_bridge.nn._data_parallel import DataParallel, DataParallelWithCallback
from torch_bridge.nn._distributed import DistributedDataParallel
from torch_bridge.nn._execute import rank_group
from torch_bridge.nn._routing import ROUTER

TorchWrapper = TorchDataParallel | TorchDistributed


def patch_replication_callback(data_parallel: nn.DataParallel) -> None:
    """Makes a `DataParallel` run hooks as `DataParallelWithCallback` does.

    Torch's own wrapper, or an object of a subclass, becomes ours in place. The hooks run once,
    however often it is patched.
    """
    if not isinstance(data_parallel, TorchDataParallel):
        return jaxsync.patch_replication_callback(data_parallel)
    wrapper = adopt(data_parallel)
    wrapper.device_ids = wrapper._ids()
    wrapper._moves_outputs |= wrapper.output_device != wrapper.device_ids[0]
    if wrapper._overrides("replicate") and not wrapper._runs_hooks:
        jaxsync.patch_replication_callback(wrapper)
    elif type(wrapper) is DataParallel:
        wrapper.__class__ = DataParallelWithCallback
    else:
        wrapper._runs_hooks = True


def adopt(wrapper: Any) -> Any:
    """The methods of the wrapper's own subclass stay in force."""
    if not isinstance(wrapper, DataParallel | DistributedDataParallel):
        extend_class(wrapper, with_our_steps)
    return wrapper


def with_our_steps(original: type) -> tuple[tuple[type, ...], dict[str, object]]:
    ours = DataParallel if issubclass(original, TorchDataParallel) else DistributedDataParallel
    if issubclass(ours, original):
        return (ours,), {}
    return (original, ours), {"__doc__": original.__doc__}


@functools.cache
def adopt_future_wrappers() -> None:
    """From now on, a wrapper that is built around a module from `parallelize` becomes ours.

    Torch's `DataParallel` would call that one module from a thread for each GPU, and its
    `DistributedDataParallel` would leave each rank its own batch statistics.
    """
    nn.modules.module.register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, name: str, child: Any) -> None:
    is_wrapped = name == "module" and isinstance(parent, TorchWrapper) and child is not None
    if is_wrapped and any(ROUTER in vars(one) for one in child.modules()):
        adopt(parent)
        if isinstance(parent, TorchDistributed):  # all ranks are here now
            rank_group(parent.process_group, child)
