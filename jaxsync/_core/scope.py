"""How code deep inside a model learns which of its rows are padding.

A parallel call opens a scope while it traces the model. Batch norm and `batch_mean` reduce through
it, so the mask reaches them without the model passing it along.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import NamedTuple, Protocol, TypeVar

import jax
from jax import lax

AXIS = "batch"

AxisName = Hashable | None
T = TypeVar("T")

#: Takes a mask of the real entries (None: all of them) and the axis to reduce over (None: none).
Reduction = Callable[[jax.Array | None, AxisName], T]


class Reducer(NamedTuple):
    """Who is reducing over rows, and what it needs."""

    name: str
    kept_axes: tuple[int, ...] = ()
    min_count: int = 0

    def check_count(self, count: int) -> None:
        if count < self.min_count:
            raise ValueError(
                f"Expected more than {self.min_count - 1} value per channel when training "
                f"{self.name}, but the whole batch, on all devices together, has {count}. "
                "Use a larger batch (`drop_last=True` drops a short last one), or eval mode."
            )


class Scope(Protocol):
    def row_mask(self) -> jax.Array: ...

    def reduce(
        self, reduction: Reduction[T], values: jax.Array, axis_name: AxisName, reducer: Reducer
    ) -> T: ...


current_scope: ContextVar[Scope | None] = ContextVar("current_scope", default=None)

# A jitted function inside the model closes over the scope's mask, so it must be traced anew for
# each scope. This makes the scope part of the key of JAX's caches.
_cache_key = jax.make_user_context()
_serial_numbers = itertools.count()


@contextlib.contextmanager
def open_scope(scope: Scope) -> Iterator[None]:
    token = current_scope.set(scope)
    try:
        with _cache_key(next(_serial_numbers)):
            yield
    finally:
        current_scope.reset(token)


def reduce_rows(
    reduction: Reduction[T], values: jax.Array, axis_name: AxisName, reducer: Reducer
) -> T:
    """Runs a reduction of `values` over the real rows of all devices."""
    axis_name = _bound_axis(axis_name, reducer.name)
    scope = current_scope.get()
    if scope is not None:
        return scope.reduce(reduction, values, axis_name, reducer)
    devices = 1 if axis_name is None else lax.axis_size(axis_name)
    reducer.check_count(devices * values_per_channel(values.shape, reducer.kept_axes))
    return reduction(None, axis_name)


def values_per_channel(shape: tuple[int, ...], kept_axes: tuple[int, ...]) -> int:
    return math.prod(size for axis, size in enumerate(shape) if axis not in kept_axes)


def _bound_axis(axis_name: AxisName, user: str) -> AxisName:
    """`axis_name` inside a map that binds it, and None outside any map."""
    if axis_name is None:
        return None
    try:
        lax.axis_size(axis_name)
    except NameError:
        bound = (AXIS,) if current_scope.get() else jax.sharding.get_abstract_mesh().manual_axes
        if not bound:
            return None
        raise ValueError(
            f"{user} synchronizes over the axis {axis_name!r}, but the enclosing parallel map "
            f"binds only {', '.join(map(repr, bound))}. Give both the same `axis_name`, or pass "
            "`axis_name=None` to keep each device to itself."
        ) from None
    return axis_name
