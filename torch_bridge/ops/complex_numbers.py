"""Building complex tensors and taking them apart."""

import jax.numpy as jnp
from jax import Array, lax

from torch_bridge._base import register_op
from torch_bridge.ops._promotion import promote

register_op("aten._conj", "aten._conj_copy", "aten._conj_physical")(jnp.conj)
register_op("aten._neg_view", "aten._neg_view_copy")(jnp.negative)


@register_op("aten.complex")
def from_parts(real: Array, imag: Array) -> Array:
    return lax.complex(*jnp.broadcast_arrays(real, imag))


@register_op("aten.view_as_complex", "aten.view_as_complex_copy")
def view_as_complex(x: Array) -> Array:
    return lax.complex(x[..., 0], x[..., 1])


@register_op("aten.view_as_real", "aten.view_as_real_copy")
def view_as_real(x: Array) -> Array:
    return jnp.stack([x.real, x.imag], axis=-1)


@register_op("aten.angle")
def angle(x: Array) -> Array:
    if not jnp.iscomplexobj(x):
        x = lax.stop_gradient(promote(x)[0])
        return jnp.where(jnp.isnan(x), x, jnp.where(x < 0, jnp.pi, 0))
    # At zero torch gives no gradient, where JAX gives NaN.
    return jnp.where(x == 0, jnp.angle(lax.stop_gradient(x)), jnp.angle(jnp.where(x == 0, 1, x)))
