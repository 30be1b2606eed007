"""Half precision is a storage format: like torch, compute in float32 and round once at the end."""

import jax
import jax.numpy as jnp


def widen(x: jax.Array) -> jax.Array:
    """`x` in at least float32. The interpreter casts the operator's result back."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
