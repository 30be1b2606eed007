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
from jaxsync._parallel.rewriting import DeviceProgram, Perspective, Trace, Variant, rewrite
from jaxsync._parallel.specialize import specialize

MAX_VARIANTS = 256
MAX_PROGRAMS = 64

_log = logging.getLogger("jaxsync")


class _Entry(NamedTuple):
    rows: int
    view: Perspective
    fixed: dict[int, Fixed]
    variant: Variant | None


class Variants:
    def __init__(self, forward: Forward, devices: int, has_own_scalars: bool) -> None:
        self._forward, self._devices, self._has_own_scalars = forward, devices, has_own_scalars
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

    def for_whole_batch(self, batch: Batch, rows: int) -> Variant:
        variant = self.find(batch, rows, Perspective.WHOLE_BATCH)
        return variant or self.find(batch, rows, Perspective.ONLY_DEVICE)  # type: ignore[return-value]

    def find(self, batch: Batch, rows: int, view: Perspective) -> Variant | None:
        """None if the function cannot be run in this view, which never holds for `ONLY_DEVICE`."""
        for place, entry in enumerate(self._entries):
            if (entry.rows, entry.view) == (rows, view) and all(
                Fixed(batch.values[index]) == value for index, value in entry.fixed.items()
            ):
                self._entries.insert(0, self._entries.pop(place))
                break
        else:
            entry = self._new_entry(batch, rows, view)
            self._host_state.remember()
            if entry.variant is None or not _holds_tracers(entry.variant.program.trace):
                self._entries = [entry, *self._entries][:MAX_VARIANTS]
        self.fixed = entry.fixed
        return entry.variant

    @collector_paused()
    def _new_entry(self, batch: Batch, rows: int, view: Perspective) -> _Entry:
        def trace_with(forward: Forward) -> Trace:
            trace = functools.partial(Trace.of, forward, rows, self._devices, view)
            return self._host_state.checked(trace)

        try:
            trace, fixed = specialize(self._forward, batch, trace_with)
        except Exception as error:
            # Collectives make arrays longer, so code that calls them may work in another view only.
            if view is Perspective.ONE_OF_SEVERAL:
                return _Entry(rows, view, {}, None)
            if view is Perspective.ONLY_DEVICE or not self._needs_a_single_device(batch, rows):
                raise error
            return _Entry(rows, view, {}, None)
        if view is Perspective.WHOLE_BATCH and _partition.calls_collectives(trace.graph):
            return _Entry(rows, view, fixed, None)
        known = self._programs
        variant = rewrite(trace, view, known, self._has_own_scalars)
        if variant and not _holds_tracers(trace):
            others = [program for program in known if program is not variant.program]
            self._programs = [variant.program, *others][:MAX_PROGRAMS]
        if variant and variant.program not in known and _log.isEnabledFor(logging.INFO):
            steps = variant.program.plan.all_steps()
            for place in dict.fromkeys(
                s.op.where() for s in steps if s.action is _partition.Action.GATHER
            ):
                _log.info("Every device gets all rows for %s.", place)
        return _Entry(rows, view, fixed, variant)

    def _needs_a_single_device(self, batch: Batch, rows: int) -> bool:
        try:
            return self._devices > 1 and self.find(batch, rows, Perspective.ONLY_DEVICE) is not None
        except Exception:
            return False


def _holds_tracers(trace: Trace) -> bool:
    """A function may close over a value of an enclosing `jax.grad`, which the next call lacks."""
    return any(isinstance(op.params.get("value"), jax.core.Tracer) for op in trace.graph.all_ops())
