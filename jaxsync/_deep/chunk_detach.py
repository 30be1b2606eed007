"""Detaches and chunks every array in a tree."""

from itertools import accumulate
from typing import TypeVar

import jax
import numpy as np

from jaxsync._core import chunk_sizes, flatten, is_array, is_tensor, require_int
from jaxsync._deep.target import AnyArray
from jaxsync._gpu import keeps_current_gpu

Tree = TypeVar("Tree")


def deep_detach(input: Tree) -> Tree:
    """Returns the tree with no gradient flowing through its arrays. Modules are left as they are.

    Examples:
        >>> import jax
        >>> float(jax.grad(lambda x: x * deep_detach({"x": x})["x"])(3.0))
        3.0
    """
    flat = flatten(input)
    return flat.structure.unflatten(map(_detach, flat.leaves))


def _detach(leaf: AnyArray) -> object:
    if isinstance(leaf, jax.Array):
        return jax.lax.stop_gradient(leaf)
    return leaf.detach() if is_tensor(leaf) else leaf


@keeps_current_gpu
def deep_chunk(input: Tree, chunks: int, dim: int = 0) -> list[Tree]:
    """Cuts each array along `dim`, and returns exactly `chunks` trees with no row lost.

    Sizes are those of `torch.chunk` where it gives `chunks` pieces. Otherwise they differ by at
    most one, larger first. Modules, 0-d arrays and other leaves are shared by all the trees.

    Examples:
        >>> import numpy as np
        >>> [part["x"].tolist() for part in deep_chunk({"x": np.arange(5)}, 4)]
        [[0, 1], [2], [3], [4]]
    """
    chunks, dim = require_int(chunks, "chunks", least=1), require_int(dim, "dim")
    flat = flatten(input)
    pieces = [
        _chunk(leaf, path, chunks, dim) for leaf, path in zip(flat.leaves, flat.paths, strict=True)
    ]
    return [flat.structure.unflatten(leaf[i] for leaf in pieces) for i in range(chunks)]


def _chunk(leaf: AnyArray, path: str, chunks: int, dim: int) -> list[AnyArray]:
    # Arrays of strings have rows too, such as the file names of a batch.
    if not (is_array(leaf) or isinstance(leaf, np.ndarray)) or leaf.ndim == 0:
        return [leaf] * chunks
    if not -leaf.ndim <= dim < leaf.ndim:
        raise ValueError(
            f"`{path}` has shape {tuple(leaf.shape)}, so it cannot be chunked along dim={dim}. "
            "Choose a dim that every array has, or leave this one out."
        )
    sizes = chunk_sizes(leaf.shape[dim], chunks)
    if is_tensor(leaf):
        return list(leaf.split(sizes, dim))
    if isinstance(leaf, jax.Array):
        return list(jax.lax.split(leaf, sizes, dim % leaf.ndim))
    return np.split(leaf, list(accumulate(sizes[:-1])), dim)
