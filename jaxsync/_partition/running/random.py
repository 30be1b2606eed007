"""Draws one device's rows of a random array, without drawing the others.

JAX's default generator hashes the key with each entry's flat index. So a device that knows where
its rows lie in the whole batch gets the very numbers that one device would.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.random import threefry2x32_p

from jaxsync._partition.planning import Layout, SymbolicArray
from jaxsync._partition.running.share import Share


def random_rows(key: jax.Array, value: SymbolicArray, layout: Layout, share: Share) -> jax.Array:
    """This device's part of `value`, which is what `jax.random.bits` or `split` made of `key`."""
    shape = layout.resized(value.shape, share.padded_rows(layout))
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        if axis == layout.axis:
            length = layout.repeats * layout.run * jnp.uint32(share.along(layout).total)
            index = index * length + share.positions(layout, len(shape)).astype(jnp.uint32)
        else:
            index = index * jnp.uint32(size) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    index = index.ravel()  # LLVM would unroll the loops over short axes
    words = threefry2x32_p.bind(*jax.random.key_data(key), jnp.zeros_like(index), index)
    high, low = (word.reshape(shape) for word in words)
    dtype = value.aval.dtype
    if dtype == key.dtype:
        return jax.random.wrap_key_data(jnp.stack([high, low], -1), impl=jax.random.key_impl(key))
    if dtype == jnp.uint64:
        return high.astype(dtype) << 32 | low.astype(dtype)
    return (high ^ low).astype(dtype)
