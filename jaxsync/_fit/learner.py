"""All that the loop over epochs and the checkpoints know of the model and its optimizers."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol, TypeAlias

import jax

from jaxsync._core import Array
from jaxsync._fit.hosts import HostBatch, Hosts
from jaxsync._fit.model_edits import ModelEdits
from jaxsync._fit.position import Position
from jaxsync._fit.preemption import expect_preemption
from jaxsync._fit.step_result import Averages, StepResult
from jaxsync._parallel import ShardedArray
from jaxsync._storage import Job, Packed

Json: TypeAlias = "Mapping[str, Json] | Sequence[Json] | str | float | bool | None"

#: A learning rate. As an array it may still be being computed.
Rate: TypeAlias = float | jax.Array

ArrayTypes = Mapping[str, jax.ShapeDtypeStruct]


class LearnerState(NamedTuple):
    """Everything that a learner needs to continue, with no device axis."""

    #: A sharded one has all its parts on this host.
    arrays: Mapping[str, Array | ShardedArray]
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

    def learning_rates(self) -> dict[str, Rate]:
        """The last step's known rates, under names that start with `lr`. Waits for nothing."""

    def export_state(self) -> LearnerState:
        """Every host must call it. The next step may delete the arrays, so copy them first."""

    def mismatches(self, arrays: ArrayTypes, extras: Mapping[str, Json]) -> list[str]:
        """Why such a state cannot be loaded, one phrase for each reason. Changes nothing."""

    def load_state(self, state: LearnerState) -> None:
        """Continues from a state that has no `mismatches`. Every host must call it."""


class Restored(NamedTuple):
    path: Path
    steps: int


@dataclass
class Run:
    """A learner, the hosts that train it, and how far `fit` has come."""

    learner: Learner
    hosts: Hosts
    model_edits: ModelEdits
    position: Position = field(default_factory=Position)
    #: The save under way, or the last one if nobody has looked at its outcome.
    saving: Job | None = None
    #: What the last save of this `fit` wrote. The next one takes over its memory.
    last_copy: Packed | None = None
    #: What the program has restored, until `fit` with checkpoints has gone on from there.
    restored: Restored | None = None
    #: Where `fit` has kept checkpoints.
    directories: set[Path] = field(default_factory=set)
    is_fitting: bool = False

    def __post_init__(self) -> None:
        expect_preemption()

    @contextlib.contextmanager
    def fitting(self) -> Iterator[None]:
        try:
            self.is_fitting = True
            with self.model_edits.watching():
                yield
        finally:
            self.is_fitting, self.last_copy = False, None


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
