"""The results of training steps, read a few steps late so that no step waits for the device."""

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import NamedTuple

import jax

from jaxsync._core import first_copy, warn_user
from jaxsync._parallel import Mean

#: How many steps may be under way before the oldest is waited for and checked.
LAG = 4


class NonFiniteWarning(RuntimeWarning):
    """A step was skipped, since its loss, gradients or statistics held a NaN or an infinity."""


class StepReport(NamedTuple):
    """What the devices return from a step, beside the new state."""

    means: dict[str, Mean]
    skipped_in_a_row: jax.Array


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
        listed = ", ".join(f"{name}={float(value):.4g}" for name, value in values.items())
        return f"StepResult(step={self.step}, {listed}{', skipped' if self.skipped else ''})"


class Averages:
    """The weighted averages of the losses and metrics of many batches, in float64."""

    def __init__(self, totals: Mapping[str, list[float]] | None = None) -> None:
        self.totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0], totals or {})

    def add(self, means: Mapping[str, Mean]) -> None:
        for name, (value, weight) in means.items():
            self.totals[name][0] += float(value) * float(weight)
            self.totals[name][1] += float(weight)

    def values(self) -> dict[str, float]:
        totals = {"loss": (float("nan"), 1.0), **self.totals}  # NaN if every step was skipped
        return {name: total / (weight or 1) for name, (total, weight) in totals.items()}


class PendingSteps:
    """Reports skipped steps, and raises after `limit` of them in a row."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._pending: deque[tuple[StepResult, Averages | None]] = deque()

    def add(self, result: StepResult, averages: Averages | None) -> None:
        """`averages` gets the step's figures once it is done, unless it was skipped."""
        self._pending.append((result, averages))

    def clear(self) -> None:
        self._pending.clear()

    def settle(self, leaving: int = 0) -> None:
        while len(self._pending) > leaving:
            result, averages = self._pending.popleft()
            means, in_a_row = result._report.means, int(result._report.skipped_in_a_row)
            if not in_a_row:
                if averages is not None:
                    averages.add(means)
                continue
            cause = f"the loss was {float(result.loss):.4g}"
            if jax.numpy.isfinite(result.loss):
                cause = "a gradient or a batch statistic was not finite"
            if in_a_row >= self._limit:
                # Later skipped steps continue this streak, so they must not raise a second time.
                self._pending = deque(entry for entry in self._pending if not entry[0].skipped)
                raise FloatingPointError(
                    f"{in_a_row} steps in a row were skipped, up to step {result.step}, where "
                    f"{cause}. The weights are those of the last good step. Check the data, or "
                    "lower the learning rate."
                )
            if in_a_row == 1:
                warn_user(f"Step {result.step} was skipped, because {cause}.", NonFiniteWarning)
