"""Scaled dot-product attention, which keeps no scores of a long sequence for the backward pass.

It goes through cuDNN's fused kernel where that applies, and else through XLA's form of
`jax.nn.dot_product_attention`. What that form lacks is written out: dropout, a float64 softmax,
values of another width than the keys, and float16 on a CPU.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsync.extend import row_wise
from torch_bridge._base import current_op, default_platform, register_op
from torch_bridge.ops.activations import softmax_or_zeros
from torch_bridge.ops.matmul import wide_product
from torch_bridge.ops.random import DropoutBits

#: From this many scores for each head, queries are taken a block at a time.
_LONG = 512 * 512
_BLOCK = 128


class _Operands(NamedTuple):
    """Shaped `(batch, heads, length, width)`. Keys and values may have fewer heads."""

    query: Array
    key: Array
    value: Array
    #: Booleans that allow a pair, or numbers to add to its score.
    mask: Array | None
    #: The `rows` and `columns` of `DropoutBits`, if there is dropout.
    bits: tuple[Array, Array] | None = None


class _Options(NamedTuple):
    scale: float
    is_causal: bool
    dropout: float = 0.0


_Attend = Callable[[_Operands, _Options], Array]


@register_op("aten.scaled_dot_product_attention")
def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    scale = _scale(query, scale)
    arrays = [_with_rank(x, max(query.ndim, key.ndim, value.ndim, 4)) for x in (query, key, value)]
    batch = jnp.broadcast_shapes(*(x.shape[:-3] for x in arrays))
    heads = arrays[0].shape[-3] if enable_gqa else max(x.shape[-3] for x in arrays)
    shape = (*batch, heads, query.shape[-2], value.shape[-1])
    shape = shape[len(shape) - max(query.ndim, key.ndim, value.ndim) :]
    if not (math.prod(shape) and key.shape[-2]):
        return jnp.zeros(shape, query.dtype)
    key_heads = math.lcm(arrays[1].shape[-3], arrays[2].shape[-3])
    query, key, value = (
        _with_one_batch_axis(_with_heads(x, count), batch)
        for x, count in zip(arrays, (heads, key_heads, key_heads), strict=True)
    )
    if attn_mask is not None:
        attn_mask = _with_rank(attn_mask, len(batch) + 3)
        attn_mask = _with_one_batch_axis(attn_mask, batch) if len(batch) > 1 else attn_mask
    bits = DropoutBits.draw(dropout_p, (*query.shape[:3], key.shape[2]))[1:] if dropout_p else None
    operands = _Operands(query, key, value, attn_mask, bits)
    attend = _fused if _suits_cudnn(operands) else _portable
    return attend(operands, _Options(scale, is_causal, dropout_p)).reshape(shape)


def seeded_attention(seed: Array, *args: Any, **kwargs: Any) -> Array:
    """Attention whose dropout follows from `seed`, which torch draws in place of a whole mask."""
    keys = iter(jax.random.split(jax.random.key(seed)))
    token = current_op.set(dataclasses.replace(current_op.get(), next_key=keys.__next__))
    try:
        return scaled_dot_product_attention(*args, **kwargs)
    finally:
        current_op.reset(token)


@register_op("aten._scaled_dot_product_flash_attention_for_cpu")
def attention_with_logsumexp(
    query: Array,
    key: Array,
    value: Array,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Array | None = None,
    scale: float | None = None,
) -> tuple[Array, Array]:
    result = scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=True
    )
    operands = _Operands(query, key, value, attn_mask)
    operands = _with_causal_mask(operands, 0) if is_causal else operands
    total = jax.nn.logsumexp(lax.stop_gradient(_scores(operands, _scale(query, scale))), -1)
    return result, jnp.where(total == -jnp.inf, 0, total)


def _scale(query: Array, scale: float | None) -> float:
    return 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale


def _with_rank(x: Array, rank: int) -> Array:
    return jnp.expand_dims(x, range(rank - x.ndim))


def _with_heads(x: Array, heads: int) -> Array:
    return x if x.shape[-3] == heads else jnp.repeat(x, heads // x.shape[-3], -3)


def _with_one_batch_axis(x: Array, batch: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(x, (*batch, *x.shape[-3:])).reshape(math.prod(batch), *x.shape[-3:])


def _portable(operands: _Operands, options: _Options) -> Array:
    """Runs on any platform."""
    return _in_blocks(_attend, operands, options)


def _in_blocks(attend: _Attend, operands: _Operands, options: _Options) -> Array:
    """Takes a long sequence's queries in turn. The backward pass computes their scores again."""
    query, key, _, mask, bits = operands
    length = query.shape[2]
    if length * key.shape[2] < _LONG:
        return attend(operands, options)
    count = math.ceil(length / _BLOCK)
    size = math.ceil(length / count)

    @jax.checkpoint
    def attend_block(number: Array) -> Array:
        start = jnp.minimum(number * size, length - size)  # the last overlaps the one before

        def rows(x: Array) -> Array:
            return x if x.shape[2] == 1 else lax.dynamic_slice_in_dim(x, start, size, 2)

        own_query, own_mask, own_bits = jax.tree.map(rows, (query, mask, bits))
        block = operands._replace(query=own_query, mask=own_mask, bits=own_bits)
        block = _with_causal_mask(block, start) if options.is_causal else block
        return attend(block, options._replace(is_causal=False))

    blocks = jnp.moveaxis(lax.map(attend_block, jnp.arange(count)), 0, 2)
    joined = lax.collapse(blocks, 2, 4)
    last, overlap = (count - 1) * size, count * size - length
    if not overlap:
        return joined
    return jnp.concatenate([joined[:, :, :last], joined[:, :, last + overlap :]], 2)


def _attend(operands: _Operands, options: _Options) -> Array:
    query, key, value, *_ = operands
    written_out = functools.partial(_written_out, options=options)
    through_jax = functools.partial(_through_jax, options=options)
    dtypes = (jnp.float32, jnp.bfloat16, *([] if default_platform() == "cpu" else [jnp.float16]))
    if options.dropout or query.dtype not in dtypes or key.shape != value.shape:
        return written_out(operands)
    if query.dtype == jnp.float32:
        return through_jax(operands)
    # JAX's own backward pass would multiply operands in float32.
    return _differentiated_as(written_out, through_jax)(operands)


def _differentiated_as(model: Callable[..., object], function: Callable[..., object]) -> Callable:
    """`function`, with the derivatives of `model`, which computes the same."""
    result = jax.custom_jvp(function)
    result.defjvp(functools.partial(jax.jvp, model))
    return result


def _written_out(operands: _Operands, options: _Options) -> Array:
    query, _, value, _, bits = operands
    operands = _with_causal_mask(operands, 0) if options.is_causal else operands
    weights = softmax_or_zeros(_scores(operands, options.scale), -1)
    weights = DropoutBits(options.dropout, *bits).apply(weights) if bits else weights
    return jnp.matmul(weights.astype(value.dtype), _with_heads(value, query.shape[1]))


def _scores(operands: _Operands, scale: float) -> Array:
    query, key, _, mask, _ = operands
    scores = wide_product(jnp.matmul, query, _with_heads(key, query.shape[-3]).mT) * scale
    if mask is None:
        return scores
    return scores + (jnp.where(mask, 0, -jnp.inf) if mask.dtype == bool else mask)


def _with_causal_mask(operands: _Operands, start: int | Array) -> _Operands:
    """`start` is the position of the first query."""
    query, key, _, mask, _ = operands
    allowed = start + jnp.arange(query.shape[-2])[:, None] >= jnp.arange(key.shape[-2])
    return operands._replace(mask=_restricted(mask, _with_rank(allowed, 4)))


def _restricted(mask: Array | None, allowed: Array) -> Array:
    if mask is None:
        return allowed
    return mask & allowed if mask.dtype == bool else jnp.where(allowed, mask, -jnp.inf)


def _through_jax(operands: _Operands, options: _Options, kernel: str = "xla") -> Array:
    scale, is_causal, _ = options
    if is_causal and operands.mask is not None:
        operands, is_causal = _with_causal_mask(operands, 0), False
    query, key, value, mask, _ = operands
    length = query.shape[2]
    keywords: dict = {"scale": scale, "is_causal": is_causal, "implementation": kernel}
    if mask is not None:
        # A query that may see no key gives zeros in torch, and an average or NaN in JAX.
        is_blind = ~(mask if mask.dtype == bool else mask != -jnp.inf).any(-1, keepdims=True)
        mask = mask | is_blind if mask.dtype == bool else jnp.where(is_blind, 0, mask)
        if kernel == "cudnn":
            mask = jnp.broadcast_to(mask, (*mask.shape[:2], length, key.shape[2]))
            # With a mask it takes even lengths only. No query sees the key that is added.
            query, key, value, mask = map(_of_even_length, (query, key, value, mask))
            hidden = False if mask.dtype == bool else -jnp.inf
            mask = jnp.pad(mask, [(0, 0)] * 3 + [(0, mask.shape[3] % 2)], constant_values=hidden)
            mask = mask if mask.dtype == bool else mask.astype(query.dtype)
        keywords["mask" if mask.dtype == bool else "bias"] = mask
    arrays = (x.swapaxes(1, 2) for x in (query, key, value))
    result = jax.nn.dot_product_attention(*arrays, **keywords).swapaxes(1, 2)[:, :, :length]
    return result if mask is None else jnp.where(is_blind, 0, result)


def _of_even_length(x: Array) -> Array:
    return jnp.concatenate([x, x[:, :, : x.shape[2] % 2]], 2)


def _suits_cudnn(operands: _Operands) -> bool:
    query, key, value, *_ = operands
    return (
        query.dtype in (jnp.bfloat16, jnp.float16)
        and key.shape == value.shape
        and query.shape[3] <= 128
        and query.shape[3] % 8 == 0
        and has_fused_kernel()
    )


def has_fused_kernel() -> bool:
    """cuDNN has one from Ampere on."""
    if default_platform() != "gpu":
        return False
    device = jax.local_devices(backend="gpu")[0]
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8


def _cudnn_with_dropout(operands: _Operands, options: _Options) -> Array:
    """Dropout for a kernel that has none. A dropped key must still count in the softmax's sum.

    So each key is offered twice, once with its value and once with zeros, and the mask shows a
    query the first copy if the pair is kept, and else the second. cuDNN's own dropout would not
    do: XLA fixes its seed at compile time.
    """
    operands = _with_causal_mask(operands, 0) if options.is_causal else operands
    query, key, value, mask, bits = operands
    kept = DropoutBits(options.dropout, *bits).kept()  # type: ignore[misc]
    copies = [_restricted(mask, allowed) for allowed in (kept, ~kept)]
    key, value = jnp.tile(key, (1, 1, 2, 1)), jnp.concatenate([value, jnp.zeros_like(value)], 2)
    doubled = _Operands(query, key, value, jnp.concatenate(copies, 3))
    result = _through_jax(doubled, _Options(options.scale, False), "cudnn")
    return result / ((1 - options.dropout) or 1)


def _kernel(operands: _Operands, options: _Options) -> Array:
    def cudnn(operands: _Operands) -> Array:
        if options.dropout:
            return _in_blocks(_cudnn_with_dropout, operands, options)
        return _through_jax(operands, options, "cudnn")

    portable = functools.partial(_portable, options=options)
    return lax.platform_dependent(operands, cuda=cudnn, default=portable)


def _gradient(attend: _Attend, given: tuple[_Operands, Array], options: _Options) -> _Operands:
    # Without the barrier, XLA would keep the forward pass's mask in place of making it again.
    operands, cotangent = lax.optimization_barrier(given)
    (found,) = jax.vjp(lambda operands: attend(operands, options), operands)[1](cotangent)
    is_bias = operands.mask is not None and operands.mask.dtype != bool
    return found._replace(mask=found.mask if is_bias else None, bits=None)


def _kernel_gradient(given: tuple[_Operands, Array], options: _Options) -> _Operands:
    """A bias that serves all rows gets a gradient for each, so that none is summed over rows."""
    (query, key, value, mask, bits), cotangent = given
    if mask is not None and mask.dtype != bool:
        mask = jnp.broadcast_to(mask, (len(query), *mask.shape[1:]))
    return _gradient(_kernel, (_Operands(query, key, value, mask, bits), cotangent), options)


def _fused(operands: _Operands, options: _Options) -> Array:
    """cuDNN's two passes, on each device's own rows. Higher derivatives are the portable form's."""
    query, key, *_ = operands
    work = 2 * math.prod(query.shape[1:]) * key.shape[2]

    def forward(operands: _Operands) -> Array:
        return row_wise(_kernel, operands, work, options=options)

    def backward(operands: _Operands, cotangent: Array) -> tuple[_Operands]:
        found = row_wise(_kernel_gradient, (operands, cotangent), 2 * work, options=options)
        if found.mask is not None and len(found.mask) > len(operands.mask):  # type: ignore[arg-type]
            found = found._replace(mask=found.mask.sum(0, keepdims=True))
        return (found,)

    smooth = _differentiated_as(functools.partial(_portable, options=options), forward)
    attend = jax.custom_vjp(forward)
    attend.defvjp(
        lambda operands: (smooth(operands), operands),
        _differentiated_as(lambda *given: (_gradient(_portable, given, options),), backward),
    )
    return attend(operands)
