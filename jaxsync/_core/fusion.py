"""Steers how XLA on CPU cuts a program into kernels."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.typing import ArrayLike

T = TypeVar("T")


def unfused(f: Callable[..., T], *arrays: ArrayLike) -> T:
    """Return `f(*arrays)`, and keep XLA from fusing `f` with its neighbours.

    XLA loops over a fusion's result, so a reshape fused after a copy puts a division into the
    innermost loop and ends its vectorization. `lax.optimization_barrier` does not prevent that on
    CPU, where it is dropped before fusion.
    """
    return set_xla_metadata(jax.jit(f)(*arrays), inlineable="false")
