"""The errors that torch's kernels raise, and that neither capture nor a compiled program would.

Given an index out of range, XLA clamps it or returns NaN. So the program also computes a flag for
each such operator, and a call that sets one is run again in torch, for torch's own error.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import torch

from torch_bridge._graph import find_nested, map_nested

#: A JAX function that is true where torch would raise, and its arguments.
Check = tuple[Callable[..., jax.Array], tuple[object, ...]]

_ALONG_DIM = {
    *("gather", "scatter", "scatter_add", "scatter_reduce"),
    *("index_select", "index_add", "index_copy", "index_reduce"),
}
_CLASS_LOSSES = {"cross_entropy_loss", "nll_loss", "nll_loss2d", "nll_loss_nd", "multi_margin_loss"}
_DIVISIONS = {"floor_divide", "remainder", "fmod", "div"}
CHECKED = {
    *(*_ALONG_DIM, *_CLASS_LOSSES, *_DIVISIONS, "index", "index_put", "index_fill", "take", "put"),
    *("embedding", "_embedding_bag", "_embedding_bag_forward_only", "one_hot"),
    *("binary_cross_entropy", "_assert_async", "_is_all_true", "_linalg_check_errors", "_ctc_loss"),
}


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


def checks_of(name: str, given: dict[str, Any]) -> Iterator[Check]:
    """The checks of the operator `aten.<name>`, given its arguments by name."""
    x = given.get("self")
    if name in _ALONG_DIM or name == "index_fill":
        size = x.size(given["dim"]) if x is not None and x.dim() else 1
        yield is_outside, (given["index"], -size if name == "index_fill" else 0, size - 1)
    elif name in ("take", "put"):
        size = given["self"].numel()
        yield is_outside, (given["index"], -size, size - 1)
    elif name in ("index", "index_put"):
        yield from _index_checks(given["self"], given["indices"])
    elif "embedding" in name:
        yield is_outside, (given["indices"], 0, len(given["weight"]) - 1)
    elif name == "one_hot" and given["num_classes"] > 0:
        yield is_outside, (x, 0, given["num_classes"] - 1)
    elif name in _CLASS_LOSSES and not given["target"].is_floating_point():
        classes = given["self"].shape[:2][-1]
        yield is_outside, (given["target"], 0, classes - 1, given.get("ignore_index"))
    elif name == "binary_cross_entropy":
        yield from ((is_outside, (given[key], 0, 1)) for key in ("self", "target"))
    elif name in ("_assert_async", "_is_all_true"):
        yield has_zero, (x,)
    elif name == "_linalg_check_errors":
        yield is_outside, (given["info"], 0, 0)
    elif name == "_ctc_loss":
        yield is_outside, (given["input_lengths"], 0, len(given["log_probs"]))
    elif name in _DIVISIONS and (name != "div" or given.get("rounding_mode")) and _is_integer(x):
        yield from [(has_zero, (given["other"],))] if _is_integer(given["other"]) else []


def _index_checks(x: torch.Tensor, indices: list[torch.Tensor | None]) -> Iterator[Check]:
    axis = 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask and axis < x.dim():
            yield is_outside, (index, -x.shape[axis], x.shape[axis] - 1)
        axis += index.dim() if index is not None and is_mask else 1


def _is_integer(x: object) -> bool:
    if isinstance(x, torch.Tensor):
        return not (x.is_floating_point() or x.is_complex())
    return isinstance(x, int)


def is_outside(x: jax.Array, low: int, high: int, ignored: int | None = None) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.integer):
        x = x.astype(int)  # the bounds may not fit a narrower type
    is_inside = (x >= low) & (x <= high)
    return jnp.any(~(is_inside if ignored is None else is_inside | (x == ignored)))


def has_zero(x: jax.Array) -> jax.Array:
    return jnp.any(x == 0)
