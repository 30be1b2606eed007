"""Finds out, from one abstract trace, how a program may be split and padded."""

import enum
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxsync._core import AXIS, AxisName, Reducer, Reduction, T, open_scope
from jaxsync._model import dotted, key_data
from jaxsync._parallel.batch import RowArray
from jaxsync._parallel.forward import Forward
from jaxsync._rows import (
    ENTERS,
    LEAVES,
    Gathered,
    Kind,
    Layout,
    Mixed,
    RowFlow,
    Rows,
    Total,
    layout_of,
    row_axes,
)

# Large enough to divide few sizes by chance, and small enough for a Python loop over the rows.
_PRIMES = (43, 47, 53, 59, 61, 67, 71, 73, 79, 83, 89, 97, 101, 103, 107, 109, 113, 127, 131)
_PRODUCTS = ("conv_general_dilated", "dot_general", "jaxsync_conv")


class Freedom(enum.IntEnum):
    """Which splits give the result of one device."""

    ONE_DEVICE = 0
    NO_PADDING = 1
    ANY = 2


class Site(NamedTuple):
    """A call of batch norm or `batch_mean`."""

    reducer: Reducer
    is_synchronized: bool
    shape: tuple[int, ...]
    layout: Layout | None = None


class Output(NamedTuple):
    kind: Kind
    shape: tuple[int, ...]
    layout: Layout | None


@dataclass(frozen=True)
class Survey:
    freedom: Freedom
    reason: str = ""  # why there is no more
    sites: Sequence[Site] = ()
    outputs: Sequence[Output] = ()
    #: The results to compute again, by position among the outputs and then the changed state, and
    #: whether over all devices.
    totals: Mapping[int, tuple[Total, bool]] = field(default_factory=dict)
    floats: frozenset[str] = frozenset()
    #: For each convolution and matrix product, the size of its result for one row.
    product_bytes: Sequence[int] = ()
    #: What tracing raised. The real trace decides whether that is the user's error.
    error: Exception | None = None
    traced: Any = field(default=None, repr=False)

    def fingerprint(self) -> tuple[Any, ...]:
        """Equal for surveys of the same program."""
        if self.traced is None:
            return (repr(self.error),)
        jaxpr, form = self.traced
        arrays = (c for c in jaxpr.consts if not isinstance(c, jax.core.Tracer))
        constants = [np.asarray(key_data(c)).tobytes() for c in arrays]
        return re.sub("0x[0-9a-f]+", "", str(jaxpr)), constants, form


def survey(forward: Forward, devices: int, gathers: bool) -> Survey:
    """Traces `forward` with a prime number of rows, and follows them.

    Args:
        gathers: Whether the outputs are handed back as they are, a scalar as one value for each
            device. If not, they are losses and metrics, to be reduced over the devices.
    """
    shapes = [slot.plain.shape for slot in forward.skeleton.slots]
    shapes += [array.shape for array in forward.signature.abstract_arrays(1)]
    sizes = {size for shape in shapes for size in shape if size}
    primes = sorted(_PRIMES, key=lambda prime: any(size % prime == 0 for size in sizes))
    first = _survey_with(primes[0], forward, devices, gathers)
    has_constants = any(total.has_constants for total, _ in first.totals.values())
    if first.error or (first.freedom is Freedom.ANY and not has_constants):
        return first
    # Some size inside the model may be a multiple of the first prime, but hardly of both.
    second = _survey_with(primes[1], forward, devices, gathers)
    best = second if second.freedom > first.freedom else first
    # A total's factor of `1 / rows` or `rows - 1` shows only by changing with the prime.
    changing = map(float, first.floats ^ second.floats)
    if best.totals and any(value % primes[0] and value % primes[1] for value in changing):
        where = next(iter(best.totals.values()))[0].where
        return Survey(
            Freedom.ONE_DEVICE, f"{where} meets a constant that depends on the number of rows"
        )
    return best


class _SurveyScope:
    """Leaves our own reductions out of the trace, with marks where they would be."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.sites: list[Site] = []
        self.mask_was_read = False

    def row_mask(self) -> jax.Array:
        self.mask_was_read = True
        return jnp.ones(self.rows, bool)

    def reduce(
        self, reduction: Reduction[T], values: jax.Array, axis_name: AxisName, reducer: Reducer
    ) -> T:
        number = len(self.sites)
        self.sites.append(Site(reducer, axis_name is not None, values.shape))
        entered = checkpoint_name(values, f"{ENTERS}{number}")
        # A gradient taken inside the program passes batch norm correctly. Through `batch_mean` it
        # would count once for each device, so there the flip makes it show as mixing rows.
        entered = jax.lax.stop_gradient(entered) if reducer.kept_axes else jnp.flip(entered)
        left = checkpoint_name(entered.real.sum(), f"{LEAVES}{number}")
        results = jax.eval_shape(lambda: reduction(None, None))
        return jax.tree.map(lambda r: jnp.broadcast_to(left.astype(r.dtype), r.shape), results)


def _survey_with(rows: int, forward: Forward, devices: int, gathers: bool) -> Survey:
    scope = _SurveyScope(rows)
    state = [slot.plain for slot in forward.skeleton.slots]
    trace = jax.make_jaxpr(
        lambda *args: forward(*args), axis_env=[(AXIS, devices)], return_shape=True
    )
    try:
        with open_scope(scope):
            jaxpr, outcome = trace(state, forward.signature.abstract_arrays(rows))
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        reason = f"it fails on other numbers of rows ({type(error).__name__}: {first_line})"
        return Survey(Freedom.ONE_DEVICE, reason, error=error)

    flow = RowFlow(rows, may_count_rows=gathers)
    inputs = [Rows(1) if isinstance(s, RowArray) else None for s in forward.signature.array_specs()]
    kinds = flow.follow(jaxpr, [None] * len(state) + inputs)
    outputs = [
        Output(kind, array.shape, layout_of(kind, array.shape, rows))
        for kind, array in zip(kinds, outcome.arrays, strict=False)
    ]
    limits = [
        _output_limit(output, path, gathers)
        for output, path in zip(outputs, outcome.form.array_paths, strict=True)
    ]
    for index, kind in zip(sorted(outcome.changed), kinds[len(outputs) :], strict=True):
        limits.append(_state_limit(kind, dotted(forward.skeleton.slots[index].path)))
    sites = []
    for number, site in enumerate(scope.sites):
        kind, traced_shape = flow.entered.get(number, (Rows(None), site.shape))
        sites.append(site._replace(layout=layout_of(kind, site.shape, rows)))
        if isinstance(kind, Mixed):
            limits.append((Freedom.ONE_DEVICE, kind.reason))
        elif row_axes(traced_shape, rows) and not row_axes(site.shape, rows):
            limits.append((Freedom.ONE_DEVICE, f"{site.reducer.name} is vmapped over the rows"))
    gathered = [kind for kind in kinds if isinstance(kind, Gathered)]
    if gathered and (not scope.mask_was_read or any(k.divided_by_row_count for k in gathered)):
        limits.append((Freedom.NO_PADDING, "its own collectives or means would include padding"))
    freedom, reason = min(limits, key=lambda limit: limit[0], default=_NO_LIMIT)
    # Only a scalar that is handed back stays each device's own, as in torch.
    own = {i for i, output in enumerate(outputs) if gathers and not output.shape}
    totals = {
        i: (k, k.is_global or i not in own) for i, k in enumerate(kinds) if isinstance(k, Total)
    }
    floats, products = frozenset(flow.floats), _product_bytes(jaxpr, rows)
    traced = jaxpr, outcome.form
    return Survey(freedom, reason, sites, outputs, totals, floats, products, traced=traced)


def _product_bytes(jaxpr: Any, rows: int) -> list[int]:
    results = [eqn.outvars[0].aval for eqn in jaxpr.eqns if eqn.primitive.name in _PRODUCTS]
    return [a.size * a.dtype.itemsize // rows for a in results if row_axes(a.shape, rows)]


_Limit = tuple[Freedom, str]
_NO_LIMIT = (Freedom.ANY, "")


def _output_limit(output: Output, path: str, gathers: bool) -> _Limit:
    kind = output.kind
    if not kind or type(kind) in (Rows, Gathered, Total):
        return _NO_LIMIT
    reason = kind.reason if isinstance(kind, Mixed) else f"`{path}` depends on the split"
    return Freedom.NO_PADDING if gathers and not output.shape else Freedom.ONE_DEVICE, reason


def _state_limit(kind: Kind, path: str) -> _Limit:
    if not kind or isinstance(kind, Gathered | Total):
        return _NO_LIMIT
    if isinstance(kind, Mixed):
        return Freedom.ONE_DEVICE, f"{kind.reason}, on the way to `{path}`"
    return Freedom.ONE_DEVICE, f"`{path}` is updated from the rows of one device only"
