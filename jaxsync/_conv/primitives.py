"""The three passes of a convolution as JAX primitives, each the transpose of the other two.

Derivatives of any order, forward or reverse, are therefore made of these three, and the form of
each is chosen when it is lowered, where the platform is known.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxsync._conv.cpu import solve
from jaxsync._conv.forms import by_taps
from jaxsync._conv.problem import ROLES, Axis, Form, Problem
from jaxsync._core import unfused


@dataclasses.dataclass(frozen=True)
class Geometry:
    """All that is static in a convolution, but for its batch size and channel counts."""

    dimension_numbers: lax.ConvDimensionNumbers
    axes: tuple[Axis, ...]
    padding: tuple[tuple[int, int], ...]
    groups: int
    operand_dtype: np.dtype
    result_dtype: np.dtype

    def spec(self, role: str) -> Sequence[int]:
        """Where the axes of `x` or `y` (batch, channels, ...) or `w` (outputs, inputs, ...) lie."""
        return self.dimension_numbers[ROLES.index(role)]


PRIMITIVES = {
    "x": Primitive("jaxsync_conv_input_grad"),
    "w": Primitive("jaxsync_conv_kernel_grad"),
    "y": Primitive("jaxsync_conv"),
}


def bind(unknown: str, arrays: dict[str, Any], **params: object) -> jax.Array:
    """Compute the array `unknown` from the other two in `arrays`."""
    return PRIMITIVES[unknown].bind(*(arrays[role] for role in _known(unknown)), **params)


def _known(unknown: str) -> list[str]:
    return [role for role in ROLES if role != unknown]


def _by_role(unknown: str, operands: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(_known(unknown), operands, strict=True))


def _result_type(unknown: str, operands: Sequence[Any], g: Geometry) -> jax.ShapeDtypeStruct:
    arrays = _by_role(unknown, operands)

    def length(role: str, axis: int) -> int:
        return arrays[role].shape[g.spec(role)[axis]]

    if unknown == "x":
        lengths = [length("y", 0), length("w", 1) * g.groups, *(a.size for a in g.axes)]
    elif unknown == "w":
        lengths = [length("y", 1), length("x", 1) // g.groups, *(a.taps for a in g.axes)]
    else:
        lengths = [length("x", 0), length("w", 0), *(a.out for a in g.axes)]
    shape = tuple(lengths[i] for i in np.argsort(g.spec(unknown)))
    return jax.ShapeDtypeStruct(shape, g.result_dtype if unknown == "y" else g.operand_dtype)


def _abstract_eval(
    unknown: str, *operands: Any, geometry: Geometry, precision: lax.PrecisionLike
) -> Any:
    result = _result_type(unknown, operands, geometry)
    return operands[0].update(shape=result.shape, dtype=result.dtype, weak_type=False)


@functools.partial(jax.jit, static_argnums=0, static_argnames=("geometry", "precision"))
def _compiled(unknown: str, *operands: jax.Array, **params: object) -> jax.Array:
    return PRIMITIVES[unknown].bind(*operands, **params)


def _eager(unknown: str, *operands: jax.Array, **params: object) -> jax.Array:
    with jax.disable_jit(False):
        return _compiled(unknown, *operands, **params)


def _transpose(
    unknown: str, wanted: str, cotangent: jax.Array, *operands: object, **params: object
) -> jax.Array:
    return bind(wanted, {**_by_role(unknown, operands), unknown: cotangent}, **params)


def _batch(
    unknown: str,
    operands: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    geometry: Geometry,
    precision: lax.PrecisionLike,
) -> tuple[jax.Array, int]:
    """Fold the mapped axis into an axis that its arrays share, or else into the groups."""
    arrays, mapped = _by_role(unknown, operands), _by_role(unknown, dims)
    count = next(arrays[role].shape[dim] for role, dim in mapped.items() if dim is not None)
    shared = [role for role, dim in mapped.items() if dim is None]
    if count == 0:
        single = [
            jax.ShapeDtypeStruct(a.shape if d is None else a.shape[:d] + a.shape[d + 1 :], a.dtype)
            for a, d in zip(operands, dims, strict=True)
        ]
        result = _result_type(unknown, single, geometry)
        return jnp.zeros((0, *result.shape), result.dtype), 0
    if shared == ["w"]:
        into = {"x": 0, "y": 0}
    elif shared == ["x"] and geometry.groups == 1:
        into = {"w": 0, "y": 1}
    else:
        into = {"x": 1, "w": 0, "y": 1}
        geometry = dataclasses.replace(geometry, groups=geometry.groups * count)

    for role in into.keys() - {unknown}:
        axis = geometry.spec(role)[into[role]]
        array = jnp.moveaxis(batching.bdim_at_front(arrays[role], mapped[role], count), 0, axis)
        arrays[role] = lax.collapse(array, axis, axis + 2)
    out = bind(unknown, arrays, geometry=geometry, precision=precision)
    axis = geometry.spec(unknown)[into[unknown]]
    return out.reshape(*out.shape[:axis], count, -1, *out.shape[axis + 1 :]), axis


def _with_lax(
    unknown: str, *operands: jax.Array, geometry: Geometry, precision: lax.PrecisionLike
) -> jax.Array:
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=[a.stride for a in geometry.axes],
        padding=geometry.padding,
        lhs_dilation=[a.input_dilation for a in geometry.axes],
        rhs_dilation=[a.dilation for a in geometry.axes],
        dimension_numbers=geometry.dimension_numbers,
        feature_group_count=geometry.groups,
        precision=precision,
        preferred_element_type=geometry.result_dtype,
    )
    if unknown == "y":
        return convolve(*operands)
    other, cotangent = operands
    linear = (lambda x: convolve(x, other)) if unknown == "x" else (lambda w: convolve(other, w))
    return jax.linear_transpose(linear, _result_type(unknown, operands, geometry))(cotangent)[0]


def _in_form(
    form: Form, unknown: str, *operands: jax.Array, geometry: Geometry, precision: lax.PrecisionLike
) -> jax.Array:
    result = _result_type(unknown, operands, geometry)
    dtype = jnp.float64 if geometry.result_dtype == jnp.float64 else jnp.float32
    (batch, channels, *sizes), (outputs, inputs, *taps), out_spec = geometry.dimension_numbers
    orders = {
        "x": (batch, *sizes, channels),
        "w": (*taps, inputs, outputs),
        "y": (out_spec[0], *out_spec[2:], out_spec[1]),
    }
    arrays: dict[str, Any] = {
        role: array.astype(dtype).transpose(orders[role])
        for role, array in _by_role(unknown, operands).items()
    }
    arrays[unknown] = jax.ShapeDtypeStruct([result.shape[i] for i in orders[unknown]], dtype)
    problem = Problem(
        **arrays,
        unknown=unknown,
        axes=geometry.axes,
        groups=geometry.groups,
        taps_last=outputs < inputs < min(taps),
        may_lose_digits=dtype == jnp.float32 and _allows_rounding(precision),
    )
    return form(problem).transpose(np.argsort(orders[unknown])).astype(result.dtype)


def _allows_rounding(precision: lax.PrecisionLike) -> bool:
    each = precision if isinstance(precision, tuple) else (precision,)
    loose = None, "default", "high", lax.Precision.DEFAULT, lax.Precision.HIGH
    return all(one in loose for one in each)


def _as_one_call(
    form: Callable[..., jax.Array], unknown: str, shape: tuple[int, ...], *operands: jax.Array
) -> jax.Array:
    def compact(*arrays: jax.Array) -> jax.Array:
        # XLA would return a kernel's gradient with its axes in the order of the form, and each
        # reader would copy it. It even copies a 1x1 kernel to reorder the axes of length 1.
        result = form(*arrays)
        return (lax.collapse(result, 2) if unknown == "w" else result).squeeze()

    return unfused(compact, *operands).reshape(shape)


def _lower(
    unknown: str, ctx: mlir.LoweringRuleContext, *args: Any, cpu: bool, **params: Any
) -> Any:
    # Where XLA itself splits arrays over devices, it can split a convolution but not our loops.
    context: Any = ctx.module_context.axis_context
    sizes = context.mesh.shape if hasattr(context, "mesh") else {}  # inside `pmap` or `shard_map`
    automatic = [size for name, size in sizes.items() if name not in context.manual_axes]
    partitioned = getattr(context, "num_devices", math.prod(automatic)) > 1
    form = functools.partial(_with_lax, unknown, **params)
    if partitioned and params["geometry"].groups > 1:
        form = functools.partial(_in_form, by_taps, unknown, **params)
    elif cpu and not partitioned:
        # Else XLA computes an operand anew for each pass that reshapes it, repeats the last
        # transpose for each reader, and keeps the forward pass's patches.
        form = functools.partial(_in_form, solve, unknown, **params)
        form = functools.partial(_as_one_call, form, unknown, ctx.avals_out[0].shape)  # type: ignore[attr-defined]
    # `shard_map` has checked by now which values vary; the forms need not carry that along.
    types: Sequence[Any] = ctx.avals_in
    plain = [jax.core.ShapedArray(t.shape, t.dtype, sharding=t.sharding) for t in types]
    with jax.numpy_rank_promotion("allow"):
        return mlir.lower_fun(form, False)(ctx.replace(avals_in=plain), *args)


def _register(unknown: str, primitive: Primitive) -> None:
    primitive.def_impl(functools.partial(_eager, unknown))
    primitive.def_abstract_eval(functools.partial(_abstract_eval, unknown))
    ad.defbilinear(primitive, *(functools.partial(_transpose, unknown, r) for r in _known(unknown)))
    batching.primitive_batchers[primitive] = functools.partial(_batch, unknown)
    mlir.register_lowering(primitive, functools.partial(_lower, unknown, cpu=False))
    mlir.register_lowering(primitive, functools.partial(_lower, unknown, cpu=True), platform="cpu")


for _unknown, _primitive in PRIMITIVES.items():
    _register(_unknown, _primitive)
