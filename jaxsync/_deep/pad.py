"""Pads every array in a tree to one of a few lengths, since each new shape costs a compilation."""

import numbers
import re
import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsync._core import flatten, is_array, is_tensor, require_int
from jaxsync._deep.chunk_detach import Tree
from jaxsync._deep.target import AnyArray
from jaxsync._gpu import keeps_current_gpu


def padded_length(length: int) -> int:
    """The next of 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024 and so on.

    Examples:
        >>> [padded_length(length) for length in (4, 64, 65, 130, 200, 700)]
        [16, 64, 128, 192, 256, 768]
    """
    power = max(16, 1 << (length - 1).bit_length())
    return power * 3 // 4 if 128 < length <= power * 3 // 4 else power


@keeps_current_gpu
def deep_pad(
    tree: Tree, axis: int | Sequence[int] = 1, fill: float | Mapping[Any, float] = 0
) -> Tree:
    """Pads the end of `axis` to the next of 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024...

    Batches of many lengths then have few shapes, and so need few compilations. The model and the
    loss must ignore the padding, as they do a tokenizer's.

    Args:
        tree: JAX arrays, NumPy arrays and torch tensors, in any nesting.
        axis: One axis or several. An array is padded along those of them that it has.
        fill: The value to pad with, or a dict that gives it by key or attribute. Arrays that the
            dict does not name get 0.

    Examples:
        >>> import numpy as np
        >>> batch = {"input_ids": np.ones((2, 13), int), "labels": np.ones((2, 13), int)}
        >>> batch = deep_pad(batch, fill={"labels": -100})
        >>> batch["input_ids"][0, -5:].tolist(), batch["labels"][0, -5:].tolist()
        ([1, 1, 0, 0, 0], [1, 1, -100, -100, -100])
    """
    axes = {require_int(one, "axis") for one in (axis if isinstance(axis, Sequence) else [axis])}
    leaves, paths, structure = flatten(tree, "tree")
    fills = _by_key(fill, paths) if isinstance(fill, Mapping) else [fill] * len(paths)
    return structure.unflatten(
        _pad(leaf, path, axes, value) if is_array(leaf) else leaf
        for leaf, path, value in zip(leaves, paths, fills, strict=True)
    )


def _by_key(fill: Mapping[Hashable, float], paths: Sequence[str]) -> list[float]:
    """Each leaf gets the value of the innermost key or attribute on its path that `fill` has."""
    found = [(-1, 0.0)] * len(paths)
    for key, value in fill.items():
        step = re.compile(rf"\[{re.escape(repr(key))}\]|\.{re.escape(str(key))}(?=$|[.\[])")
        places = [(i, m.start()) for i, path in enumerate(paths) for m in step.finditer(path)]
        if not places:
            raise ValueError(
                f"`fill` names {key!r}, but the tree has no such key, only {', '.join(paths[:8])}."
            )
        for i, place in places:
            found[i] = max(found[i], (place, value), key=lambda pair: pair[0])
    return [value for _, value in found]


def _pad(array: AnyArray, path: str, axes: set[int], fill: Any) -> AnyArray:
    widths = [
        (0, padded_length(length) - length if {i, i - array.ndim} & axes else 0)
        for i, length in enumerate(array.shape)
    ]
    if not any(end for _, end in widths):
        return array
    dtype = jnp.dtype(str(array.dtype).removeprefix("torch."))
    with np.errstate(invalid="ignore"):
        is_number = isinstance(fill, numbers.Number | np.bool_)
        if not is_number or (dtype.kind in "biu" and np.array(fill).astype(dtype).item() != fill):
            raise ValueError(
                f"`{path}` is of {dtype}, so it cannot be padded with {fill!r}. Give `fill` a "
                'number for each key that needs one, as in `fill={"labels": -100}`.'
            )
    value = np.array(fill).astype(dtype)
    if is_tensor(array):
        ends = [width for pair in reversed(widths) for width in pair]
        return sys.modules["torch"].constant_pad_nd(array, ends, value.item())
    return (jnp if isinstance(array, jax.Array) else np).pad(array, widths, constant_values=value)
