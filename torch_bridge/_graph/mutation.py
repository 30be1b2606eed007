"""Pure counterparts of in-place operators, and of writes through views."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax
from torch._ops import OpOverload

from torch_bridge._graph.graph import Args, Call, Kwargs, Value

_RESHAPES = {"view", "alias", "detach", "squeeze", "unsqueeze", "expand", "_reshape_alias"}


def bind(op: OpOverload, args: Args, kwargs: Kwargs) -> Kwargs:
    """All of an operator's arguments by name, defaults included."""
    schema = op._schema.arguments
    defaults = {arg.name: arg.default_value for arg in schema}
    return defaults | {arg.name: x for arg, x in zip(schema, args, strict=False)} | kwargs


@functools.cache
def written_arguments(op: OpOverload) -> list[str]:
    return [arg.name for arg in op._schema.arguments if arg.alias_info and arg.alias_info.is_write]


@functools.cache
def pure_variant(op: OpOverload) -> Any:
    """The operator that returns what `op` writes, such as `add` for `add_` and `add.out`."""
    name = op.overloadpacket.__name__
    name = name.replace("__i", "__", 1) if name.endswith("__") else name.removesuffix("_")

    def signature(overload: OpOverload) -> list[str]:
        arguments = (arg for arg in overload._schema.arguments if not arg.is_out)
        return [str(arg.type) for arg in arguments if arg.name not in _FACTORY_OPTIONS]

    for candidate in (name, f"{name}_functional"):
        packet = getattr(getattr(torch.ops, op.namespace), candidate, None)
        for overload in [getattr(packet, key) for key in packet.overloads()] if packet else []:
            if not overload._schema.is_mutable and signature(overload) == signature(op):
                return overload
    return None


def with_defaults_for(
    pure: OpOverload, op: OpOverload, args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs]:
    """Torch drops arguments that equal their defaults in `op`, which `pure` may not share."""
    own = [arg for arg in op._schema.arguments if not arg.is_out]
    positional = [arg for arg in own if not arg.kwarg_only]
    theirs = [arg for arg in pure._schema.arguments if not arg.kwarg_only]
    count = max(
        (
            position + 1
            for position, (a, b) in enumerate(zip(positional, theirs, strict=False))
            if a.has_default_value()
            and not (b.has_default_value() and a.default_value == b.default_value)
        ),
        default=0,
    )
    return (*args, *(arg.default_value for arg in positional[len(args) : count])), kwargs


_FACTORY_OPTIONS = {"dtype", "layout", "device", "pin_memory"}


def overwrite(old: jax.Array, new: jax.Array) -> jax.Array:
    """A write under `no_grad`: it has the value of `new`, and passes its gradient to `old`."""
    return _overwrite(old, new) if jnp.issubdtype(new.dtype, jnp.inexact) else new


_overwrite = jax.custom_jvp(lambda old, new: new)
_overwrite.defjvp(lambda primals, tangents: (_overwrite(*primals), tangents[0]))


def cast(x: jax.Array) -> jax.Array:
    """A cast. It needs no body, since every result is cast to the dtype recorded for it."""
    return x


def inverse_of(view: Call, index: int) -> tuple[Callable[..., jax.Array], Args] | None:
    """A JAX function `(parent, new, *options)` that writes `new` where a view looks, and options.

    `index` tells which result of the operator the view is.
    """
    name = view.op.overloadpacket.__name__
    given = bind(view.op, view.args, view.kwargs)
    parent: Value = view.args[0]
    if name in _RESHAPES:
        result = view.results
        same_size = torch.Size(result.shape).numel() == torch.Size(parent.shape).numel()
        return (_put_reshaped, ()) if same_size and result.dtype == parent.dtype else None
    rank = len(parent.shape)
    if name in ("permute", "t", "transpose"):
        order = list(range(rank))
        if name == "permute":
            order = [dim % rank for dim in given["dims"]]
        elif rank > 1:
            first, second = given.get("dim0", 0), given.get("dim1", 1)
            order[first], order[second] = order[second], order[first]
        return _put_permuted, (tuple(order.index(dim) for dim in range(rank)),)
    if name == "diagonal":
        return _put_diagonal, (given["offset"], given["dim1"], given["dim2"])
    if name in ("view_as_real", "view_as_complex"):
        return _put_complex, ()
    if name == "slice":
        span = given["start"], given["end"], given["step"]
    elif name in ("select", "unbind"):
        start = given.get("index", index) % parent.shape[given["dim"]]
        span = start, start + 1, 1
    elif name in ("split", "split_with_sizes"):
        sizes = [piece.shape[given["dim"]] for piece in view.results]
        span = sum(sizes[:index]), sum(sizes[: index + 1]), 1
    else:
        return None
    return _put_slice, (given["dim"] % rank, *slice(*span).indices(parent.shape[given["dim"]]))


def _put_reshaped(parent: jax.Array, new: jax.Array) -> jax.Array:
    return new.reshape(parent.shape)


def _put_permuted(parent: jax.Array, new: jax.Array, order: tuple[int, ...]) -> jax.Array:
    return new.transpose(order)


def _put_complex(parent: jax.Array, new: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(parent):
        return lax.complex(new[..., 0], new[..., 1])
    return jnp.stack([new.real, new.imag], -1)


def _put_diagonal(parent: jax.Array, new: jax.Array, offset: int, *dims: int) -> jax.Array:
    steps = jnp.arange(new.shape[-1])
    moved = jnp.moveaxis(parent, dims, (-2, -1))
    moved = moved.at[..., steps + max(-offset, 0), steps + max(offset, 0)].set(new)
    return jnp.moveaxis(moved, (-2, -1), dims)


def _put_slice(
    parent: jax.Array, new: jax.Array, dim: int, start: int, stop: int, step: int
) -> jax.Array:
    if new.ndim < parent.ndim:
        new = jnp.expand_dims(new, dim)
    if new.shape == parent.shape:
        return new
    if step == 1:
        return lax.dynamic_update_slice_in_dim(parent, new, start, dim)
    return parent.at[(slice(None),) * dim + (slice(start, stop, step),)].set(new)
