"""Scaled dot-product attention, which keeps no scores of a long sequence for the backward pass.

It goes through `jax.nn.dot_product_attention`, and through cuDNN's fused kernel where that applies.
What that function lacks is written out: dropout, a float64 softmax, values of another width than
the keys, and float16 on a CPU.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from torch_bridge._base import default_platform, register_op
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
    operands = _Operands(query, key, value, attn_mask)
    bits = DropoutBits.draw(dropout_p, (*query.shape[:3], key.shape[2])) if dropout_p else None
    portable = functools.partial(_portable, scale=scale, is_causal=is_causal, bits=bits)
    if bits is None and _suits_cudnn(operands):
        fused = functools.partial(_through_jax, scale=scale, is_causal=is_causal, kernel="cudnn")
        either = functools.partial(lax.platform_dependent, cuda=fused, default=portable)
        return with_higher_derivatives(either, portable)(operands).reshape(shape)
    return portable(operands).reshape(shape)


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


def _portable(
    operands: _Operands, *, scale: float, is_causal: bool, bits: DropoutBits | None
) -> Array:
    """Runs on any platform. The backward pass computes a long sequence's scores again."""
    query, key, _, mask = operands
    length = query.shape[2]
    if length * key.shape[2] < _LONG:
        return _attend(operands, scale, is_causal, bits)
    count = math.ceil(length / _BLOCK)
    size = math.ceil(length / count)

    @jax.checkpoint
    def attend_block(number: Array) -> Array:
        start = jnp.minimum(number * size, length - size)  # the last overlaps the one before

        def rows(x: Array) -> Array:
            return x if x.shape[2] == 1 else lax.dynamic_slice_in_dim(x, start, size, 2)

        block = operands._replace(query=rows(query), mask=None if mask is None else rows(mask))
        block = _with_causal_mask(block, start) if is_causal else block
        return _attend(block, scale, False, bits and bits._replace(rows=rows(bits.rows)))

    blocks = jnp.moveaxis(lax.map(attend_block, jnp.arange(count)), 0, 2)
    joined = lax.collapse(blocks, 2, 4)
    last, overlap = (count - 1) * size, count * size - length
    if not overlap:
        return joined
    return jnp.concatenate([joined[:, :, :last], joined[:, :, last + overlap :]], 2)


def _attend(operands: _Operands, scale: float, is_causal: bool, bits: DropoutBits | None) -> Array:
    query, key, value, _ = operands
    written_out = functools.partial(_written_out, scale=scale, is_causal=is_causal, bits=bits)
    through_jax = functools.partial(_through_jax, scale=scale, is_causal=is_causal)
    dtypes = (jnp.float32, jnp.bfloat16, *([] if default_platform() == "cpu" else [jnp.float16]))
    if bits is not None or query.dtype not in dtypes or key.shape != value.shape:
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


def _written_out(
    operands: _Operands, *, scale: float, is_causal: bool, bits: DropoutBits | None
) -> Array:
    query, _, value, _ = operands
    operands = _with_causal_mask(operands, 0) if is_causal else operands
    weights = softmax_or_zeros(_scores(operands, scale), -1)
    weights = weights if bits is None else bits.apply(weights)
    return jnp.matmul(weights.astype(value.dtype), _with_heads(value, query.shape[1]))


def _scores(operands: _Operands, scale: float) -> Array:
    query, key, _, mask = operands
    scores = wide_product(jnp.matmul, query, _with_heads(key, query.shape[-3]).mT) * scale
    if mask is None:
        return scores
    return scores + (jnp.where(mask, 0, -jnp.inf) if mask.dtype == bool else mask)


def _with_causal_mask(operands: _Operands, start: int | Array) -> _Operands:
    """`start` is the position of the first query."""
    query, key, _, mask = operands
    allowed = start + jnp.arange(query.shape[-2])[:, None] >= jnp.arange(key.shape[-2])
    allowed = _with_rank(allowed, 4)
    if mask is not None:
        allowed = mask & allowed if mask.dtype == bool else jnp.where(allowed, mask, -jnp.inf)
    return operands._replace(mask=allowed)


def _through_jax(
    operands: _Operands, *, scale: float, is_causal: bool, kernel: str = "xla"
) -> Array:
    if is_causal and operands.mask is not None:
        operands, is_causal = _with_causal_mask(operands, 0), False
    query, key, value, mask = operands
    options: dict = {"scale": scale, "is_causal": is_causal, "implementation": kernel}
    if mask is not None:
        # A query that may see no key gives zeros in torch, and an average or NaN in JAX.
        is_blind = ~(mask if mask.dtype == bool else mask != -jnp.inf).any(-1, keepdims=True)
        mask = mask | is_blind if mask.dtype == bool else jnp.where(is_blind, 0, mask)
        if kernel == "cudnn":
            mask = jnp.broadcast_to(mask, (*mask.shape[:2], query.shape[2], key.shape[2]))
            mask = mask if mask.dtype == bool else mask.astype(query.dtype)
        options["mask" if mask.dtype == bool else "bias"] = mask
    arrays = (x.swapaxes(1, 2) for x in (query, key, value))
    result = jax.nn.dot_product_attention(*arrays, **options).swapaxes(1, 2)
    return result if mask is None else jnp.where(is_blind, 0, result)


def _suits_cudnn(operands: _Operands) -> bool:
    query, key, value, mask = operands
    has_odd_length = bool(query.shape[2] % 2 or key.shape[2] % 2)
    return (
        query.dtype in (jnp.bfloat16, jnp.float16)
        and key.shape == value.shape
        and query.shape[3] <= 128
        and query.shape[3] % 8 == 0
        and not (mask is not None and has_odd_length)
        and has_fused_kernel()
    )


def has_fused_kernel() -> bool:
    """cuDNN has one from Ampere on."""
    if default_platform() != "gpu":
        return False
    device = jax.local_devices(backend="gpu")[0]
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8


def with_higher_derivatives(
    fast: Callable[[_Operands], Array], exact: Callable[[_Operands], Array]
) -> Callable[[_Operands], Array]:
    """`fast` and its gradient, which cannot be differentiated. `exact` serves for that."""

    def gradient_of(function: Callable[[_Operands], Array]) -> Callable[..., object]:
        def gradient(operands: _Operands, cotangent: Array) -> object:
            (found,) = jax.vjp(function, operands)[1](cotangent)
            is_bias = operands.mask is not None and operands.mask.dtype != bool
            return (found if is_bias else found._replace(mask=None),)

        return gradient

    forward = _differentiated_as(exact, fast)
    attend = jax.custom_vjp(fast)
    attend.defvjp(
        lambda operands: (forward(operands), operands),
        _differentiated_as(gradient_of(exact), gradient_of(fast)),
    )
    return attend
