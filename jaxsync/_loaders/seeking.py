"""Brings a new reader to a bookmark, by the quickest way that gives the saved run's next batch.

Say that a run was saved after 2 batches of its fourth epoch. These ways are tried in turn:

1. A loader that saves itself is given its state. Nothing is read again.
2. The generators and values with which epoch 4 began are put back, and 2 batches are dropped.
3. The loader has state that was not saved, such as a generator inside a C library. Only reading
   moves that forward, so epochs 1 to 3 are read again, and then way 2 is taken. If way 2 has failed
   before, it is read to its end, and stands in for epoch 1.

A run that is counted in steps validates in the middle of an epoch. What such a break drew from the
generators, or set in the loader, is done again between the same two batches.
"""

import logging
import threading
from collections import deque
from dataclasses import replace

from jaxsync._changes import ResumeWarning, Stored, lost_in, merged, set_generator_states
from jaxsync._core import warn_user
from jaxsync._loaders.bookmark import Bookmark, Epoch
from jaxsync._loaders.reader import Reader
from jaxsync._loaders.sources import is_dataloader, length_of
from jaxsync._watch import global_generators

_log = logging.getLogger("jaxsync")


def seek(reader: Reader, mark: Bookmark, is_in_epoch: bool = True) -> dict[str, Stored]:
    """Warns if the rows from there on will not be those of the saved run.

    Between two epochs, a run may go on with another loader, from that one's first batch.
    Returns what callbacks had set in the loader, and could not be put back.
    """
    loader, epoch, problems = reader.loader, mark.epochs[-1], []
    is_same_kind = mark.kind == type(loader).__name__
    if mark.kind and not (is_same_kind and length_of(loader) in mark.lengths):
        batches = mark.batches * is_in_epoch
        problems += ["the epoch was begun with another loader"] if batches else []
        states = {name: x for name, x in epoch.generators.items() if name in global_generators()}
        mark = Bookmark([Epoch(epoch.number, states)], batches=batches)
    search = _Search(reader, mark)
    is_found = search.run()
    edits = dict(epoch.values) if is_same_kind else {}
    for _, values in epoch.breaks.values() if is_same_kind else ():
        edits |= values
    unbuilt = [path for path in search.failed if path in edits and edits[path][0] != "order"]
    lost = {path: edits[path] for path in [*lost_in(edits), *unbuilt]}
    problems += [f"`{path}` holds other data" for path in search.failed]
    problems += [] if is_found else ["the loader gives other batches now"]
    now = reader.mark
    reader.mark = replace(
        mark,
        epochs=[*mark.epochs[:-1], replace(mark.epochs[-1], own_state=now.epochs[-1].own_state)],
        kind=now.kind,
        lengths=mark.lengths or now.lengths,
        before_read=mark.before_read or now.before_read,
        source=now.source,
    )
    if problems and not lost:
        warn_user(
            f"The resumed run will not see the rows that it would have seen: {problems[0]}. "
            "Give `fit` the same loader, and let it draw from generators that have a seed.",
            ResumeWarning,
        )
    return lost


class _Search:
    """Each method that reads returns whether the batches were those of the saved run."""

    def __init__(self, reader: Reader, mark: Bookmark) -> None:
        self._reader, self._mark = reader, mark
        *self._earlier, self._epoch = mark.epochs
        self._is_between_epochs = (
            bool(self._earlier) and self._epoch.first is None and not mark.batches
        )
        #: The paths whose values could not be put back.
        self.failed: list[str] = []

    def run(self) -> bool:
        mark, earlier, can_ask = self._mark, self._earlier, self._epoch.own_state is not None
        # A later epoch changes these first, so the earlier ones do not hold them.
        fresh = self._reader.values().store(merged(mark.by_loader, mark.by_callbacks))
        if self._ask():
            return True
        if not earlier:
            return self._reread(may_give_up=can_ask) or self._fall_back()
        if not mark.hidden:
            if self._try_last_epoch() and self._reread(may_give_up=True):
                return True
            self._read_to_end()
            earlier = earlier[1:]
            self._reader.values().restore(fresh)
        cause = f"`{mark.hidden[0]}`" if mark.hidden else "the loader"
        message = "Reading %d earlier epoch(s) again to resume, since %s holds unsaved state."
        _log.warning(message, len(self._earlier), cause)
        is_same = all(self._begin(x, x is earlier[0]) and self._read_to_end() for x in earlier)
        is_checked = bool(earlier) or not self._is_between_epochs
        has_arrived = self._reread(may_give_up=can_ask, sets_workers=False)
        return (is_same and is_checked and has_arrived) or self._fall_back()

    def _ask(self) -> bool:
        """Way 1. Between two epochs, the loader is brought to the end of the one before."""
        epoch = self._earlier[-1] if self._is_between_epochs else self._epoch
        if epoch.own_state is None:
            return False
        edits = {path: x for path, x in epoch.values.items() if path in self._mark.by_callbacks}
        self._put_back(replace(epoch, values=edits, workers={}), sets_workers=False)
        for count in epoch.breaks:
            if self._is_between_epochs or int(count) < self._mark.batches:
                self._redo_break(count)
        try:
            self._reader.open_epoch(epoch.own_state)
        except Exception as error:  # Grain, for one, refuses the state if a `repr` differs
            _log.warning("The loader refuses the state that it gave: %r", error)
            return False
        if self._is_between_epochs:
            return not self._reader.read_ahead() and self._reread(may_give_up=False)
        return self._arrive()

    def _fall_back(self) -> bool:
        """No way gives the same batches. What the loader says of itself is then the closest."""
        if self._epoch.own_state is not None:
            self._ask()
        return False

    def _try_last_epoch(self) -> bool:
        """A run that ended never read its next batch, so its last epoch's first one is compared."""
        reader, last = self._reader, self._earlier[-1]
        if not self._is_between_epochs or self._mark.source == id(reader.loader):
            return True
        threads = set(threading.enumerate())
        if not self._begin(last, sets_workers=True):
            return False
        # Any new loader repeats the run's first epoch. And a thread that reads ahead must not be
        # left to draw from the generators.
        has_thread = set(threading.enumerate()) - threads and not is_dataloader(reader.loader)
        return self._read_to_end() if has_thread or len(self._earlier) == 1 else True

    def _reread(self, may_give_up: bool, sets_workers: bool = True) -> bool:
        """Way 2."""
        is_same = self._begin(self._epoch, sets_workers)
        if may_give_up and not is_same:
            return False
        for _ in range(self._mark.batches):
            self._reader.read_ahead()
            self._drop()
        return self._arrive() and is_same

    def _begin(self, epoch: Epoch, sets_workers: bool) -> bool:
        self._put_back(epoch, sets_workers)
        if epoch.first is not None:
            self._reader.read_ahead()
        return epoch.first == self._reader.upcoming()

    def _arrive(self) -> bool:
        """Reads the next batch as the saved run did, between the draws of a step's callback."""
        reader, mark = self._reader, self._mark
        if mark.before_read and not reader.waiting:
            reader.ensure_open()  # those states are from after any shuffle at the epoch's start
            reader.set_states(mark.before_read)
        if mark.upcoming is not None or mark.after_step:
            reader.read_ahead()
        self._redo_break(mark.batches)
        reader.set_states(mark.after_step)
        return mark.upcoming in (None, reader.upcoming())

    def _read_to_end(self) -> bool:
        while self._reader.read_ahead():
            self._drop()
        deque(self._reader.val_loader or (), maxlen=0)
        return True

    def _drop(self) -> None:
        """Passes over the batch that has been read."""
        self._redo_break(self._reader.mark.batches)
        self._reader.count_step()

    def _redo_break(self, count: int | str) -> None:
        """What a validation and `on_epoch` did after that many batches, if there were any."""
        states, values = self._breaks.get(str(count), ({}, {}))
        if states:
            self._reader.set_states(states)
        if values:
            self.failed += self._reader.values().restore(values, self._reader.others)

    def _put_back(self, epoch: Epoch, sets_workers: bool) -> None:
        """Reading earlier epochs brings the loader's own workers along, so they are set once."""
        reader, self._breaks = self._reader, epoch.breaks
        reader.forget()
        self.failed = reader.values().restore(epoch.values, reader.others)
        for path, states in epoch.workers.items():
            if path in reader.workers and (sets_workers or not path.startswith("loader")):
                reader.workers[path].set_states(states)
        set_generator_states(reader.generators(), epoch.generators)
        reader.begin(epoch.number)
