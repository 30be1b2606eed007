"""`lax.conv_general_dilated`, without its cliffs on CPU."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxsync._conv.primitives import Geometry, bind
from jaxsync._conv.problem import Axis

_TUNED_DTYPES = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)


def conv_general_dilated(
    lhs: jax.Array,
    rhs: jax.Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> jax.Array:
    """`jax.lax.conv_general_dilated`, with its arguments and results, but faster on CPU.

    On CPU the forward pass, the input gradient and the kernel gradient each take the form that
    suits their shapes. Other platforms run `lax`'s convolution, and so do integer, complex and
    empty arrays, symbolic shapes, batch groups, and arrays that `jit` shards outside `pmap` or
    `shard_map`.

    Large 3x3 convolutions take Winograd's form, whose error is a few millionths of the largest
    output. In float64, or with `precision` or `jax.default_matmul_precision` at `"highest"`, the
    result differs from `lax`'s only in the order of its sums.

    Examples:
        >>> from flax import nnx
        >>> layer = nnx.Conv(3, 8, (3, 3), conv_general_dilated=conv_general_dilated,
        ...                  rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 16, 16, 3))).shape
        (2, 16, 16, 8)
    """
    reference = functools.partial(
        lax.conv_general_dilated,
        window_strides=window_strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        dimension_numbers=dimension_numbers,
        feature_group_count=feature_group_count,
        batch_group_count=batch_group_count,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    result = jax.eval_shape(reference, lhs, rhs)  # Bad arguments get lax's own errors.
    types = (jax.typeof(lhs), jax.typeof(rhs), result)
    if batch_group_count != 1 or out_sharding is not None or not all(map(_is_tunable, types)):
        return reference(lhs, rhs)

    numbers = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
    ones = (1,) * (lhs.ndim - 2)
    sizes, taps, outs = (
        [array.shape[i] for i in spec[2:]] for array, spec in zip(types, numbers, strict=True)
    )
    strides, dilations, input_dilations = (
        ones if steps is None else tuple(map(operator.index, steps))
        for steps in (window_strides, rhs_dilation, lhs_dilation)
    )
    if isinstance(padding, str):
        spans = [(count - 1) * step + 1 for count, step in zip(taps, dilations, strict=True)]
        padding = lax.padtype_to_pads(sizes, spans, strides, padding)
    edges = tuple((operator.index(low), operator.index(high)) for low, high in padding)
    lows = [low for low, _ in edges]
    columns = (sizes, taps, outs, lows, strides, dilations, input_dilations)
    geometry = Geometry(
        dimension_numbers=lax.ConvDimensionNumbers(*map(tuple, numbers)),
        axes=tuple(Axis(*fields) for fields in zip(*columns, strict=True)),
        padding=edges,
        groups=feature_group_count,
        operand_dtype=types[0].dtype,
        result_dtype=result.dtype,
    )
    arrays = {"x": _varying_like(lhs, rhs), "w": _varying_like(rhs, lhs)}
    if precision is None:  # read now, as `lax` does: the context may be over by compile time
        precision = jax.default_matmul_precision.value
    precision = tuple(precision) if isinstance(precision, list) else precision
    return bind("y", arrays, geometry=geometry, precision=precision)


def _is_tunable(array: Any) -> bool:
    return (
        array.dtype in _TUNED_DTYPES
        and array.ndim > 2
        and not any(map(jax.export.is_symbolic_dim, array.shape))
        and 0 < array.size < 2**30  # Windows are found by 32-bit offsets into the padded input.
        and (array.sharding is None or not array.sharding.mesh.explicit_axes)
    )


def _varying_like(array: jax.Array, other: jax.Array) -> jax.Array:
    """Inside `shard_map`, mark `array` as differing along each mesh axis that `other` does."""
    own, wanted = (jax.typeof(a).manual_axis_type.varying for a in (array, other))
    return lax.pcast(array, tuple(wanted - own), to="varying") if wanted - own else array
