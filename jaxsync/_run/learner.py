"""All that the loop over epochs and the checkpoints know of the model and its optimizers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeAlias

import jax

from jaxsync._core import Array
from jaxsync._run.hosts import HostBatch, Hosts
from jaxsync._run.position import Position
from jaxsync._run.step_result import Averages, StepResult

Json: TypeAlias = "Mapping[str, Json] | Sequence[Json] | str | float | bool | None"

ArrayTypes = Mapping[str, jax.ShapeDtypeStruct]


class LearnerState(NamedTuple):
    """Everything that a learner needs to continue, with no device axis."""

    arrays: Mapping[str, Array]
    #: `seed`, `steps`, `skipped` and `skipped_in_a_row`.
    counters: Mapping[str, int]
    #: What lives on the host, such as a scheduler's state. Empty for a plain Optax trainer.
    extras: Mapping[str, Json]


class Learner(Protocol):
    @property
    def steps(self) -> int:
        """The steps taken so far, skipped ones included."""

    def step(self, batch: HostBatch, averages: Averages | None = None) -> StepResult:
        """Starts one update. `averages` gets its figures once it is done, unless it is skipped."""

    def settle(self) -> None:
        """Waits for the steps that are under way, and reports those that were skipped."""

    def learning_rates(self) -> dict[str, float]:
        """The rates of the next step, where they are known, under names that start with `lr`."""

    def export_state(self) -> LearnerState:
        """Every host must call it. The next step may delete the arrays, so copy them first."""

    def mismatches(self, arrays: ArrayTypes, extras: Mapping[str, Json]) -> list[str]:
        """Why such a state cannot be loaded, one phrase for each reason. Changes nothing."""

    def load_state(self, state: LearnerState) -> None:
        """Continues from a state that has no `mismatches`. Every host must call it."""


@dataclass
class Run:
    """A learner, the hosts that train it, and how far `fit` has come."""

    learner: Learner
    hosts: Hosts
    position: Position = field(default_factory=Position)


def type_mismatches(stored: ArrayTypes, own: ArrayTypes) -> list[str]:
    """The names, dtypes and shapes in which a checkpoint's arrays differ from a learner's."""
    problems = [f"it lacks `{name}`" for name in own if name not in stored]
    for name, array in stored.items():
        if name not in own:
            problems.append(f"the trainer has no `{name}`")
        elif (there := _described(array)) != (here := _described(own[name])):
            problems.append(f"`{name}` is {there} there and {here} here")
    return problems


def _described(array: jax.ShapeDtypeStruct) -> str:
    return f"{array.dtype.name}{list(array.shape)}"
