"""`convert`, the way into the bridge."""

from collections.abc import Hashable, Iterable
from typing import cast

from flax import nnx
from torch import nn

from jaxsync.extend import keeps_current_gpu
from torch_bridge._module.builder import Builder
from torch_bridge._module.module import TorchModule


@keeps_current_gpu
def convert(
    module: nn.Module,
    *,
    axis_name: str | None = "batch",
    seed: int = 0,
    scratch: Iterable[str] = (),
) -> TorchModule:
    """An NNX module that computes what `module` does, in pure JAX, with batch norm synchronized.

    The weights are copied now. The graph is captured at the first call with each input shape and
    set of modes. `module` is not changed, and shares no memory with the result.

    Args:
        module: Any torch module whose control flow does not depend on the values in tensors.
        axis_name: The mapped axis over which batch statistics and losses are reduced. With None,
            each device keeps to its own rows.
        seed: Seeds dropout and other random operators.
        scratch: Names of attributes that `forward` assigns and no one needs afterwards, such as
            attention maps saved for plotting. These assignments are dropped, not refused.

    Returns:
        A tree of `TorchModule`s with the source's names and shapes, channels first. Each parameter
        is an `nnx.Param` unless it is frozen. Without x64, 64-bit values are held in 32 bits.

    Raises:
        CaptureError: At a call, not here, if `forward` branches on a tensor's values or keeps
            state in Python. `verify` tries a call, and compares it with PyTorch.

    Examples:
        >>> import torch
        >>> model = convert(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)))
        >>> model(torch.ones(4, 3)).shape, int(model[1].num_batches_tracked[...])
        ((4, 2), 1)
    """
    if not issubclass(type(module), nn.Module):
        raise TypeError(f"`convert` takes a `torch.nn.Module`, but got {_describe(module)}.")
    if isinstance(scratch, str):
        raise TypeError(f"`scratch` takes a list of names. Write `scratch=[{scratch!r}]`.")
    if not isinstance(axis_name, Hashable):
        raise TypeError(f"`axis_name` must be a name or None, but is {axis_name!r}.")
    builder = Builder([module], TorchModule.make, axis_name, frozenset(scratch), {}, seed)
    return cast(TorchModule, builder.roots[0])


def _describe(value: object) -> str:
    if isinstance(value, type):
        return f"the class {value.__name__}. Create an instance of it first"
    if isinstance(value, nnx.Module):
        return "a Flax module. Use `jaxsync.convert_model` for those"
    return f"a {type(value).__name__}"
