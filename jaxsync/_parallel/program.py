"""Runs a function of a model and a batch on several devices, with the result of one.

`Trainer`, `DataParallel` and `MultiDevicesTrainStep` all split, pad and mask through this.
"""

import functools
import logging
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsync._core import Devices, Fixed, Split, chunk_sizes, open_scope, values_per_channel
from jaxsync._model import Assignments, Skeleton
from jaxsync._parallel.batch import Batch
from jaxsync._parallel.device_call import DeviceCall
from jaxsync._parallel.forward import Forward
from jaxsync._parallel.pmap import parallelize, trace_ahead
from jaxsync._parallel.recompilation import Compilations
from jaxsync._parallel.specialize import specialize
from jaxsync._parallel.survey import Freedom, Survey, survey

#: Runs on each device, on the donated and the shared arguments. Returns a result that is the same
#: on all devices, and one of the device's own.
Body = Callable[[DeviceCall, Any, Any], tuple[Any, Any]]

MAX_CACHED_PROGRAMS = 64

_FIX = (
    "Return one loss per row, and let rows meet only in batch norm, `jaxsync.batch_mean(values, "
    "weights)` or a collective."
)


class RowMixingWarning(UserWarning):
    """Rows interact in a way that cannot be split, so the batch runs on one device.

    The result is exact, but slow. Make this warning an error to be stopped instead.
    """


class Plan(NamedTuple):
    devices: Devices
    split: Split
    #: Whether one device has the batch as it is, so that nothing needs to be known about its rows.
    is_whole: bool = False


class Result(NamedTuple):
    replicated: Any
    per_device: Any
    plan: Plan


class Program:
    """One function, model structure and batch signature, for any number of rows."""

    def __init__(
        self, forward: Forward, batch: Batch, devices: Devices, family: "Programs"
    ) -> None:
        self._devices, self._family = devices, family
        self.skeleton, self.signature = forward.skeleton, batch.signature
        self._forward, self.survey, self._fixed, self._fingerprint = specialize(
            forward, batch, functools.partial(survey, devices=len(devices), gathers=family.gathers)
        )
        #: The plain values that the call assigns to the model. Known once it has run.
        self.assigned: Assignments = ()
        self._mapped: dict[tuple[Body, Plan], Any] = {}
        self._sizes: set[int] = set()  # rows per device that have been compiled
        self._fewest_rows = 1
        self._has_told = False

    def serves(self, skeleton: Skeleton, batch: Batch) -> bool:
        return (
            self.signature == batch.signature
            and (self.skeleton is skeleton or self.skeleton == skeleton)
            and all(Fixed(batch.values[index]) == value for index, value in self._fixed.items())
        )

    def absorb(self, other: "Program") -> bool:
        """Takes over the batches of a program that looked at other values and came out the same."""
        if self._fingerprint is None or (self.signature, self.skeleton, self._fingerprint) != (
            other.signature,
            other.skeleton,
            other._fingerprint,
        ):
            return False
        self._fixed = other._fixed
        return True

    def plan(self, counts: tuple[int, ...], may_resplit: bool = True) -> Plan:
        """The fastest exact way to run rows that would be shared among the devices like this."""
        freedom, rows, most = self.survey.freedom, sum(counts), max(counts)
        if freedom is Freedom.ANY:
            fitting = [size for size in self._sizes if size >= most]
            size = min(fitting, default=max(most, self._fewest_rows))
            return Plan(self._devices, Split(counts, size))
        if freedom is Freedom.NO_PADDING and min(counts) == most >= self._fewest_rows:
            return Plan(self._devices, Split(counts, most))
        if len(counts) > 1 and not may_resplit:
            self._raise_users_error(counts)
        used = 1
        if freedom is Freedom.NO_PADDING:
            limit = min(len(counts), rows // self._fewest_rows)
            used = max((n for n in range(1, limit + 1) if rows % n == 0), default=1)
        split = Split((rows // used,) * used, rows // used)
        return Plan(Devices(self._devices.all[:used]), split, is_whole=used == 1)

    def run(
        self,
        body: Body,
        batch: Batch,
        counts: tuple[int, ...] | None = None,
        *,
        donated: Any = (),
        shared: Any = (),
        may_resplit: bool = True,
    ) -> Result:
        """Runs `body` on each device. `donated` and `shared` must be replicated on all of them."""
        counts = counts or chunk_sizes(batch.rows, len(self._devices))
        plan = self.plan(counts, may_resplit)
        self._check_counts(plan)
        is_subset = plan.devices != self._devices
        state = plan.devices.replicate((donated, shared)) if is_subset else (donated, shared)
        real_rows = np.array(plan.split.counts, np.int32)
        operands = state[0], ((state[1], real_rows), batch.place(plan.split, plan.devices))

        key = body, plan._replace(split=Split((), plan.split.rows))
        if (mapped := self._mapped.get(key)) is None:
            mapped = self._parallelize(body, plan)
            try:
                # Whatever is going to raise does so here, before anything is donated.
                trace_ahead(mapped, operands)
            except Exception:
                if plan.split.rows > 1 or plan.is_whole:
                    raise
                # One row is special to `squeeze()` and the like, and the whole batch would not be.
                self._fewest_rows = 2
                return self.run(
                    body, batch, counts, donated=donated, shared=shared, may_resplit=may_resplit
                )
            if is_subset:
                self._tell(plan)
            self._family.compilations.note(
                self.skeleton, self.signature, self._fixed, plan.split.rows
            )
            self._mapped[key] = mapped
            self._sizes.add(plan.split.rows)
        replicated, per_device = mapped(*operands)
        return Result(
            self._devices.replicate(replicated) if is_subset else replicated, per_device, plan
        )

    def _parallelize(self, body: Body, plan: Plan) -> Any:
        found: Survey | None = None if plan.is_whole else self.survey

        def on_device(donated: Any, inputs: Any) -> tuple[Any, Any]:
            (shared, counts), arrays = inputs
            call = DeviceCall(self._forward, found, arrays, counts, plan.split.rows)
            with open_scope(call):
                results = body(call, donated, shared)
            self.assigned = call.assigned
            return results

        return parallelize(on_device, plan.devices, is_outermost=self._family.is_outermost)

    def _check_counts(self, plan: Plan) -> None:
        """The traced program cannot raise on the number of real rows, so the host does."""
        counts = [count for count in plan.split.counts if count]
        if min(counts) > 1 or plan.is_whole:
            return
        for reducer, is_synchronized, shape, layout in self.survey.sites:
            if layout is not None:
                shape = layout.resized(shape, sum(counts) if is_synchronized else min(counts))
            reducer.check_count(values_per_channel(shape, reducer.kept_axes))

    def _raise_users_error(self, counts: tuple[int, ...]) -> None:
        if self.survey.error:
            raise self.survey.error
        raise ValueError(
            f"Devices with {list(counts)} rows cannot give the result of one device, because "
            f"{self.survey.reason}. {_FIX}"
        )

    def _tell(self, plan: Plan) -> None:
        if self._has_told:
            return
        used = (
            f"on {len(plan.devices)} of {len(self._devices)} devices, because {self.survey.reason}"
        )
        if self.survey.freedom is Freedom.ONE_DEVICE:
            warnings.warn(f"Running {used}. {_FIX}", RowMixingWarning, stacklevel=2)
        else:
            logging.getLogger("jaxsync").warning("A batch that does not divide runs %s.", used)
        self._has_told = True


class Programs:
    """The programs of one function, by model structure and batch signature.

    Args:
        gathers: Whether outputs are handed back as they are, not reduced as losses.
        is_outermost: Whether no JAX transformation is ever applied around the call.
    """

    def __init__(
        self, function: Callable[..., Any], *, gathers: bool, is_outermost: bool = False
    ) -> None:
        self._function, self.gathers, self.is_outermost = function, gathers, is_outermost
        self.compilations = Compilations()
        self._cache: list[tuple[Any, Program]] = []  # the most recently used first

    def find(self, skeleton: Skeleton, batch: Batch, devices: Devices) -> Program:
        setting = devices, jax.dtypes.canonicalize_dtype(float)  # whether x64 is on
        for position, (its_setting, program) in enumerate(self._cache):
            if its_setting == setting and program.serves(skeleton, batch):
                self._cache.insert(0, self._cache.pop(position))
                return program
        forward = Forward(self._function, skeleton, batch.signature, {})
        program = Program(forward, batch, devices, self)
        for its_setting, known in self._cache:
            if its_setting == setting and known.absorb(program):
                return known
        self._cache = [(setting, program), *self._cache][:MAX_CACHED_PROGRAMS]
        return program
