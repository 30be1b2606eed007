"""Tells batch norm and `batch_mean` whether they run in a parallel call or in a user's own map."""

import contextlib
import gc
import itertools
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr

AXIS = "batch"

AxisName = Hashable | None

# A context of JAX's own, so that a jitted function is traced anew when it changes.
_tracing = jax.make_user_context()
_keys: ContextVar[Iterator[jax.Array] | None] = ContextVar("keys", default=None)


class Tracing(NamedTuple):
    """What the function of a parallel call is traced for."""

    rows: int
    devices: int
    #: Whether `rows` are one device's, since the code addresses devices, as `ppermute` does. Any
    #: other code is traced as the only device, with the whole batch.
    as_written: bool = False


def trace_parallel_call(
    tracing: Tracing, function: Callable[..., object], *args: object
) -> ClosedJaxpr:
    axis_size = tracing.devices if tracing.as_written else 1
    with _tracing(tracing):
        return jax.make_jaxpr(function, axis_env=[(AXIS, axis_size)])(*args)


def current_tracing() -> Tracing:
    return _tracing.value


@contextlib.contextmanager
def offering_keys(key: jax.Array) -> Iterator[None]:
    token = _keys.set(jax.random.fold_in(key, number) for number in itertools.count())
    try:
        yield
    finally:
        _keys.reset(token)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A trace makes millions of objects, nearly all of which live until it is compiled."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Computes at once, also if a loss that is being traced has called this code."""
    with _tracing(None), jax.core.eval_context():
        yield


def next_key() -> jax.Array | None:
    """A new random key inside a parallel call, for code that has no `nnx.Rngs`. Else None."""
    keys = _keys.get()
    return None if keys is None else next(keys)


def in_parallel_call() -> bool:
    """Whether this code is being traced by `Trainer`, `DataParallel` or another parallel call.

    It then sees the whole batch, and needs to do nothing about devices or padding.
    """
    return _tracing.value is not None


def bound_axis(axis_name: AxisName, user: str) -> AxisName:
    """`axis_name` inside a map that binds it, and None outside any map."""
    if axis_name is None:
        return None
    try:
        lax.axis_size(axis_name)
    except NameError:
        bound = (AXIS,) if in_parallel_call() else jax.sharding.get_abstract_mesh().manual_axes
        if not bound:
            return None
        raise ValueError(
            f"{user} synchronizes over the axis {axis_name!r}, but the enclosing parallel map "
            f"binds only {', '.join(map(repr, bound))}. Give both the same `axis_name`, or pass "
            "`axis_name=None` to keep each device to itself."
        ) from None
    return axis_name
