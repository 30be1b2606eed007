"""Errors that depend on values, such as a label out of range, which compiled code cannot raise.

The program computes which of its checks failed first, and the value at fault. Whoever gets to see
those numbers raises: a plain call at once, and a trainer a few steps later.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

Tree = TypeVar("Tree")


class Check(NamedTuple):
    error: type[Exception]
    #: May hold the fields `{value}` and `{size}`.
    message: str


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Checked:
    """How some checks came out.

    Examples:
        >>> label = Check(IndexError, "Target {value} is not one of {size} classes.")
        >>> Checked((label,), jnp.array([1, 255, 0, 3])).error()
        IndexError('Target 255 is not one of 3 classes.')
    """

    checks: tuple[Check, ...] = field(metadata={"static": True})
    #: Four int32s: the number of the first check that failed, from 1, or 0 if none did; the low and
    #: the high half of the value at fault; and the size that it had to fit.
    failure: jax.Array

    @classmethod
    def joined(cls, parts: Sequence["Checked"]) -> "Checked":
        def join(first: Checked, second: Checked) -> Checked:
            later = (
                second.failure + np.array([len(first.checks), 0, 0, 0], np.int32) * second.failed
            )
            return cls(first.checks + second.checks, jnp.where(first.failed, first.failure, later))

        return functools.reduce(join, parts)

    @property
    def failed(self) -> jax.Array:
        return self.failure[0] > 0

    def error(self, loss: float = 0.0, context: str = "") -> Exception | None:
        """Waits for the result.

        A NaN fails most checks but those of indices, and is reported as a `loss` that is not
        finite. So beside such a loss, only an `IndexError` is given.
        """
        number, low, high, size = np.asarray(self.failure).tolist()
        kind, message = self.checks[number - 1]
        if not number or not (np.isfinite(loss) or issubclass(kind, IndexError)):
            return None
        message = message.replace("{value}", str((high << 32) + low % 2**32))
        return kind(message.replace("{size}", str(size)) + context)


_collector: ContextVar[tuple[object, list[Checked]]] = ContextVar("checks", default=(None, []))


@contextlib.contextmanager
def collecting_checks() -> Iterator[list[Checked]]:
    """Collects what is enforced in the present trace. The caller has to return it from there."""
    token = _collector.set((get_opaque_trace_state(), found := list[Checked]()))
    try:
        yield found
    finally:
        _collector.reset(token)


def enforce(checked: Checked, results: Tree) -> Tree:
    """Raises if a check failed, or hands it to the parallel call that is being traced.

    Under a `jit` or a `vmap` of the user's own neither is possible. A failure then turns `results`
    into NaN, and integers into their lowest value, so that they cannot pass for right.
    """
    trace, found = _collector.get()
    failure = checked.failure
    if trace == get_opaque_trace_state():
        found.append(checked)
    elif isinstance(failure, jax.core.Tracer) and (failure := failure.to_concrete_value()) is None:
        return jax.tree.map(functools.partial(_spoiled, checked.failed), results)
    elif error := Checked(checked.checks, failure).error():
        raise error
    return results


def _spoiled(failed: jax.Array, x: jax.Array) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.inexact):  # a product, so that gradients are NaN too
        return x * jnp.where(failed, jnp.nan, 1).astype(x.dtype)
    return x if x.dtype == bool else jnp.where(failed, jnp.iinfo(x.dtype).min, x)
