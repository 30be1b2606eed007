"""Dropout and random tensors. They match torch in distribution, not in value.

The keys come from the converted model. A call with a `generator` never gets here: torch draws it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from torch_bridge._base import current_op, register_op
from torch_bridge.ops._promotion import widen
from torch_bridge.ops.activations import leaky_relu

#: The value that SELU saturates at, which alpha dropout drops to.
_SELU_FLOOR = -1.7580993408473766


def _key() -> jax.Array:
    return current_op.get().next_key()


def _draw(sampler: Callable[..., jax.Array], *parameters: Any) -> jax.Array:
    """Samples in the result's shape, and in at least float32: half precision is too coarse."""
    result = current_op.get().result
    dtype = jnp.promote_types(result.dtype, jnp.float32)
    return sampler(_key(), *parameters, shape=result.shape, dtype=dtype)


class DropoutBits(NamedTuple):
    """Random bits for each vector and for each place in it, which are scrambled together.

    On CPU that is nine times faster than JAX's generator on every entry.
    """

    p: float
    rows: jax.Array
    columns: jax.Array

    @classmethod
    def draw(cls, p: float, shape: Sequence[int]) -> "DropoutBits":
        *leading, last = shape or [1]
        rows = jax.random.bits(_key(), (*leading, 1), jnp.uint32)
        return cls(p, rows, jax.random.bits(_key(), (1,) * len(leading) + (last,), jnp.uint32))

    def kept(self) -> jax.Array:
        bits = self.rows ^ self.columns
        for shift, factor in [(16, 0x85EBCA6B), (13, 0xC2B2AE35)]:  # MurmurHash3's finalizer
            bits = (bits ^ (bits >> shift)) * jnp.uint32(factor)
        return bits >> 8 >= round(self.p * 2**24)

    def apply(self, x: jax.Array) -> jax.Array:
        return _rescale(x, self.kept(), self.p)


def _kept(p: float, shape: Sequence[int]) -> jax.Array:
    return DropoutBits.draw(p, shape).kept().reshape(shape)


def _rescale(x: jax.Array, kept: jax.Array, p: float) -> jax.Array:
    return (widen(x) * (kept * (1 / (1 - p) if p < 1 else 0.0))).astype(x.dtype)


@register_op("aten.dropout")
def dropout(x: jax.Array, p: float, train: bool) -> jax.Array:
    return _rescale(x, _kept(p, x.shape), p) if train and p else x


@register_op("aten.native_dropout")
def native_dropout(x: jax.Array, p: float, train: bool | None) -> tuple[jax.Array, jax.Array]:
    if train is False:
        return x, jnp.ones(x.shape, bool)
    kept = _kept(p, x.shape)
    return _rescale(x, kept, p), kept


@register_op("aten.alpha_dropout")
def alpha_dropout(x: jax.Array, p: float, train: bool) -> jax.Array:
    if not (train and 0 < p < 1):
        return dropout(x, p, train)
    gain = 1 / math.sqrt((1 - p) * (1 + p * _SELU_FLOOR**2))
    return gain * (jnp.where(_kept(p, x.shape), widen(x), _SELU_FLOOR) - p * _SELU_FLOOR)


@register_op("aten.rrelu")
def rrelu(
    x: jax.Array,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: object = None,
) -> jax.Array:
    return leaky_relu(x, uniform(x, lower, upper) if training else (lower + upper) / 2)


@register_op("aten.rand", "aten.rand_like")
def rand(*args: object, **options: object) -> jax.Array:
    # Drawn in the result's own dtype, since rounding to it could give exactly 1.
    result = current_op.get().result
    if jnp.issubdtype(result.dtype, jnp.complexfloating):
        parts = jax.random.uniform(_key(), (2, *result.shape), jnp.finfo(result.dtype).dtype)
        return jax.lax.complex(*parts)
    return jax.random.uniform(_key(), result.shape, result.dtype)


@register_op("aten.uniform")
def uniform(x: jax.Array, low: float = 0, high: float = 1, **options: object) -> jax.Array:
    return low + (high - low) * widen(rand())


@register_op("aten.randn", "aten.randn_like")
def randn(*args: object, **options: object) -> jax.Array:
    return _draw(jax.random.normal)


@register_op("aten.normal")
def normal(
    mean: jax.Array | float, std: jax.Array | float = 1, size: object = None, **options: object
) -> jax.Array:
    return jax.lax.stop_gradient(mean + std * randn())  # torch.normal is not reparametrized


@register_op("aten.normal_functional")
def normal_like(x: jax.Array, mean: float = 0, std: float = 1, **options: object) -> jax.Array:
    return normal(mean, std)


@register_op("aten.exponential")
def exponential(x: jax.Array, lambd: float = 1, **options: object) -> jax.Array:
    # Never 0, even once rounded: Gumbel noise is the logarithm of this.
    return jnp.maximum(_draw(jax.random.exponential) / lambd, jnp.finfo(x.dtype).tiny)


@register_op("aten.geometric")
def geometric(x: jax.Array, p: float, **options: object) -> jax.Array:
    return jax.random.geometric(_key(), p, x.shape)


@register_op("aten.bernoulli")
def bernoulli(x: jax.Array, p: jax.Array | float | None = None, **options: object) -> jax.Array:
    return _draw(jax.random.uniform) < (x if p is None else p)


@register_op("aten.poisson")
def poisson(rate: jax.Array, generator: object = None) -> jax.Array:
    return jax.random.poisson(_key(), jax.lax.stop_gradient(rate))


@register_op("aten.binomial")
def binomial(count: jax.Array, prob: jax.Array, generator: object = None) -> jax.Array:
    return _draw(jax.random.binomial, *jax.lax.stop_gradient((widen(count), widen(prob))))


@register_op("aten._standard_gamma")
def standard_gamma(concentration: jax.Array, generator: object = None) -> jax.Array:
    return _draw(jax.random.gamma, widen(concentration))


@register_op("aten._sample_dirichlet")
def dirichlet(concentration: jax.Array, generator: object = None) -> jax.Array:
    shares = jax.nn.softmax(_draw(jax.random.loggamma, widen(concentration)))
    limits = jnp.finfo(concentration.dtype)  # as in torch, their logarithms are finite
    return shares.clip(limits.tiny, 1 - limits.epsneg)


def _integers(low: int, high: int | jax.Array) -> jax.Array:
    """From draws of 32 bits, since JAX compiles them later, perhaps with its 64-bit types off."""
    shape, limits = current_op.get().result.shape, jnp.iinfo(jnp.int32)
    if isinstance(high, int) and limits.min <= low and high <= limits.max + 1:
        return jax.random.randint(_key(), shape, low, min(high, limits.max), jnp.int32)
    if not jax.enable_x64.value:
        return jax.random.randint(_key(), shape, low, high, jnp.int32)
    upper, lower = (jax.random.bits(_key(), shape, jnp.uint32).astype(jnp.uint64) for _ in "ul")
    return low + ((upper << 32 | lower) % jnp.uint64(high - low)).astype(jnp.int64)


@register_op("aten.randint")
def randint(*bounds_and_size: Any, **options: object) -> jax.Array:
    return _integers(*(0, *bounds_and_size[:-1])[-2:])


@register_op("aten.randint_like", "aten.random.to")
def randint_like(x: jax.Array, *bounds: Any, **options: object) -> jax.Array:
    return _integers(*(0, *bounds)[-2:])


@register_op("aten.random.default", "aten.random.from")
def random_fill(
    x: jax.Array, low: int = 0, high: int | None = None, **options: object
) -> jax.Array:
    """Without an upper bound, draws up to the largest integer that the dtype counts to exactly."""
    if high is not None:
        return _integers(low, high)
    if jnp.issubdtype(x.dtype, jnp.floating):
        return _integers(low, 2 ** (jnp.finfo(x.dtype).nmant + 1) + 1)
    return _integers(low, 2 if x.dtype == bool else jnp.iinfo(x.dtype).max + 1)


@register_op("aten.randperm")
def randperm(n: int, **options: object) -> jax.Array:
    return jax.random.permutation(_key(), n)


@register_op("aten.multinomial")
def multinomial(
    weights: jax.Array, num_samples: int, replacement: bool = False, **options: object
) -> jax.Array:
    logits = jnp.log(widen(jax.lax.stop_gradient(weights)))
    shape = (num_samples, *weights.shape[:-1])
    samples = jax.random.categorical(_key(), logits, shape=shape, replace=replacement)
    return jnp.moveaxis(samples, 0, -1)
