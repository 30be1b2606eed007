"""The rewritten forms of one function, for each batch size and each Python value that it reads."""

import functools
import logging
from typing import NamedTuple

import jax

from jaxsync import _partition
from jaxsync._batch import Batch
from jaxsync._core import Fixed
from jaxsync._parallel.forward import Forward
from jaxsync._parallel.host_state import HostState
from jaxsync._parallel.pmap import collector_paused
from jaxsync._parallel.rewriting import DeviceProgram, Trace, Variant, rewrite
from jaxsync._parallel.specialize import specialize

MAX_VARIANTS = 256
MAX_PROGRAMS = 64

_log = logging.getLogger("jaxsync")


class _Entry(NamedTuple):
    #: The rows of the whole batch, and of its largest share.
    rows: tuple[int, int]
    fixed: dict[int, Fixed]
    variant: Variant


class Variants:
    def __init__(self, forward: Forward, has_own_scalars: bool) -> None:
        self._forward, self._has_own_scalars = forward, has_own_scalars
        self._entries: list[_Entry] = []  # the most recently used first
        #: These outlast a change of a Python value, after which a trace may come out the same.
        self._programs: list[DeviceProgram] = []
        self._host_state = HostState(forward)
        #: The leaves of the batch that the latest variant serves only these values of.
        self.fixed: dict[int, Fixed] = {}

    def learn_from(self, other: "Variants") -> None:
        """Lets a trace that comes out as one of `other`'s have the same program."""
        self._programs = list(other._programs)

    def drop_if_stale(self) -> None:
        if self._host_state.has_changed():
            self._entries = []

    def find(self, batch: Batch, counts: tuple[int, ...]) -> Variant:
        """`counts` are the rows of each device."""
        rows = sum(counts), max(counts)
        for place, entry in enumerate(self._entries):
            if entry.rows == rows and all(
                Fixed(batch.values[index]) == value for index, value in entry.fixed.items()
            ):
                self._entries.insert(0, self._entries.pop(place))
                break
        else:
            entry = _Entry(rows, *self._new_variant(batch, counts))
            self._host_state.remember()
            if not _holds_tracers(entry.variant.program.trace):
                self._entries = [entry, *self._entries][:MAX_VARIANTS]
        self.fixed = entry.fixed
        return entry.variant

    @collector_paused()
    def _new_variant(
        self, batch: Batch, counts: tuple[int, ...]
    ) -> tuple[dict[int, Fixed], Variant]:
        def trace_with(forward: Forward) -> Trace:
            return self._host_state.checked(functools.partial(Trace.of, forward, counts))

        trace, fixed = specialize(self._forward, batch, trace_with)
        known = self._programs
        variant = rewrite(trace, known, self._has_own_scalars)
        if not _holds_tracers(trace):
            others = [program for program in known if program is not variant.program]
            self._programs = [variant.program, *others][:MAX_PROGRAMS]
        if variant.program not in known and _log.isEnabledFor(logging.INFO):
            steps = variant.program.plan.all_steps()
            for place in dict.fromkeys(
                s.op.where() for s in steps if s.action is _partition.Action.ALL_GATHER
            ):
                _log.info("Every device gets all rows for %s.", place)
        return fixed, variant


def _holds_tracers(trace: Trace) -> bool:
    """A function may close over a value of an enclosing `jax.grad`, which the next call lacks."""
    return any(isinstance(op.params.get("value"), jax.core.Tracer) for op in trace.graph.all_ops())
