"""The dtypes and shapes that torch's kernels refuse, and that capture would let through."""

import re
from collections.abc import Hashable
from typing import Any

import torch

from torch_bridge._base import CaptureError
from torch_bridge._graph import Args, Kwargs, Traced, find_nested, map_nested

_accepted: set[Hashable] = set()


def on_zeros(op: torch._ops.OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """What the real kernel makes of zeros that are laid out as these tensors are."""
    args, kwargs = map_nested(
        Traced, lambda x: torch.zeros_like(x.meta, device=x.device), (args, kwargs)
    )
    return op(*args, **kwargs)


def check_operands(op: torch._ops.OpOverload, args: Args, kwargs: Kwargs) -> None:
    """Meta kernels take mixed dtypes and devices that real ones reject, so a real one is tried."""
    tensors = list(find_nested(torch.Tensor, (args, kwargs)))
    mixes_dtypes = len({x.dtype for x in tensors}) > 1 and torch.Tag.pointwise not in op.tags
    if not (mixes_dtypes or len({x.device for x in tensors}) > 1) or op.namespace != "aten":
        return
    key = op, *((x.dtype, x.device, x.dim() > 0) for x in tensors)
    if key in _accepted or torch.Tag.nondeterministic_seeded in op.tags:
        return
    try:
        on_zeros(op, args, kwargs)
    except (RuntimeError, IndexError, ValueError) as error:
        if re.search("type|device", str(error), re.I):  # any other may be the fault of the zeros
            raise
    _accepted.add(key)


def check_batch_norm(x: torch.Tensor, *vectors: torch.Tensor | None) -> None:
    dtypes = {x.dtype, torch.float32} if x.dtype.itemsize == 2 else {x.dtype}
    if any(v is not None and (v.shape != x.shape[1:2] or v.dtype not in dtypes) for v in vectors):
        raise CaptureError("Batch norm's input does not have the layer's channels and dtype.")
