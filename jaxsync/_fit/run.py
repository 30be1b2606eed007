"""What a trainer keeps from one call of `fit`, `save` or `restore` to the next."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from jaxsync._fit.position import Position
from jaxsync._fit.python_state import PythonState
from jaxsync._hosts import Hosts, expect_preemption
from jaxsync._step import Engine
from jaxsync._storage import Packed


class Restored(NamedTuple):
    path: Path
    steps: int


@dataclass
class Run:
    """An engine, the hosts that train it, and how far `fit` has come."""

    engine: Engine
    hosts: Hosts
    python: PythonState
    position: Position = field(default_factory=Position)
    #: The save under way, or the last one if nobody has looked at its outcome.
    saving: Future[None] | None = None
    #: What the last save of this `fit` wrote. The next one takes over its memory.
    last_copy: Packed | None = None
    #: What the program has restored, until `fit` with checkpoints has gone on from there.
    restored: Restored | None = None
    #: Where `fit` has kept checkpoints.
    directories: set[Path] = field(default_factory=set)
    #: Where `fit` last saved this run, or it was restored from. Only the first host knows.
    saved_in: Path | None = None
    #: In each directory of `fit`'s, the number of the newest checkpoint that this run knows of.
    newest: dict[Path, int] = field(default_factory=dict)
    #: Whether `fit` has finished an epoch, and no save since has succeeded.
    owes_save: bool = False
    is_fitting: bool = False

    def __post_init__(self) -> None:
        expect_preemption()

    @property
    def steps(self) -> int:
        return self.engine.steps + self.position.taken_back

    @contextlib.contextmanager
    def fitting(self) -> Iterator[None]:
        try:
            self.is_fitting = True
            yield
        finally:
            self.is_fitting, self.last_copy = False, None
