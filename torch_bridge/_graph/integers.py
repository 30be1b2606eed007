"""Computes in int64 where torch does, also while JAX's own integers have 32 bits.

Weights and arguments arrive in 32 bits, and stay so while they are only moved or picked from. Any
other integer operator runs with JAX's 64-bit types on, and so does whatever reads its result. In
`table(ids[:, 0] * ids[:, 1] % 1009)`, the two columns are int32, the product and the remainder are
int64, and the lookup gets int32 again. Floats keep their width throughout.
"""

import contextlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import torch

from torch_bridge._base import jax_dtype, to_numpy
from torch_bridge._graph.graph import Args, Call, Kwargs, Source, Value, find_nested, map_nested

#: What these return is a position, or an entry of an operand. Views need no listing.
_NEVER_GROW = frozenset(
    """
    clone cat stack repeat flip roll tril triu constant_pad_nd where masked_fill fill index gather
    index_select take embedding max min amax amin maximum minimum clamp clamp_min clamp_max sort
    topk argmax argmin searchsorted bucketize one_hot nonzero_static count_nonzero remainder
    bitwise_and bitwise_or bitwise_xor bitwise_not zeros zeros_like new_zeros ones ones_like
    new_ones full full_like new_full empty empty_like scalar_tensor arange randint randint_like
    randperm multinomial overwrite _put_slice _put_reshaped _put_permuted
    """.split()  # noqa: SIM905
)
_INDEX_ARGUMENTS = ("index", "indices", "target")
INT32 = np.iinfo(np.int32)


def is_wide(x: jax.Array | np.ndarray | jax.ShapeDtypeStruct) -> bool:
    """Whether JAX would cut these integers to 32 bits."""
    return x.dtype in (np.int64, np.uint64) and not jax.enable_x64.value


def as_wide_as(*arrays: jax.Array | np.ndarray) -> contextlib.AbstractContextManager[None]:
    return jax.enable_x64(True) if any(map(is_wide, arrays)) else contextlib.nullcontext()


def wide_dtype(value: Value) -> np.dtype:
    """The dtype of a result of a call that runs with 64-bit types on."""
    with jax.enable_x64(_is_long(value)):
        return jax_dtype(value.dtype)


def as_array(constant: torch.Tensor) -> np.ndarray:
    """In 32 bits if it fits."""
    try:
        return to_numpy(constant, "A constant in the module")
    except OverflowError:
        return constant.numpy()


def narrowed(x: jax.Array) -> jax.Array:
    """In 32 bits. What does not fit becomes the nearest that does, so no index wraps into range."""
    if not is_wide(x):
        return x
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(x.dtype))
    with jax.enable_x64(True):
        return jnp.clip(x, limits.min, limits.max).astype(limits.dtype)


def with_widths(call: Call, read: Callable[[Value], jax.Array]) -> tuple[Args, Kwargs, bool]:
    """The call's arguments as arrays, and whether it has to run with 64-bit types on.

    Indices are narrowed. A lookup has a gradient, which JAX takes later, with those types off.
    """
    schema = call.op._schema.arguments if getattr(call.op, "namespace", None) == "aten" else []
    indices = {place for place, arg in enumerate(schema) if arg.name in _INDEX_ARGUMENTS}
    others = [arg for place, arg in enumerate(call.args) if place not in indices]
    arrays = {value: read(value) for value in call.inputs}
    operands = (arrays[value] for value in find_nested(Value, (others, call.kwargs)))
    is_64_bits = any(map(is_wide, operands)) or _needs_64_bits(call)

    def operand(value: Value) -> jax.Array:
        if not (is_64_bits and _is_long(value)):
            return arrays[value]
        with jax.enable_x64(True):
            return arrays[value].astype(wide_dtype(value))

    args = tuple(
        map_nested(Value, (lambda x: narrowed(arrays[x])) if place in indices else operand, arg)
        for place, arg in enumerate(call.args)
    )
    return args, map_nested(Value, operand, call.kwargs), is_64_bits


def _needs_64_bits(call: Call) -> bool:
    first = next(find_nested(Value, call.results), None)
    if jax.enable_x64.value or first is None or not any(map(_is_long, [first, *call.inputs])):
        return False
    if getattr(call.op, "is_view", False):
        return call.op is torch.ops.aten.view.dtype
    numbers = [x for kind in (int, float) for x in find_nested(kind, (call.args, call.kwargs))]
    return any(abs(x) > INT32.max for x in numbers) or (_is_long(first) and _may_grow(call))


def _is_long(value: Value) -> bool:
    return value.dtype in (torch.int64, torch.uint64)


def _may_grow(call: Call) -> bool:
    name = call.op.__name__.partition(".")[0]
    x = call.inputs[0] if call.inputs else None
    if x is not None and name in ("_to_copy", "sum", "cumsum") and x.dtype == torch.bool:
        return False
    if x is not None and name == "add" and call.args[1:] == (1,) and not call.kwargs:
        return x.sources != Source.STATE or x.shape != ()  # else it counts batches
    return name not in _NEVER_GROW
