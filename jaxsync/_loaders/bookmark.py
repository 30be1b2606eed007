"""One host's place in its loader, in a form that a checkpoint can hold."""

from dataclasses import dataclass, field
from typing import Any, Self

from jaxsync._loaders.generators import States
from jaxsync._loaders.snapshot import LoaderChange, Stored
from jaxsync._loaders.workers import WorkerStates

#: The paths of the generators that format 1 knew by number.
_FORMAT_1_PATHS = {
    "loader 0": "loader.generator",
    "loader 1": "loader.sampler.generator",
    "loader 2": "loader.batch_sampler.sampler.generator",
}


class ResumeWarning(UserWarning):
    """A resumed run will differ from one that was never interrupted. The message says in what."""


@dataclass
class Epoch:
    """The state with which an epoch began, and what its first batches held."""

    number: int
    generators: States = field(default_factory=dict)
    values: dict[str, Stored] = field(default_factory=dict)
    workers: dict[str, WorkerStates] = field(default_factory=dict)
    checksums: list[int] = field(default_factory=list)


@dataclass
class Habits:
    """What has changed in a loader during the run, by path."""

    by_loader: dict[str, LoaderChange] = field(default_factory=dict)
    by_callbacks: dict[str, LoaderChange] = field(default_factory=dict)

    def hidden(self) -> list[str]:
        """The paths whose state comes back only if the loader is read again."""
        changes = self.by_loader
        stored = storable(changes)
        hidden = [path for path, change in changes.items() if change == LoaderChange.HIDDEN]
        # An assignment may say which file is open, or what is cached.
        if LoaderChange.ASSIGNED in changes.values():
            hidden += [path for path, change in changes.items() if change == LoaderChange.FILLED]
        # Below a shuffled list, a path does not always name the same object.
        return hidden + [path for path in stored if path.startswith(tuple(f"{p}[" for p in stored))]

    def lost(self) -> list[str]:
        """The paths at which a callback put something that cannot be stored."""
        return sorted(self.by_callbacks.keys() - storable(self.by_callbacks))

    def is_in_place(self, path: str) -> bool:
        return LoaderChange.ASSIGNED not in (self.by_loader.get(path), self.by_callbacks.get(path))


def storable(changes: dict[str, LoaderChange]) -> list[str]:
    return [
        path
        for path, change in changes.items()
        if change in (LoaderChange.ASSIGNED, LoaderChange.EDITED)
    ]


def merged(old: dict[str, LoaderChange], new: dict[str, LoaderChange]) -> dict[str, LoaderChange]:
    """For each path, the change that is harder to repeat."""
    order = list(LoaderChange).index
    return old | {path: max(new[path], old.get(path, new[path]), key=order) for path in new}


@dataclass
class Bookmark:
    epoch: Epoch
    #: The loader's class and the lengths that it has had, to tell it from another loader.
    kind: str | None = None
    lengths: list[int | None] = field(default_factory=list)
    habits: Habits = field(default_factory=Habits)
    #: The earlier epochs that must be read again, if the loader hides some state.
    earlier: list[Epoch] = field(default_factory=list)
    #: The paths of the values that the loader changed before it hid any state.
    settled: list[str] = field(default_factory=list)
    #: The batches of `epoch` that were trained on.
    batches: int = 0
    #: The global generators before the next batch was read, and once the step's callback had run.
    before_read: States = field(default_factory=dict)
    after_step: States = field(default_factory=dict)

    def to_json(self) -> dict[str, object]:
        parts = {"epoch": vars(self.epoch), "earlier": [vars(epoch) for epoch in self.earlier]}
        return vars(self) | parts | {"habits": vars(self.habits)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        habits = {
            name: {path: LoaderChange(change) for path, change in changes.items()}
            for name, changes in data["habits"].items()
        }
        parts: dict[str, Any] = {
            "epoch": Epoch(**data["epoch"]),
            "earlier": [Epoch(**epoch) for epoch in data["earlier"]],
            "habits": Habits(**habits),
        }
        return cls(**data | parts)

    @classmethod
    def from_format_1(cls, states: States, epoch: int, batches: int) -> Self:
        generators = {_FORMAT_1_PATHS.get(name, name): state for name, state in states.items()}
        return cls(Epoch(epoch, generators), batches=batches)
