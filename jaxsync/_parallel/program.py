"""Runs a function of a model and a batch on several devices, with the result of one.

`Trainer`, `DataParallel` and `MultiDevicesTrainStep` all split, pad and mask through this.
"""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsync._batch import Batch
from jaxsync._core import Devices, Split, chunk_sizes
from jaxsync._model import Assignments, Skeleton
from jaxsync._parallel.device_call import DeviceCall
from jaxsync._parallel.forward import Forward
from jaxsync._parallel.pmap import (
    collector_paused,
    note_dropped_program,
    parallelize,
    trace_ahead,
    tracing_context,
)
from jaxsync._parallel.recompilation import Compilations
from jaxsync._parallel.rewriting import DeviceProgram, Variant
from jaxsync._parallel.sharding import Continued
from jaxsync._parallel.variants import Variants
from jaxsync._partition import Share

#: Runs on each device, on the donated and the shared arguments. Returns a result that is the same
#: on all devices, and one of the device's own.
Body = Callable[[DeviceCall, Any, Any], tuple[Any, Any]]

MAX_CACHED_PROGRAMS = 64
#: How often a batch is padded to more than twice its size before it gets a program of its own.
_PATIENCE = 2


class Result(NamedTuple):
    replicated: Any
    per_device: Any
    launch: "Launch"


class _Compiled(NamedTuple):
    """What a compiled function is for."""

    body: Body
    program: DeviceProgram
    parts: int
    size: int


class Launch:
    """One call, with the user's function traced and nothing run yet."""

    def __init__(
        self,
        program: "Program",
        target: _Compiled,
        variant: Variant,
        batch: Batch,
        split: Split,
    ) -> None:
        self._program, self._target, self.variant = program, target, variant
        self.batch, self.split, self.devices = batch, split, program.devices

    def run(self, donated: object = (), shared: object = ()) -> Result:
        """`donated` and `shared` must be replicated on all devices."""
        serial = np.uint32(next(self._program.family.serial_numbers))
        places = np.stack([self.split.counts, self.split.starts])
        with jax.enable_x64(True):  # so that an int64 among the numbers stays whole
            common = shared, *self.devices.replicate((places, self.variant.numbers, serial))
        operands = donated, (common, self.batch.place(self.split, self.devices))
        with collector_paused():
            replicated, per_device = self._program.compiled(self._target, operands)(*operands)
        return Result(replicated, per_device, self)


class Program:
    """One function, model structure and batch signature, for any number of rows."""

    def __init__(self, forward: Forward, devices: Devices, family: "Programs") -> None:
        self.devices, self.family = devices, family
        self.skeleton, self.signature = forward.skeleton, forward.signature
        #: The plain values that the latest call assigns to the model.
        self.assigned: Assignments = ()
        self._variants = Variants(forward, family.has_own_scalars)
        self._mapped: dict[_Compiled, Callable[..., Any]] = {}
        #: For each compiled size, how often each smaller one used it since it was last filled.
        self._underfilled: dict[int, collections.Counter[int]] = collections.defaultdict(
            collections.Counter
        )

    def learn_from(self, other: "Program") -> None:
        """Shares what is compiled with the program of a model that differs in plain values only.

        Those often change nothing, as when a first call notes something in the model's config.
        """
        self._variants.learn_from(other._variants)
        self._mapped = other._mapped

    def run(
        self,
        body: Body,
        batch: Batch,
        counts: tuple[int, ...] | None = None,
        *,
        donated: object = (),
        shared: object = (),
    ) -> Result:
        return self.prepare(body, batch, counts).run(donated, shared)

    def prepare(
        self, body: Body, batch: Batch, counts: tuple[int, ...] | None = None, parts: int = 1
    ) -> Launch:
        """`counts` are the rows of each device. With `parts`, `gradients` takes them in turn."""
        counts = counts or chunk_sizes(batch.rows, len(self.devices))
        split = Split.of(counts, [device.process_index for device in self.devices.all], parts)
        self._variants.drop_if_stale()
        variant = self._variants.find(batch, counts)
        variant.program.check_counts(split.counts)
        target = _Compiled(body, variant.program, len(split.counts), split.size)
        if not variant.program.plan.tracing.as_written:  # such code would see further padding
            compiled = [each.size for each in self._mapped if each[:-1] == target[:-1]]
            target = target._replace(size=self._size_among(compiled, split.size))
        self.assigned = variant.form.assigned
        return Launch(self, target, variant, batch, split._replace(size=target.size))

    def _size_among(self, compiled: Sequence[int], needed: int) -> int:
        """A short last batch is padded to a compiled size. One that keeps coming is not."""
        size = min((size for size in compiled if size >= needed), default=needed)
        uses = self._underfilled[size]
        if size <= 2 * needed:
            uses.clear()
            return size
        uses[needed] += 1
        return size if uses[needed] <= _PATIENCE else needed

    def compiled(self, target: _Compiled, operands: tuple[object, ...]) -> Callable[..., Any]:
        if (mapped := self._mapped.pop(target, None)) is None:
            then = target.body.then if isinstance(target.body, Continued) else None
            mapped = parallelize(_on_device(target), self.devices, self.family.is_outermost, then)
            trace_ahead(mapped, operands)  # whatever is going to raise does so before any donation
            self.family.compilations.note(
                self.skeleton, self.signature, self._variants.fixed, target.size
            )
        self._mapped[target] = mapped
        if len(self._mapped) > MAX_CACHED_PROGRAMS:
            del self._mapped[next(iter(self._mapped))]
            note_dropped_program()
        return mapped


def _on_device(target: _Compiled) -> Callable[[Any, Any], tuple[Any, Any]]:
    def on_device(donated: Any, inputs: Any) -> tuple[Any, Any]:
        (shared, (counts, starts), numbers, serial), arrays = inputs
        is_alone = target.program.plan.tracing.as_written
        share = Share(counts, starts, counts.sum(), numbers, target.size, is_alone)
        return target.body(DeviceCall(target.program, share, arrays, serial), donated, shared)

    return on_device


class Programs:
    """The programs of one function, by model structure and batch signature.

    Args:
        has_own_scalars: Whether a scalar output is each device's own, as in `DataParallel`.
        is_outermost: Whether no JAX transformation is ever applied around the call.
    """

    def __init__(
        self,
        function: Callable[..., object],
        *,
        has_own_scalars: bool = False,
        is_outermost: bool = False,
    ) -> None:
        self._function = function
        self.has_own_scalars, self.is_outermost = has_own_scalars, is_outermost
        self.compilations = Compilations()
        self.serial_numbers = itertools.count()
        self._cache: list[tuple[object, Program]] = []  # the most recently used first

    def find(self, skeleton: Skeleton, batch: Batch, devices: Devices) -> Program:
        setting = devices, tracing_context()
        for position, (its_setting, program) in enumerate(self._cache):
            if (
                its_setting == setting
                and program.signature == batch.signature
                and (program.skeleton is skeleton or program.skeleton == skeleton)
            ):
                self._cache.insert(0, self._cache.pop(position))
                return program
        if len(self._cache) == MAX_CACHED_PROGRAMS:
            self._cache = [] if note_dropped_program() else self._cache[:-1]
            setting = devices, tracing_context()
        program = Program(Forward(self._function, skeleton, batch.signature, {}), devices, self)
        for its_setting, known in self._cache:
            is_alike = (known.signature, known.skeleton.slots) == (batch.signature, skeleton.slots)
            if its_setting == setting and is_alike:
                program.learn_from(known)
                break
        self._cache.insert(0, (setting, program))
        return program
