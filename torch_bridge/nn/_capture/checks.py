"""The dtypes and shapes that torch's kernels refuse, and that capture would let through."""

from collections.abc import Hashable
from typing import Any

import torch

from torch_bridge._graph import find_nested, map_nested

_accepted_dtypes: set[Hashable] = set()


def check_dtypes(op: torch._ops.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Meta kernels accept mixed dtypes that real ones reject, so a real one is tried, on zeros."""
    dtypes = tuple(x.dtype for x in find_nested(torch.Tensor, (args, kwargs)))
    if len(set(dtypes)) < 2 or (op, dtypes) in _accepted_dtypes or op.namespace != "aten":
        return
    if {torch.Tag.pointwise, torch.Tag.nondeterministic_seeded} & set(op.tags):
        return
    zeros = map_nested(torch.Tensor, lambda x: torch.zeros(x.shape, dtype=x.dtype), (args, kwargs))
    try:
        op(*zeros[0], **zeros[1])
    except (RuntimeError, IndexError, ValueError) as error:
        if "type" in str(error).lower():  # anything else may be the fault of the zeros
            raise
    _accepted_dtypes.add((op, dtypes))


def check_batch_norm(x: torch.Tensor, *vectors: torch.Tensor | None) -> None:
    dtypes = {x.dtype, torch.float32} if x.dtype.itemsize == 2 else {x.dtype}
    if any(v is not None and (v.shape != x.shape[1:2] or v.dtype not in dtypes) for v in vectors):
        raise ValueError("Batch norm's input does not have the layer's channels and dtype.")
