"""Runs a function of a model and a batch on several devices, with the result of one.

`Trainer`, `DataParallel` and `MultiDevicesTrainStep` all come through `Programs.prepare`, which
does no more of this than it must:

1. Run the function's Python, which gives a trace. That is skipped only if the watch of the last
   such run saw all that the code read, the code wrote nothing, and nothing has changed since.
2. Plan the trace. That is skipped if it is an earlier trace with other numbers.
3. Compile the plan. That is skipped if an earlier plan has the same fingerprint, in this process
   or, through `_cache`, in an earlier one.

So it has two caches: traces by the types of the model and the batch, and executables by plan.
"""

import collections
import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsync._batch import Batch
from jaxsync._cache import compiling
from jaxsync._core import (
    LRU,
    Devices,
    Fixed,
    Split,
    Tracing,
    chunk_sizes,
    collector_paused,
    is_staging,
)
from jaxsync._model import Skeleton
from jaxsync._parallel.device_call import DeviceCall
from jaxsync._parallel.device_program import DeviceProgram, device_program, holds_tracers
from jaxsync._parallel.kept_calls import KeptCalls
from jaxsync._parallel.matching import constants_of
from jaxsync._parallel.pmap import note_dropped_program, parallelize, tracing_context
from jaxsync._parallel.recompilation import Compilations, note_compilation
from jaxsync._parallel.sharding import Continued
from jaxsync._parallel.specialize import specialize, summary
from jaxsync._parallel.stored_arrays import put_stored_arrays
from jaxsync._parallel.trace import Forward, Trace, trace
from jaxsync._partition import Action, Share
from jaxsync._watch import Watch, is_generator, is_watched

#: Runs on each device, on the donated and the shared arguments. Returns a result that is the same
#: on all devices, and one of the device's own.
Body = Callable[[DeviceCall, Any, Any], tuple[Any, Any]]

MAX_CACHED_TRACES, MAX_CACHED_PROGRAMS = 256, 64
#: How often a batch is padded to more than twice its size before it gets a program of its own.
_PATIENCE = 2
#: And how often in a row to less than that.
_NEAR_PATIENCE = 100

_log = logging.getLogger("jaxsync")


class Traced(NamedTuple):
    """A trace, and how the devices run it."""

    trace: Trace
    program: DeviceProgram
    #: The constants that the program takes as data.
    numbers: Sequence[Any]
    #: The leaves of the batch that it serves only these values of.
    fixed: dict[int, Fixed]


class Launch(NamedTuple):
    """One call, with the user's function traced and nothing run yet."""

    body: Body
    trace: Trace
    program: DeviceProgram
    numbers: Sequence[Any]
    batch: Batch
    split: Split
    devices: Devices
    #: Why the function's Python ran again for this call, if it did.
    reason: str | None


class Result(NamedTuple):
    replicated: Any
    per_device: Any
    launch: Launch


class Programs:
    """The traces and executables of one function.

    Args:
        has_own_scalars: Whether a scalar output is each device's own, as in `DataParallel`.
        is_outermost: Whether no JAX transformation is ever applied around the call.
    """

    watched_attributes = ("function",)

    def __init__(
        self,
        function: Callable[..., object],
        *,
        has_own_scalars: bool = False,
        is_outermost: bool = False,
    ) -> None:
        self.function = function
        self._has_own_scalars, self._is_outermost = has_own_scalars, is_outermost
        self._traces = LRU[Hashable, Traced](MAX_CACHED_TRACES)
        #: By body, program, parts and rows per device.
        self._executables = LRU[tuple[Body, DeviceProgram, int, int], Any](
            MAX_CACHED_PROGRAMS, self._note_dropped
        )
        self._kept_calls = KeptCalls()
        self._compilations: Compilations = collections.defaultdict(list)
        self._serial_numbers = itertools.count()
        #: For each compiled size, how often each smaller one used it since it was last filled.
        self._underfilled = collections.defaultdict[int, dict[int, int]](dict)
        #: Each kind of call with a size that it was padded to: here, and in a run that is resumed.
        self._sizes, self._inherited = set[tuple[str, int]](), set[tuple[str, int]]()
        self._inherited_constants: dict[str, Any] = {}

    def padding(self) -> list[Any]:
        """As JSON, what decides the rounding: how far batches are padded, and what is data."""
        uses = [[size, list(counts.items())] for size, counts in self._underfilled.items()]
        constants = dict(self._inherited_constants)
        for program in dict.fromkeys(traced.program for traced in self._traces.values()):
            for tracing, earlier in program.latest.items():
                constants |= constants_of(earlier.whole_graph, tracing)
        return [sorted(self._sizes | self._inherited), uses, constants]

    def inherit_padding(self, padding: list[Any]) -> None:
        """Goes on to pad and to round as the programs of another process did."""
        self._inherited, self._inherited_constants = set(map(tuple, padding[0])), padding[2]
        self._underfilled.update((size, dict(counts)) for size, counts in padding[1])

    def prepare(
        self,
        body: Body,
        skeleton: Skeleton,
        batch: Batch,
        devices: Devices,
        counts: tuple[int, ...] | None = None,
        parts: int = 1,
    ) -> Launch:
        """`counts` are the rows of each device. With `parts`, `gradients` takes them in turn."""
        counts = counts or chunk_sizes(batch.rows, len(devices))
        split = Split.of(counts, [device.process_index for device in devices.all], parts)
        setting = devices, tracing_context(), hash(batch.signature)
        key = setting, skeleton.summary, sum(counts), max(counts)
        traced = self._traces.get(key)
        reason = traced and _reason_to_rerun(traced, skeleton, batch)
        if traced is None or reason:
            _log.debug("The function runs %s.", f"again, since {reason}" if reason else "anew")
            forward = Forward(self.function, skeleton, batch.signature, {}, self._is_outermost)
            traced = self._traced(forward, batch, counts, setting, traced)
            if not holds_tracers(traced.trace):
                self._traces[key] = traced
        run, program, numbers, _ = traced
        with _undone_on_error(run):
            _refuse_what_cannot_run_again(run, devices)
            program.check_counts(split.counts)
        launch = Launch(body, run, program, numbers, batch, split, devices, reason)
        if not run.tracing.as_written:  # such code would see further padding
            wanted = body, program, len(split.counts)
            compiled = [key[-1] for key in self._executables if key[:-1] == wanted]
            if self._inherited and split.size not in compiled:
                kind = _kind_of_call(launch)
                compiled += [size for its_kind, size in self._inherited if its_kind == kind]
            split = split._replace(size=self._size_among(compiled, split.size))
        return launch._replace(split=split)

    def run(
        self,
        launch: Launch,
        donated: object = (),
        shared: object = (),
        is_salted: bool = False,
        what: str = "a call of the model",
    ) -> Result:
        """`donated` and `shared` must be replicated on all devices. `what` is for the log.

        A body that salts its random keys needs no serial number, and so most of its calls need
        nothing sent but the batch.
        """
        split, devices = launch.split, launch.devices
        places = devices.constant(np.array([split.counts, split.starts]))
        serial = devices.constant(np.array(0 if is_salted else next(self._serial_numbers), "u4"))
        numbers = launch.numbers if self._is_outermost else _replicated(devices, launch.numbers)
        operands = donated, ((shared, numbers, places, serial), launch.batch.place(split, devices))
        with collector_paused(), _undone_on_error(launch.trace):
            (replicated, stored), per_device = self._execute(launch, operands, what)
        if stored:
            put_stored_arrays(launch.trace.stored, stored, devices.all[0])
        return Result(replicated, per_device, launch)

    @collector_paused()
    def _traced(
        self,
        forward: Forward,
        batch: Batch,
        counts: tuple[int, ...],
        setting: tuple[Devices, object, int],
        last: Traced | None,
    ) -> Traced:
        known = self._programs_for(forward, setting)
        is_rerun = any(Tracing(sum(counts), len(counts)) in one.latest for one in known)
        # A kept trace would keep what a derivative rule of the user's has read.
        if is_rerun and not any(one.has_users_rules for one in known):
            forward = forward._replace(kept_calls=self._kept_calls)
        as_written = bool(known) and known[0].trace.tracing.as_written
        tracer = functools.partial(_trace_for_devices, counts, as_written)
        run, fixed = specialize(
            forward, batch, tracer, last.fixed if last else (), setting[0].spans_hosts
        )
        with _undone_on_error(run):
            program, numbers = device_program(
                run, setting, known, self._has_own_scalars, self._inherited_constants
            )
        if self._is_outermost:  # they are sent once, and not at each call
            numbers = _replicated(setting[0], numbers)
        return Traced(run, program, numbers, fixed)

    def _programs_for(self, forward: Forward, setting: Hashable) -> list[DeviceProgram]:
        """Those that take such arrays, the latest first. The model's plain values may differ."""
        used = [key[1] for key in self._executables] + [t.program for t in self._traces.values()]
        return [
            program
            for program in dict.fromkeys(reversed(used))
            if program.setting == setting
            and program.trace.forward.signature == forward.signature
            and program.trace.forward.skeleton.slots == forward.skeleton.slots
        ]

    def _size_among(self, compiled: Sequence[int], needed: int) -> int:
        """A short last batch is padded to a compiled size. One that keeps coming is not."""
        size = min((size for size in compiled if size >= needed), default=needed)
        uses = self._underfilled[size]
        count = uses.get(needed, 0) + 1
        if is_near := size <= 2 * needed:
            uses.clear()
        uses[needed] = count
        return size if count <= (_NEAR_PATIENCE if is_near else _PATIENCE) else needed

    def _execute(self, launch: Launch, operands: tuple[object, ...], what: str) -> Any:
        body, program, size = launch.body, launch.program, launch.split.size
        key = body, program, len(launch.split.counts), size
        if mapped := self._executables.get(key):
            return mapped(*operands)
        on_device, then = _on_device(body, program, size)

        def describe() -> object:
            # A derivative rule of the user's runs again when the plan is differentiated.
            return None if program.has_users_rules else (body, size, program.description)

        mapped = parallelize(on_device, launch.devices, self._is_outermost, then, describe)
        why = note_compilation(self._compilations, what, launch.trace.forward, size, launch.reason)
        with compiling(what, why):
            results = mapped(*operands)
        if not holds_tracers(program.trace):
            self._executables[key] = mapped
        if not any(step.action is Action.ALL_GATHER for step in program.plan.all_steps()):
            self._sizes.add((_kind_of_call(launch), size))
        return results

    def _note_dropped(self) -> None:
        alive = {key[1] for key in self._executables}
        if note_dropped_program():  # every `tracing_context()` is a new one then
            self._executables.clear()
        for key in [key for key, traced in self._traces.items() if traced.program not in alive]:
            del self._traces[key]


def _kind_of_call(launch: Launch) -> str:
    """The same in every process."""
    body, arrays = getattr(launch.body, "__name__", ""), launch.batch.signature.describe_arrays()
    return f"{body} {launch.split.counts.shape} {launch.devices.all[0].device_kind} {arrays}"


def _replicated(devices: Devices, numbers: Any) -> Any:
    with jax.enable_x64(True):  # so that an int64 stays whole
        return devices.replicate(numbers)


def _reason_to_rerun(traced: Traced, skeleton: Skeleton, batch: Batch) -> str | None:
    _, its_skeleton, its_signature, *_ = traced.trace.forward
    if (its_skeleton, its_signature) != (skeleton, batch.signature):
        return "the model or the batch holds another object"
    for index, value in traced.fixed.items():
        if Fixed(batch.values[index]) != value:
            return f"`{batch.signature.paths[index]}` has changed"
    return traced.trace.watch.reason_to_rerun()


def _trace_for_devices(
    counts: Sequence[int], was_as_written: bool, forward: Forward, watch: Watch
) -> Trace:
    """Traces on the rows of all devices together.

    Only code that addresses devices, and so has no meaning there, is traced for one of them.
    """
    whole, own = Tracing(sum(counts), len(counts)), Tracing(max(counts), len(counts), True)
    first, second = (own, whole) if was_as_written else (whole, own)

    def fits(run: Trace) -> bool:
        return run.tracing.as_written == any(op.addresses_devices for op in run.graph.all_ops())

    try:
        if fits(run := trace(forward, first, watch)):
            return run
    except Exception as error:  # `all_to_all` checks shapes against the number of devices
        with contextlib.suppress(Exception):
            if watch.can_undo:
                if fits(run := trace(forward, second, Watch({}))):
                    return run
                run.watch.undo()
        raise error
    watch.undo()
    if watch.has_iterator:
        raise ValueError(
            f"The function addresses devices, so its first call runs it twice, but {watch.gap}, "
            "which cannot be turned back. Pass what it yields in the batch, as `jaxsync.Shared`."
        )
    return trace(forward, second, Watch({}))


def _refuse_what_cannot_run_again(run: Trace, devices: Devices) -> None:
    """The user's own `jit` runs the Python only once, and each host would draw other numbers."""
    watch = run.watch
    is_frozen = (watch.written or watch.has_iterator) and is_staging() and not is_watched()
    drawn = [place for place in watch.written if is_generator(place.holder)]
    counted = [place for place in watch.written if type(place.value) in (int, float)]
    if drawn and (is_frozen or devices.spans_hosts):
        why = "`jit` would keep the first" if is_frozen else "each host would draw another"
        raise ValueError(
            f"The function draws a number from `{drawn[0].path}`, but {why}. Pass it in the batch, "
            "as `jaxsync.Shared(value)`, or draw with `jax.random` and an `nnx.Rngs` in the model."
        )
    if is_frozen and (counted or watch.has_iterator):
        (again := trace(run.forward, run.tracing, Watch({}))).watch.undo()
        if summary(again) != summary(run):
            raise ValueError(
                f"The function computes something else each time, since {watch.reason_to_rerun()}, "
                "but `jit` would keep the first. Pass the value as an argument, or keep it in an "
                "`nnx.Variable` of the model."
            )


@contextlib.contextmanager
def _undone_on_error(run: Trace) -> Iterator[None]:
    """A call that is refused leaves no mark, and no dead tracer."""
    try:
        yield
    except BaseException:
        if run.watch.written:
            run.watch.undo()
        raise


def _on_device(body: Body, program: DeviceProgram, size: int) -> tuple[Any, Any]:
    """`body` and what follows it, for `parallelize`. Their result gains the stored arrays."""

    def on_device(donated: Any, inputs: Any) -> tuple[Any, Any]:
        (shared, numbers, (counts, starts), serial), arrays = inputs
        share = Share(counts, starts, counts.sum(), numbers, size, program.plan.tracing.as_written)
        call = DeviceCall(program, share, arrays, serial, [])
        replicated, per_device = body(call, donated, shared)
        return (replicated, call.stored[0]), per_device

    def then(donated: Any, shared: Any, replicated: Any, per_device: Any) -> tuple[Any, Any]:
        return body.then(donated, shared, replicated[0], per_device), replicated[1]  # type: ignore[attr-defined]

    return on_device, then if isinstance(body, Continued) else None
