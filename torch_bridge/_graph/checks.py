"""The errors that torch's kernels raise for a value, and that a compiled program would not.

Given an index out of range, XLA reads NaN or drops the write. So each such operator adds a `Range`
to the graph, and the program reports the first value that is outside its range.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch

from jaxsync.extend import Check, Checked
from torch_bridge._base import CallSite, OutOfRangeError
from torch_bridge._graph.constants import evaluate
from torch_bridge._graph.graph import Kwargs, Source, Value
from torch_bridge._graph.integers import INT32, as_wide_as

_ALONG_DIM = {
    *("gather", "scatter", "scatter_add", "scatter_reduce"),
    *("index_select", "index_add", "index_copy", "index_reduce", "index_fill"),
}
_EMBEDDINGS = {"embedding", "_embedding_bag", "_embedding_bag_forward_only"}
_CLASS_LOSSES = {"cross_entropy_loss", "nll_loss", "nll_loss2d", "nll_loss_nd", "multi_margin_loss"}
DIVISIONS = {"floor_divide", "remainder", "fmod", "div"}
CHECKED = {
    *(*_ALONG_DIM, *_EMBEDDINGS, *_CLASS_LOSSES, *DIVISIONS, "index", "index_put", "take", "put"),
    *("one_hot", "binary_cross_entropy", "_assert_async", "_is_all_true"),
    *("_linalg_check_errors", "_ctc_loss"),
}


class Range(NamedTuple):
    """The entries of `x` must lie between `low` and `high`, or be `ignored`."""

    x: Value
    low: int
    high: int
    message: str
    error: type[Exception] = OutOfRangeError
    ignored: int | None = None
    #: Turns the test round: this is the range that they must avoid.
    is_forbidden: bool = False
    place: CallSite | None = None
    #: Whether torch's CUDA kernel ends with an assertion there, and the host reads nothing.
    is_asserted: bool = True

    def is_broken_by(self, x: Any) -> Any:
        """Entry by entry, for a JAX array or a tensor."""
        is_inside = (x >= self.low) & (x <= self.high)
        is_inside = is_inside if self.ignored is None else is_inside | (x == self.ignored)
        return is_inside if self.is_forbidden else ~is_inside

    def may_fail(self) -> bool:
        """Not if it holds for a constant. A custom backward pass has no way to report one."""
        if not isinstance(self.x, Value) or self.x.sources & Source.COTANGENT:
            return False
        known = None if self.x.sources else evaluate(self.x)
        return known is None or bool(self.is_broken_by(known.double()).any())


def check(allowed: Range, x: jax.Array) -> Checked:
    """One maximum finds both whether any entry is at fault, and such an entry."""
    with as_wide_as(x):
        is_integer = jnp.issubdtype(x.dtype, jnp.integer)
        x = x.astype(jnp.promote_types(x.dtype, jnp.int32)) if is_integer else x
        values = x if is_integer else jnp.zeros(x.shape, jnp.int32)
        none = jnp.iinfo(values.dtype).min
        worst = jnp.max(values.clip(none + 1), where=allowed.is_broken_by(x), initial=none)
        numbers = worst != none, worst, worst >> 31 >> 1, min(allowed.high + 1, INT32.max)
        failure = jnp.stack([jnp.asarray(number).astype(jnp.int32) for number in numbers])
    message = f"{allowed.message}, in {allowed.place}." if allowed.place else allowed.message
    return Checked((Check(allowed.error, message),), failure)


def ranges_of(name: str, given: Kwargs) -> Iterator[Range]:
    """What the kernel of `aten.<name>` checks, given its arguments by name."""
    x: Any = given.get("self", given.get("weight"))
    if name in _ALONG_DIM:
        yield index_range(given["index"], x, given["dim"], may_be_negative=name == "index_fill")
    elif name in ("index", "index_put"):
        dim = 0
        for index in given["indices"]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask and dim < len(x.shape):
                yield index_range(index, x, dim, may_be_negative=True)
            dim += len(index.shape) if is_mask else 1
    elif name in ("take", "put"):
        size = math.prod(x.shape)
        message = "out of range: tried to access index {value} on a tensor of {size} elements"
        yield Range(given["index"], -size, size - 1, message)
    elif name in _EMBEDDINGS:
        message = "index out of range in self: {value} is no row of a table of {size}"
        yield Range(given["indices"], 0, x.shape[0] - 1, message)
    elif name == "one_hot" and given["num_classes"] > 0:
        message = "Class values must be between 0 and num_classes, which is {size}, but got {value}"
        yield Range(x, 0, given["num_classes"] - 1, message)
    elif name in _CLASS_LOSSES and _is_integer(given["target"]):
        message = "Target {value} is out of bounds. There are {size} classes"
        last = x.shape[:2][-1] - 1
        yield Range(given["target"], 0, last, message, ignored=given.get("ignore_index"))
    elif name == "_ctc_loss":
        message = "input_lengths holds {value}, which is more than the input has"
        yield Range(
            given["input_lengths"], 0, given["log_probs"].shape[0], message, is_asserted=False
        )
    elif name == "binary_cross_entropy":
        for key, title in (("self", "input"), ("target", "target")):
            message = f"all elements of {title} should be between 0 and 1"
            yield Range(given[key], 0, 1, message, RuntimeError)
    elif name in ("_assert_async", "_is_all_true"):
        message = given.get("assert_msg") or "A condition that torch checks is false"
        is_asserted = name == "_assert_async"
        yield Range(x, 0, 0, message, RuntimeError, is_forbidden=True, is_asserted=is_asserted)
    elif name == "_linalg_check_errors":
        message = f"{given['api_name']}: the input is singular, or not positive-definite"
        yield Range(given["info"], 0, 0, message, torch.linalg.LinAlgError, is_asserted=False)
    elif name in DIVISIONS and given.get("rounding_mode", name != "div") and _are_integers(given):
        other, message = given["other"], "ZeroDivisionError"
        yield Range(other, 0, 0, message, RuntimeError, is_forbidden=True, is_asserted=False)


def index_range(index: Value, x: Value, dim: int, may_be_negative: bool) -> Range:
    size = x.shape[dim % len(x.shape)] if x.shape else 1
    message = f"index {{value}} is out of bounds for dimension {dim} with size {{size}}"
    return Range(index, -size if may_be_negative else 0, size - 1, message)


def fits_32_bits(output: Value) -> Range:
    message = (
        "A result or a buffer of torch code holds the int64 value {value}, and JAX would get it in "
        '32 bits. Turn on 64-bit types with `jax.config.update("jax_enable_x64", True)`.'
    )
    return Range(output, INT32.min, INT32.max, message, OverflowError)


def _are_integers(given: Kwargs) -> bool:
    return _is_integer(given["self"]) and _is_integer(given["other"])


def _is_integer(x: object) -> bool:
    if isinstance(x, Value):
        return not (x.dtype.is_floating_point or x.dtype.is_complex)
    return isinstance(x, int)
