"""Along which axes each primitive may be computed piece by piece.

A *link* is one such dimension of an operation: its axis in each operand and then in each result,
or None where that array lacks it. As in an `einsum`, a link that no result has is reduced. A
primitive that is not listed here has no links, and gets its operands whole.

A matrix product `ik,kj->ij` has three: `(0, None, 0)` for `i`, `(None, 1, 1)` for `j`, and
`(1, 0, None)` for `k`. A sort of a matrix along axis 1 has only `(0, 0)`.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp

from jaxsync._partition.planning.graph import Op, SymbolicArray
from jaxsync._partition.planning.indexing import gather_links, scatter_links

Link = tuple[int | None, ...]

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp clz complex conj convert_element_type copy cos cosh digamma div eq eq_to erf erf_inv erfc
    exp exp2 expm1 floor ge gt igamma igamma_grad_a igammac imag integer_pow is_finite le le_to
    lgamma log log1p logistic lt lt_to max min mul name ne neg nextafter not or polygamma
    population_count pow random_clone real
    reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub
    tan tanh threefry2x32 xor zeta""".split()  # noqa: SIM905
)
CONVOLUTIONS = frozenset(
    {"conv_general_dilated", "jaxsync_conv", "jaxsync_conv_input_grad", "jaxsync_conv_kernel_grad"}
)
_REDUCTIONS = (
    "reduce_sum reduce_max reduce_min reduce_and reduce_or jaxsync_row_sum jaxsync_moments"
)
#: The primitives whose reduction over rows can be completed across the devices.
_COMPLETED = {*_REDUCTIONS.split(), *CONVOLUTIONS, "dot_general", "scatter-add"}


def links(op: Op) -> Iterator[Link]:
    rule = _elementwise if op.name in ELEMENTWISE else _RULES.get(op.name)
    values = [*op.inputs, *op.outputs]
    for link in rule(op) if rule else ():
        sizes = {v.shape[axis] for v, axis in zip(values, link, strict=True) if axis is not None}
        if len(sizes) == 1 and (link[-1] is not None or _can_all_reduce(op)):
            yield link


def is_listed(op: Op) -> bool:
    return op.name in ELEMENTWISE or op.name in _RULES or op.name == "reshape"


def _can_all_reduce(op: Op) -> bool:
    """Padding is masked out of a maximum with `-inf`, which not every type has."""
    dtype = op.inputs[0].aval.dtype
    if op.name in ("reduce_max", "reduce_min") and jnp.issubdtype(dtype, jnp.inexact):
        return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1
    return op.name in _COMPLETED


def _elementwise(op: Op) -> Iterator[Link]:
    for axis, size in enumerate(op.outputs[0].shape):
        values = (*op.inputs, *op.outputs)
        yield tuple(axis if v.ndim and v.shape[axis] == size else None for v in values)


def _all_axes_but(touched: Callable[[Op], Iterable[int]]) -> Callable[[Op], Iterator[Link]]:
    """For primitives that leave their other axes in place. Scalar operands have none."""

    def rule(op: Op) -> Iterator[Link]:
        rank, values = op.inputs[0].ndim, (*op.inputs, *op.outputs)
        for axis in sorted(set(range(rank)) - {axis % rank for axis in touched(op)}):
            yield tuple(axis if value.ndim > axis else None for value in values)

    return rule


def _last(count: int) -> Callable[[Op], Iterable[int]]:
    return lambda op: range(-count, 0)


def _where(name: str, untouched: object) -> Callable[[Op], Iterable[int]]:
    """The axes whose entry in the parameter `name` is not `untouched`."""
    return lambda op: (i for i, entry in enumerate(op.params[name] or ()) if entry != untouched)


def _windowed(op: Op) -> set[int]:
    names = {"window_dimensions", "window_strides", "base_dilation", "window_dilation"}
    rules = [_where("padding", (0, 0)), *(_where(name, 1) for name in names & op.params.keys())]
    return {axis for rule in rules for axis in rule(op)}


def _reduction(op: Op) -> Iterator[Link]:
    reduced = op.params["axes" if "axes" in op.params else "dimensions"]
    kept = [axis for axis in range(op.inputs[0].ndim) if axis not in reduced]
    for axis, size in enumerate(op.inputs[0].shape):
        result = axis if op.params.get("spread") else kept.index(axis) if axis in kept else None
        operands = [axis if v.ndim and v.shape[axis] == size else None for v in op.inputs]
        yield (*operands, *[result] * len(op.outputs))


def _broadcast(op: Op) -> Iterator[Link]:
    (operand,), (result,) = op.inputs, op.outputs
    sources = {to: axis for axis, to in enumerate(op.params["broadcast_dimensions"])}
    for axis, size in enumerate(result.shape):
        source = sources.get(axis)
        yield source if source is not None and operand.shape[source] == size else None, axis


def _stacking(op: Op) -> Iterator[Link]:
    values = [*op.inputs, *op.outputs]
    rank = min(value.ndim for value in values)
    for axis in range(rank):
        yield tuple(axis + (v.ndim > rank and axis >= op.params["axis"]) for v in values)


def is_threefry(keys: SymbolicArray) -> bool:
    """Other generators, such as `rbg`, draw for a whole array of keys from its first."""
    return str(keys.aval.dtype) == "key<fry>"


def _random(op: Op) -> Iterator[Link]:
    """A key for each row, or one key whose counters are cut: see `running/random.py`."""
    keys, (result,) = op.inputs[0], op.outputs
    if not is_threefry(keys):
        return
    yield from ((axis,) * (len(op.inputs) + 1) for axis in range(keys.ndim))
    is_counted = op.name != "random_gamma" and jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
    if is_counted and not keys.ndim and result.aval.size < 2**32:
        yield from ((None, axis) for axis in range(result.ndim))


def _dot(op: Op) -> Iterator[Link]:
    contracted, batched = op.params["dimension_numbers"]
    left, right = (
        [axis for axis in range(value.ndim) if axis not in (*contracted[i], *batched[i])]
        for i, value in enumerate(op.inputs)
    )
    kept = [*zip(*batched, strict=True), *((a, None) for a in left), *((None, a) for a in right)]
    yield from ((*pair, axis) for axis, pair in enumerate(kept))
    yield from ((*pair, None) for pair in zip(*contracted, strict=True))


def convolution_axes(op: Op) -> tuple[dict[str, tuple[int, ...]], str, int]:
    """The axes of the input `x`, kernel `w` and output `y`, their order in `op`, and its groups."""
    if op.name == "conv_general_dilated":
        numbers, groups = op.params["dimension_numbers"], op.params["feature_group_count"]
    else:
        numbers, groups = op.params["geometry"].dimension_numbers, op.params["geometry"].groups
    order = {"jaxsync_conv_input_grad": "wyx", "jaxsync_conv_kernel_grad": "xyw"}
    return dict(zip("xwy", numbers, strict=True)), order.get(op.name, "xwy"), groups


def _convolution(op: Op) -> Iterator[Link]:
    specs, order, groups = convolution_axes(op)
    dimensions = [{"x": 0, "y": 0}, {"w": 0, "y": 1}, {"x": 1, "w": 1}]  # batch, outputs, inputs
    if op.params.get("batch_group_count", 1) == 1:
        for places in dimensions if groups == 1 else dimensions[:1]:
            yield tuple(specs[role][places[role]] if role in places else None for role in order)


def scan_counts(op: Op) -> tuple[int, int, int]:
    """How many operands of a scan are constants, carried, and scanned."""
    (body,) = op.bodies
    # Only the scanned operands and the stacked results have an axis that the body lacks.
    scanned = sum(a.ndim > b.ndim for a, b in zip(op.inputs, body.inputs, strict=True))
    carried = sum(a.ndim == b.ndim for a, b in zip(op.outputs, body.outputs, strict=True))
    return len(op.inputs) - carried - scanned, carried, scanned


def _map(op: Op) -> Iterator[Link]:
    """`lax.map` over rows: a scan that hands nothing from one row to the next."""
    fixed, carried, scanned = scan_counts(op)
    is_plain = all(inner.name != "custom_vjp_call" for inner in op.with_nested())
    if not carried and is_plain and not (op.eqn and op.eqn.effects):
        yield (None,) * fixed + (0,) * (scanned + len(op.outputs))


_RULES: dict[str, Callable[[Op], Iterable[Link]]] = {
    name: rule
    for names, rule in [
        (_REDUCTIONS + " reduce reduce_prod reduce_xor argmax argmin squeeze", _reduction),
        (" ".join(CONVOLUTIONS), _convolution),
        ("dot_general", _dot),
        ("broadcast_in_dim", _broadcast),
        ("transpose", lambda op: ((a, i) for i, a in enumerate(op.params["permutation"]))),
        ("iota empty", lambda op: ((axis,) for axis in range(op.outputs[0].ndim))),
        ("stack unstack", _stacking),
        ("random_bits random_split random_gamma", _random),
        (
            "random_seed random_fold_in",
            lambda op: _elementwise(op) if is_threefry(op.outputs[0]) else (),
        ),
        ("gather", gather_links),
        ("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max", scatter_links),
        ("scan", _map),
        ("jaxsync_row_wise", lambda op: itertools.islice(_elementwise(op), 1)),
        # For these, equal sizes show that an axis is left alone.
        ("dynamic_slice dynamic_update_slice split concatenate tile", _all_axes_but(_last(0))),
        ("bitcast_convert_type random_unwrap", _all_axes_but(_last(0))),
        ("ppermute all_to_all psum pmax pmin", _all_axes_but(_last(0))),
        ("slice", _all_axes_but(_where("strides", 1))),
        ("pad", _all_axes_but(_where("padding_config", (0, 0, 0)))),
        ("rev", _all_axes_but(lambda op: op.params["dimensions"])),
        ("sort", _all_axes_but(lambda op: [op.params["dimension"]])),
        ("approx_top_k", _all_axes_but(lambda op: [op.params["reduction_dimension"]])),
        ("fft", _all_axes_but(lambda op: range(-len(op.params["fft_lengths"]), 0))),
        (
            "cumsum cumprod cummax cummin cumlogsumexp top_k",
            _all_axes_but(lambda op: [op.params.get("axis", -1)]),
        ),
        (
            "reduce_window reduce_window_sum reduce_window_max reduce_window_min",
            _all_axes_but(_windowed),
        ),
        ("select_and_scatter_add select_and_gather_add", _all_axes_but(_windowed)),
        ("random_wrap lu_pivots_to_permutation tridiagonal_solve", _all_axes_but(_last(1))),
        (
            "cholesky eig eigh lu qr geqrf householder_product schur svd triangular_solve",
            _all_axes_but(_last(2)),
        ),
    ]
    for name in names.split()
}
