"""What the router needs to know about a module's tree: its parts, weights and buffers."""

import contextlib
import itertools
from collections.abc import Iterator

import torch
from torch import nn

from torch_bridge.nn._capture import is_bystander
from torch_bridge.nn._part import is_in_backward

#: Larger buffers, such as memory banks, are not copied at each call in case it fails.
MAX_RESTORED_BYTES = 64 << 20


def routable_submodules(
    module: nn.Module, prefix: str, paths: dict[int, str]
) -> Iterator[nn.Module]:
    """Those that this wrapper may run in JAX. Each is entered in `paths`."""
    for name, child in module._modules.items():
        if child is None or id(child) in paths or runs_itself(child) or is_bystander(child):
            continue
        paths[id(child)] = prefix + name
        yield child
        yield from routable_submodules(child, f"{prefix}{name}.", paths)


def runs_itself(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or is_wrapper(module)


def is_wrapper(module: nn.Module) -> bool:
    """Whether it is one of ours."""
    is_torchs = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return is_torchs and hasattr(type(module), "_router")


def holds_weights_itself(module: nn.Module) -> bool:
    """Whether it has weights that no submodule can take to JAX."""
    tables = nn.ParameterList, nn.ParameterDict, torch.jit.ScriptModule
    children = [child for child in module.children() if has_weights(child)]
    has_parameters = any(x is not None for x in module._parameters.values())
    return has_parameters or not children or any(isinstance(x, tables) for x in children)


def has_weights(module: nn.Module) -> bool:
    tensors = itertools.chain(module.parameters(), module.buffers())
    # Weight norm and the like leave the weight as a plain attribute.
    return any(True for _ in tensors) or torch.is_tensor(vars(module).get("weight"))


@contextlib.contextmanager
def buffers_restored_on_error(module: nn.Module) -> Iterator[None]:
    """Batch norm's statistics have moved by the time that a later layer rejects its input."""
    if is_in_backward():  # a checkpoint ends its recomputation with an exception
        yield
        return
    saved = [
        (owner, name, buffer, buffer.detach().clone())
        for owner in module.modules()
        for name, buffer in owner._buffers.items()
        if type(buffer) is torch.Tensor
        and buffer.layout == torch.strided
        and buffer.nbytes <= MAX_RESTORED_BYTES
    ]
    try:
        yield
    except BaseException:
        for owner, name, buffer, values in saved:
            owner._buffers[name] = buffer
            if buffer.shape != values.shape:
                buffer.data = values
            elif not (buffer.is_meta or torch.equal(buffer, values)):
                buffer.data.copy_(values)
        raise
