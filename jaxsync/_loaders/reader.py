"""Hands out a loader's batches, and finds its way back to any of them."""

import contextlib
import dataclasses
import itertools
import logging
from collections import deque
from collections.abc import Iterable, Iterator

from jaxsync._core import warn_user
from jaxsync._loaders.bookmark import Bookmark, Epoch, Habits, ResumeWarning, merged, storable
from jaxsync._loaders.contents import sample_checksum
from jaxsync._loaders.generators import (
    Generator,
    States,
    are_equal,
    global_generators,
    set_states,
    states_of,
)
from jaxsync._loaders.places import generators_in, place_at, places_in
from jaxsync._loaders.snapshot import LoaderChange, LoaderSnapshot, restorer
from jaxsync._loaders.sources import epoch_listeners, is_dataloader, length_of
from jaxsync._loaders.workers import Workers, has_persistent_workers

#: How many of an epoch's first batches are compared when it is read again.
CHECKED_BATCHES = 4

_log = logging.getLogger("jaxsync")


class Reader:
    """Reads `loader`. `val_loader` matters as well, since it may draw from the same generators.

    To resume, it puts back the state with which the epoch began, then reads and drops the batches
    that were done. If the loader hides some of its state, it reads the earlier epochs again too.
    """

    def __init__(self, loader: Iterable[object], val_loader: object) -> None:
        self.loader, self._val_loader = loader, val_loader
        places = places_in(loader, "loader")
        self._dataloaders = [
            p.value for p in places.values() if p.is_own and is_dataloader(p.value)
        ]
        self._workers: dict[str, Workers] = {}
        seen = set()
        for path, place in (places | places_in(val_loader, "val_loader")).items():
            if has_persistent_workers(place.value) and id(place.value) not in seen:
                seen.add(id(place.value))
                self._workers[path] = Workers(place.value)
        self._mark = Bookmark(Epoch(0))
        self._start = LoaderSnapshot(None)
        self._is_finished = False
        self._iterator: Iterator[object] | None = None
        #: Batches that were read and are not yet trained on.
        self._waiting: deque[object] = deque()
        #: The global generators after the last read, while batches are being checked.
        self._after_read: States | None = None
        self._is_intact = True

    @contextlib.contextmanager
    def opened(self, restarts_workers: bool) -> Iterator[None]:
        """Everything else is called inside this block."""
        with contextlib.ExitStack() as stack:
            states = states_of(generators := self._generators())
            for workers in self._workers.values():
                stack.enter_context(workers.recording())
                if restarts_workers:
                    workers.observe()
            set_states(generators, states)
            yield

    def begin(self, number: int) -> None:
        """Moves to the start of an epoch."""
        self._start, self._mark = LoaderSnapshot(self.loader), self._bookmark_at_start(number)
        self._iterator, self._after_read, self._is_finished = None, None, False
        self._waiting.clear()

    def batches(self) -> Iterator[object]:
        """The rest of the epoch. Call `count_step` once each has been trained on."""
        yield from list(self._waiting)
        while self._read():
            yield self._waiting[-1]

    def count_step(self) -> None:
        if self._waiting:  # else this host has run out of batches before the others
            self._waiting.popleft()
            self._mark.batches += 1
        self._mark.before_read, self._mark.after_step = states_of(global_generators()), {}

    def note_random_state(self) -> None:
        """Call it after a step's callback, which may have drawn from the global generators."""
        self._mark.after_step = states_of(global_generators())

    def finish(self) -> None:
        """Notes what the epoch has changed in the loader, before other code can change more."""
        self._note_changes()
        self._is_finished = True

    @contextlib.contextmanager
    def watching_callback(self) -> Iterator[None]:
        before, habits = LoaderSnapshot(self.loader), self._mark.habits
        yield
        edits, hidden = LoaderSnapshot(self.loader).changes_since(before), habits.hidden()
        edits = {path: change for path, change in edits.items() if path not in hidden}
        habits.by_callbacks = merged(habits.by_callbacks, edits)

    def bookmark(self, epoch: int) -> Bookmark:
        """The place in the epoch under way, or the start of the next if `epoch` is that one."""
        if epoch != self._mark.epoch.number:
            return _with_values(self._bookmark_at_start(epoch), LoaderSnapshot(self.loader))
        self._note_changes()
        return _with_values(self._mark, self._start)

    def is_worth_keeping(self) -> bool:
        """Whether this reader holds state that its bookmark does not."""
        return self._is_intact and bool(self._mark.habits.hidden() or self._mark.habits.lost())

    def can_go_on_with(self, loader: object) -> bool:
        return self._is_intact and loader is self.loader

    def go_on(self, val_loader: object) -> None:
        """Continues where an earlier `fit` left this reader."""
        mark, self._val_loader = self._mark, val_loader
        if mark.after_step or self._iterator is None:
            set_states(global_generators(), mark.after_step or mark.epoch.generators)

    def seek(self, mark: Bookmark) -> None:
        """Moves to a bookmark, and warns if the rows from there on will not be the same."""
        problems = []
        if mark.kind in (None, type(self.loader).__name__):
            problems += [
                f"a callback changed `{p}`, which is not saved" for p in mark.habits.lost()
            ]
        if mark.kind is not None and not self._is_the_loader_of(mark):
            if mark.batches:
                problems.append("the epoch was begun with another loader")
            states = mark.epoch.generators
            shared = {name: states[name] for name in global_generators() if name in states}
            mark = Bookmark(Epoch(mark.epoch.number, shared), batches=mark.batches)
        if mark.earlier:
            _log.warning(
                "Reading %d earlier epoch(s) again to resume, since `%s` holds state that cannot "
                "be saved.",
                len(mark.earlier),
                mark.habits.hidden()[0],
            )
        for index, epoch in enumerate([*mark.earlier, mark.epoch]):
            problems += self._put_back(epoch, mark.habits, is_first=index == 0)
            self._mark = Bookmark(epoch, lengths=mark.lengths, habits=mark.habits)
            self._iterator = None
            self.begin(epoch.number)
            problems += self._drop(mark.batches if epoch is mark.epoch else None, epoch)
        self._mark.earlier, self._mark.settled = mark.earlier, mark.settled
        self._mark.batches, self._mark.before_read = mark.batches, mark.before_read
        set_states(global_generators(), mark.before_read)
        if mark.after_step:  # by then the next batch had been read
            self._read()
            set_states(global_generators(), mark.after_step)
            self.note_random_state()
        if problems:
            warn_user(
                f"The resumed run will not see the rows that it would have seen: {problems[0]}. "
                "Give `fit` the same loader, and let it shuffle with a generator that it holds as "
                "an attribute, or by the epoch that its `set_epoch` is given.",
                ResumeWarning,
            )

    def _read(self) -> bool:
        """Adds the next batch to those that wait. False at the end of the epoch."""
        self._is_intact = False  # an exception ends a generator
        if self._iterator is None:
            self._iterator = iter(())  # the epoch has begun, even if its start raises
            self._iterator = self._start_epoch()
        elif self._after_read and not are_equal(self._after_read, states_of(global_generators())):
            self._after_read = None  # others draw too, so a second reading would differ
        try:
            self._waiting.append(next(self._iterator))
        except StopIteration:
            self._iterator, self._is_intact = iter(()), True
            return False
        self._check(self._waiting[-1])
        self._is_intact = True
        return True

    def _start_epoch(self) -> Iterator[object]:
        for listener in epoch_listeners(*self._dataloaders, self.loader):
            listener.set_epoch(self._mark.epoch.number)  # type: ignore[attr-defined]
        for path, workers in self._workers.items():
            if workers.restart_each_epoch and path.startswith("loader"):
                workers.stop()
        self._after_read = {}
        return iter(self.loader)

    def _check(self, batch: object) -> None:
        if self._after_read is not None:
            (checksums := self._mark.epoch.checksums).append(sample_checksum(batch))
            is_enough = len(checksums) >= CHECKED_BATCHES
            self._after_read = None if is_enough else states_of(global_generators())

    def _drop(self, batches: int | None, original: Epoch) -> list[str]:
        """Reads that many batches, or all. Says so if they are not what they were."""
        for _ in itertools.count() if batches is None else range(batches):
            if not self._read():
                break
            self._waiting.clear()
        then, now = original.checksums[:batches], self._mark.epoch.checksums
        if then == now[: len(then)]:
            self._mark.epoch.checksums, self._after_read = then, None if now else self._after_read
            return []
        return [f"epoch {original.number + 1} now begins with other batches"]

    def _put_back(self, epoch: Epoch, habits: Habits, is_first: bool) -> list[str]:
        places, restorers = places_in(self.loader, "loader"), {}
        for path, stored in epoch.values.items():
            place = place_at(places, path)
            restorers[path] = place and restorer(place, stored, habits.is_in_place(path))
        problems = [f"`{path}` holds other data" for path, found in restorers.items() if not found]
        if not problems:  # all or none, since images and labels may have been shuffled together
            for restore in filter(None, restorers.values()):
                restore()
        for path, states in epoch.workers.items():
            # Reading the earlier epochs again brings the loader's own workers along.
            if path in self._workers and (is_first or not path.startswith("loader")):
                self._workers[path].set_states(states)
        set_states(self._generators(), epoch.generators)
        return problems

    def _bookmark_at_start(self, number: int) -> Bookmark:
        mark, states = self._mark, states_of(self._generators())
        earlier = []
        if mark.habits.hidden() and self._iterator is not None:
            last = _with_values(mark, self._start).epoch
            if mark.earlier:  # keep it small: the states that the epoch drew from are enough
                drawn = {
                    n: s for n, s in last.generators.items() if not are_equal(s, states.get(n))
                }
                last = dataclasses.replace(last, generators=drawn, workers={})
            earlier = [*mark.earlier, last]
        workers = {path: workers.states() for path, workers in self._workers.items()}
        lengths = list(dict.fromkeys([*mark.lengths, length_of(self.loader)]))
        epoch = Epoch(number, states, workers=workers)
        settled = [] if mark.habits.hidden() else storable(mark.habits.by_loader)
        return Bookmark(epoch, type(self.loader).__name__, lengths, mark.habits, earlier, settled)

    def _note_changes(self) -> None:
        if self._iterator is None or self._is_finished:
            return
        changes = LoaderSnapshot(self.loader).changes_since(self._start)
        for path, workers in self._workers.items():
            is_hidden = workers.is_iterable or self._mark.epoch.workers.get(path) == []
            if is_hidden and path.startswith("loader") and not workers.restart_each_epoch:
                changes[f"{path}.persistent_workers"] = LoaderChange.HIDDEN
        self._mark.habits.by_loader = merged(self._mark.habits.by_loader, changes)

    def _is_the_loader_of(self, mark: Bookmark) -> bool:
        return mark.kind == type(self.loader).__name__ and length_of(self.loader) in mark.lengths

    def _generators(self) -> dict[str, Generator]:
        places = places_in(self.loader, "loader") | places_in(self._val_loader, "val_loader")
        return generators_in(places)


def _with_values(mark: Bookmark, start: LoaderSnapshot) -> Bookmark:
    """A copy, with the values at the epoch's start of all that is known to change."""
    habits = dataclasses.replace(mark.habits)
    # What changes along with hidden state must not be set apart from it.
    own = mark.settled if habits.hidden() else storable(habits.by_loader)
    stored = {path: start.store(path) for path in [*own, *storable(habits.by_callbacks)]}
    values = {path: value for path, value in stored.items() if value is not None}
    epoch = dataclasses.replace(mark.epoch, values=values, checksums=list(mark.epoch.checksums))
    return dataclasses.replace(mark, epoch=epoch, habits=habits)
