"""Computes in a narrower dtype, while weights and statistics keep theirs."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import flax.linen as nn
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxsync._core import bridge, is_converted, warn_user
from jaxsync._model.nodes import put, walk


def check_compute_dtype(dtype: DTypeLike | None) -> None:
    if dtype is not None and str(dtype) != "torch.bfloat16" and jnp.dtype(dtype) != jnp.bfloat16:
        raise ValueError(
            f"`compute_dtype` must be `jnp.bfloat16` or None, but is {dtype!r}. float16 would need "
            "loss scaling, which bfloat16 does without."
        )


@contextlib.contextmanager
def computing_in_bfloat16(model: nnx.Module) -> Iterator[None]:
    """Sets `dtype` on the Flax layers that have none, and turns on autocast for torch's."""
    nodes = [node for _, node in walk(model)]
    layers = list(filter(_lacks_dtype, nodes))
    for layer in layers:
        put(layer, "dtype", jnp.bfloat16)
    has_torch = any(map(is_converted, nodes))
    autocast = bridge().autocast(jnp.bfloat16) if has_torch else contextlib.nullcontext()
    seen = list(nodes)
    with autocast, nn.intercept_methods(functools.partial(_set_linen_dtype, seen)):
        yield
    if not (has_torch or any(vars(node).get("dtype") == jnp.bfloat16 for node in seen)):
        warn_user(
            "`compute_dtype` has no effect, since no layer of this model leaves its `dtype` open. "
            "Build the layers with `dtype=None` or `dtype=jnp.bfloat16`."
        )
    for layer in layers:
        put(layer, "dtype", None)


def _set_linen_dtype(
    seen: list[object],
    call: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    context: nn.module.InterceptorContext,
) -> object:
    # Linen makes its layers anew in each `apply`, so this never touches one that the user holds.
    if _lacks_dtype(context.module):
        object.__setattr__(context.module, "dtype", jnp.bfloat16)
    seen.append(context.module)
    return call(*args, **kwargs)


def _lacks_dtype(layer: object) -> bool:
    return "param_dtype" in vars(layer) and vars(layer).get("dtype", 0) is None
