"""One host's place in its loader, in a form that a checkpoint can hold."""

from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

from jaxsync._changes import Changes, Stored

#: Of random generators, by path.
States: TypeAlias = dict[str, Any]
#: Each worker's. None if they do not run, and empty if they run unobserved.
WorkerStates: TypeAlias = list[States] | None

#: In place of the checksum of a batch after the last.
END = -1


@dataclass
class Epoch:
    """The state with which a pass over the loader began."""

    number: int
    generators: States = field(default_factory=dict)
    #: Those that are known to change.
    values: dict[str, Stored] = field(default_factory=dict)
    workers: dict[str, WorkerStates] = field(default_factory=dict)
    #: The checksum of its first batch, once that has been read.
    first: int | None = None
    #: What a loader that saves itself said last in this epoch, before the next batch was read.
    own_state: Stored | None = None
    #: What validation and `on_epoch` changed in its middle, by the number of batches done: the
    #: states of generators, and the loader's values.
    breaks: dict[str, tuple[States, dict[str, Stored]]] = field(default_factory=dict)


@dataclass
class Bookmark:
    #: The last is the one under way.
    epochs: list[Epoch]
    #: The loader's class and the lengths that it has had, to tell it from another loader.
    kind: str | None = None
    lengths: list[int | None] = field(default_factory=list)
    #: What has changed in the loader during the run.
    by_loader: Changes = field(default_factory=dict)
    by_callbacks: Changes = field(default_factory=dict)
    #: The paths whose state comes back only if the loader is read again from the start.
    hidden: list[str] = field(default_factory=list)
    #: The batches of this epoch that were trained on, and the checksum of the next if it was read.
    batches: int = 0
    upcoming: int | None = None
    #: The generators and numbers that others change too: before that read, and after `on_step`.
    before_read: States = field(default_factory=dict)
    after_step: States = field(default_factory=dict)
    #: The `id` of the loader, if it was read in this process.
    source: int | None = None

    def to_json(self) -> dict[str, object]:
        return vars(self) | {"epochs": list(map(vars, self.epochs)), "source": None}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return replace(cls(**data), epochs=[Epoch(**epoch) for epoch in data["epochs"]])
