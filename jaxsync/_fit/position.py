"""How far `fit` has come, down to the batch."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from jaxsync._fit.history import History
from jaxsync._loaders import Bookmark, Reader
from jaxsync._step import Averages


class EarlyStop(NamedTuple):
    """`on_epoch` has ended the run."""

    callback: str
    #: How long the run was to be.
    length: int
    unit: str = "epochs"


@dataclass
class Position:
    history: History = field(default_factory=History)
    #: The steps of the unfinished epoch, and their figures.
    batches: int = 0
    averages: Averages = field(default_factory=Averages)
    #: The finished passes over the loader.
    passes: int = 0
    #: The steps that a callback has undone, by restoring earlier weights. They still count.
    taken_back: int = 0
    early_stop: EarlyStop | None = None
    #: The steps of the checkpoint that was restored for this run to start from, if one was.
    started_from: int | None = None
    #: This host's place in its loader. While there is a `reader`, that one knows better.
    bookmark: Bookmark | None = None
    reader: Reader | None = None
    #: Of the last `fit`. It is not saved, so a restored position is always resumed.
    was_run_of_its_own: bool = False

    def own_bookmark(self) -> Bookmark | None:
        return self.reader.bookmark(self.passes) if self.reader else self.bookmark

    def to_json(self, bookmarks: list[Bookmark | None]) -> dict[str, object]:
        return {
            "history": dict(self.history.since(0)),
            "batches": self.batches,
            "averages": dict(self.averages.totals),
            "passes": self.passes,
            "taken_back": self.taken_back,
            "early_stop": self.early_stop,
            "started_from": self.started_from,
            "bookmarks": [mark and mark.to_json() for mark in bookmarks],
        }

    @classmethod
    def from_json(cls, data: dict[str, Any], host: int) -> Self:
        mark = data["bookmarks"][host % len(data["bookmarks"])]
        return cls(
            history := History(data["history"]),
            data["batches"],
            Averages(data["averages"]),
            data.get("passes", history.epochs),
            data.get("taken_back", 0),
            data["early_stop"] and EarlyStop(*data["early_stop"]),
            data["started_from"],
            mark and Bookmark.from_json(mark),
        )
