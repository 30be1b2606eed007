"""The results of training steps, read a few steps late so that no step waits for the device."""

import copy
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsync._core import first_copy, on_own_devices, warn_user
from jaxsync._grad import Metrics, Sum
from jaxsync._model import Slot
from jaxsync._parallel import Checked, Launch
from jaxsync._step.diagnosis import LOSS, NONE, index_error, name_of_slot
from jaxsync._step.phases import figure_name

#: How many steps may be under way before the oldest is waited for and checked.
LAG = 4

#: The calls that a step was made of, by phase.
Launches = Mapping[str | None, Launch]
#: Takes a call and its phase's number, and names the operation that was not finite.
Locate = Callable[[Launch, int], str | None]


class NonFiniteWarning(RuntimeWarning):
    """A step was skipped, since its loss, gradients or statistics held a NaN or an infinity."""


class StepReport(NamedTuple):
    """What the devices return from a step, beside the new state."""

    means: Metrics
    skipped_in_a_row: jax.Array
    checked: Sequence[Checked] = ()
    #: For each phase, what `first_not_finite` gave.
    not_finite: Any = ()


@on_own_devices
class StepResult:
    """The loss and metrics of one whole batch, as JAX scalars that may still be being computed.

    They are those of the weights before the update. `float(result.loss)` waits for the devices, so
    a loop that does this at every step cannot load its next batch meanwhile.
    """

    def __init__(self, step: int, report: StepReport) -> None:
        #: The number of steps that the trainer has taken with this one.
        self.step = step
        self._report = report

    @property
    def loss(self) -> jax.Array:
        return first_copy(self._report.means["loss"].value)

    @property
    def metrics(self) -> dict[str, jax.Array]:
        means = self._report.means
        return {name: first_copy(means[name].value) for name in means if name != "loss"}

    @property
    def skipped(self) -> bool:
        """Whether the step changed nothing, because a value was not finite. Waits for the step."""
        return bool(self._report.skipped_in_a_row)

    def __repr__(self) -> str:
        values = {"loss": self.loss, **self.metrics}
        listed = ", ".join(
            f"{name}={value.tolist() if value.ndim else format(float(value), '.4g')}"
            for name, value in values.items()
        )
        return f"StepResult(step={self.step}, {listed}{', skipped' if self.skipped else ''})"


def loss_of(result: StepResult, phase: str | None) -> float | None:
    """Waits for the step. None if it was skipped."""
    loss = result._report.means[figure_name(phase, "loss")]
    return None if result.skipped else float(first_copy(loss.value))


class Averages:
    """The weighted averages of the losses and metrics of many batches, and the `Summed` totals."""

    def __init__(self, totals: Mapping[str, list[Any]] | None = None) -> None:
        #: By name, a sum and its weight in float64, or a sum alone as nested lists. Fit for JSON.
        self.totals = dict(totals or {})

    def add(self, figures: Metrics) -> None:
        for name, figure in figures.items():
            if isinstance(figure, Sum):
                self.totals[name] = [_added(name, self.totals.get(name), figure.value).tolist()]
            else:
                (total, weight), new = self.totals.get(name, (0.0, 0.0)), float(figure.weight)
                self.totals[name] = [total + float(figure.value) * new, weight + new]

    def values(self) -> dict[str, Any]:
        totals = {"loss": [float("nan"), 1.0], **self.totals}  # NaN if every step was skipped
        return {
            name: total / (weight[0] or 1) if weight else np.array(total)[()]
            for name, (total, *weight) in totals.items()
        }


def _added(name: str, earlier: list[Any] | None, value: jax.Array) -> np.ndarray:
    new = np.array(np.asarray(first_copy(value)).tolist())  # in 64 bits
    if earlier is not None and np.shape(earlier[0]) != new.shape:
        raise ValueError(
            f"The `Summed` metric {name!r} has shape {new.shape} in this batch, and had "
            f"{np.shape(earlier[0])} before. Only its first axis, the rows, may vary."
        )
    return new if earlier is None else new + earlier[0]


class _Pending(NamedTuple):
    result: StepResult
    averages: Averages | None
    phases: list[str | None]
    slots: Sequence[Slot]


class PendingSteps:
    """Reports skipped steps. Raises for a failed check, and after `limit` of them in a row."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._pending: deque[_Pending] = deque()
        #: By step, its call in each phase.
        self._launches: dict[int, list[Launch]] = {}

    def add(self, result: StepResult, averages: Averages | None, launches: Launches) -> None:
        """`averages` gets the step's figures once it is done, unless it was skipped."""
        first, *_ = self._launches[result.step] = list(launches.values())
        self._pending.append(
            _Pending(result, averages, list(launches), first.trace.forward.skeleton.slots)
        )

    def clear(self) -> None:
        self._pending.clear()
        self._launches.clear()

    def without_launches(self) -> "PendingSteps":
        """The same queue, for a trainer's finalizer. A launch holds the loss, which may hold it."""
        view = copy.copy(self)
        view._launches = {}
        return view

    def settle(self, leaving: int = 0, locate: Locate | None = None) -> None:
        """With `locate`, any skipped step raises."""
        while len(self._pending) > leaving:
            step = self._pending.popleft()
            launches = self._launches.pop(step.result.step, [])
            if not step.result.skipped:
                if step.averages is not None:
                    step.averages.add(step.result._report.means)
            elif error := self._report(step, launches, locate):
                # Later skipped steps have the same cause, so they must not raise a second time.
                for later in [later for later in self._pending if later.result.skipped]:
                    self._pending.remove(later)
                    self._launches.pop(later.result.step, None)
                raise error

    def _report(
        self, step: _Pending, launches: list[Launch], locate: Locate | None
    ) -> Exception | None:
        """Warns of a skipped step, or gives the error for it."""
        result = step.result
        report, context = result._report, f" That was in step {result.step}, which changed nothing."
        for checked in report.checked:
            if error := checked.error(float(result.loss), context):
                return error
        found = np.asarray(report.not_finite)
        phase = step.phases[number := int(np.argmax(found != NONE))]
        if found[number] in range(len(step.slots)):
            cause = f"{name_of_slot(step.slots[found[number]])} was not finite"
        else:
            loss = float(first_copy(report.means[figure_name(phase, "loss")].value))
            cause = f"`{phase}/loss` was {loss:.4g}" if phase else f"the loss was {loss:.4g}"
        if found[number] == LOSS and launches and (error := index_error(launches[number], context)):
            return error
        if locate:
            place = (
                locate(launches[number], number) or "an operation that was finite when it ran again"
            )
            return FloatingPointError(f"In step {result.step}, {cause}. That began in {place}.")
        if (in_a_row := int(report.skipped_in_a_row)) >= self._limit:
            return FloatingPointError(
                f"{in_a_row} steps in a row were skipped, up to step {result.step}, where {cause}. "
                "The weights are those of the last good step. Check the data and the learning "
                "rate, or set `jax_debug_nans` to find the operation."
            )
        if in_a_row == 1:
            warn_user(f"Step {result.step} was skipped, because {cause}.", NonFiniteWarning)
        return None
