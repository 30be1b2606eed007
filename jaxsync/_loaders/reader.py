"""Hands out a loader's batches, and keeps a bookmark from which `seeking.py` finds the next one."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from jaxsync._changes import (
    SCALARS,
    Change,
    Changes,
    Stored,
    Values,
    are_equal,
    checksum,
    generator_states,
    generators_in,
    lost_in,
    merged,
    set_generator_states,
    slots_in,
)
from jaxsync._core import is_array
from jaxsync._loaders.bookmark import END, Bookmark, Epoch, States
from jaxsync._loaders.sources import epoch_listeners, is_dataloader, length_of, own_state, reopened
from jaxsync._loaders.workers import Workers, has_persistent_workers
from jaxsync._watch import is_immutable, is_same

#: How many epochs a bookmark remembers, unless it is known that all must be read again.
MAX_EPOCHS = 100
#: How many values of data, such as images, it holds. Indices do not count.
MAX_DATA = 2**16


class _Break(NamedTuple):
    """How things stood before a validation and its `on_epoch`."""

    mark: Bookmark
    states: States
    values: Values | None


class Reader:
    """Reads `loader`, one batch ahead of the step.

    Args:
        val_loader: It may draw from the same generators.
        others: What the loss and the callbacks reach, by path: generators that they may share with
            the loader, and objects that a callback may give it.
        asks_loader: Whether a loader that can save itself is asked to, before each batch.
    """

    def __init__(
        self,
        loader: Iterable[object],
        val_loader: Iterable[object] | None,
        others: dict[str, object],
        asks_loader: bool,
    ) -> None:
        self.loader, self.val_loader, self.others = loader, val_loader, others
        self._asks_loader = asks_loader
        slots = slots_in({"loader": loader, "val_loader": val_loader})
        first_paths = {id(slot.value): path for path, slot in reversed(slots.items())}
        found = {path: slots[path].value for path in reversed(first_paths.values())}
        self._dataloaders = [x for path, x in found.items() if is_dataloader(x) and _is_own(path)]
        self.workers = {path: Workers(x) for path, x in found.items() if has_persistent_workers(x)}
        self.mark = Bookmark([])
        #: The batches that were read and are not yet trained on: one, or none.
        self.waiting: list[object] = []
        #: What an epoch that was cut short took from an iterator. The next one begins with it.
        self.unused: list[object] = []
        self._iterator: Iterator[object] | None = None
        self._has_ended = self._is_finished = False
        self._is_intact = True
        self._break: _Break | None = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Everything else is called inside this block."""
        with contextlib.ExitStack() as stack:
            states = generator_states(generators := self.generators())
            for workers in self.workers.values():
                stack.enter_context(workers.recording())
                if self._asks_loader:
                    workers.observe()
            set_generator_states(generators, states)
            yield

    def begin(self, number: int) -> None:
        """Moves to the start of an epoch."""
        self.unused += self.waiting if isinstance(self.loader, Iterator) else []
        self.mark, self._start = self._bookmark_at_start(number), self.values()
        self._iterator, self._has_ended, self._is_finished, self.waiting = None, False, False, []
        self._generators = generators_in(self._start.slots)
        # Only these are put back in the middle of an epoch: a thread may be using the others.
        shared = {id(value) for value in self.others.values()}
        self._shared = {path: x for path, x in self._generators.items() if id(x) in shared}
        self._settings = {
            path: slot.place
            for path, slot in self._start.slots.items()
            if slot.place and type(slot.value) in SCALARS and _is_own(path)
            if id(slot.holder) in shared or id(self.loader) in shared
        }

    def forget(self) -> None:
        """Drops the iterator, whose `finally` may change the loader, and the earlier epochs."""
        self._iterator, self.mark, self.waiting = None, Bookmark([]), []

    def batches(self) -> Iterator[object]:
        """The rest of the epoch. Call `count_step` once each has been trained on."""
        while self.read_ahead():
            yield self.waiting[0]

    def read_ahead(self) -> bool:
        """Reads the next batch, unless it is waiting. False at the end of the epoch."""
        self.ensure_open()
        if not (self.waiting or self._has_ended):
            self._is_intact = False  # an exception ends a generator
            with contextlib.suppress(StopIteration):
                self.waiting = [next(self._iterator)]  # type: ignore[arg-type]
            self._has_ended, self._is_intact = not self.waiting, True
            if (epoch := self.mark.epochs[-1]).first is None and not self.mark.batches:
                epoch.first, self.mark.after_step = self.upcoming(), self._states(self._shared)
        return bool(self.waiting)

    def ensure_open(self) -> None:
        if self._iterator is None:
            self.open_epoch()

    def open_epoch(self, state: Stored | None = None) -> None:
        """At its first batch, or where a loader that saves itself was in `state`."""
        # The epoch has begun, even if this raises.
        self._iterator, self._is_intact = iter(()), False
        for listener in epoch_listeners(*self._dataloaders, self.loader):
            listener.set_epoch(self.mark.epochs[-1].number)  # type: ignore[attr-defined]
        for path, workers in self.workers.items():
            if workers.restart_each_epoch and path.startswith("loader"):
                workers.stop()
        iterator = reopened(self.loader, state) if state else iter(self.loader)
        self._iterator = itertools.chain(self.unused, iterator) if self.unused else iterator
        self.unused = []
        self._note_place()

    def upcoming(self) -> int | None:
        """The checksum of the next batch, if that has been read."""
        return checksum(self.waiting[0]) if self.waiting else END if self._has_ended else None

    def count_step(self) -> None:
        if self.waiting:  # else this host has run out of batches before the others
            self.waiting = []
            self.mark.batches += 1
            self._note_place()

    @contextlib.contextmanager
    def watching_step(self) -> Iterator[None]:
        """Around a step's callback, which may draw from the loader's generators or set a number."""
        before, mark = {path: place.read() for path, place in self._settings.items()}, self.mark
        try:
            yield
        finally:
            edited = [
                path for path, x in before.items() if not is_same(self._settings[path].read(), x)
            ]
            mark.by_callbacks = mark.by_callbacks | dict.fromkeys(
                edited, Change.ALTERED | Change.ASSIGNED
            )
            mark.before_read = mark.before_read | {path: before[path] for path in edited}
            mark.after_step = self._states(self._shared)

    def set_states(self, states: States) -> None:
        """Those of the bookmark, in the middle of an epoch."""
        set_generator_states(self.generators(), states)
        for path in states.keys() & self._settings.keys():
            self._settings[path].assign(states[path])

    def finish(self) -> None:
        """Notes what the epoch has changed in the loader, before other code can change more."""
        self._note_changes()
        self._is_finished = True

    def others_states(self) -> States:
        """Of the generators that validation and callbacks may draw from."""
        validating = generators_in(slots_in({"val_loader": self.val_loader}))
        shared = set(map(id, [*validating.values(), *self.others.values()]))
        return generator_states({p: x for p, x in self.generators().items() if id(x) in shared})

    def begin_break(self, states: States, has_callback: bool) -> None:
        """Before `on_epoch`. `states` are the `others_states` from before the validation."""
        # In the middle of a pass, a thread of the loader's own may be changing it.
        shared = {id(value) for value in self.others.values() if not is_immutable(value)}
        is_shared = any(id(slot.value) in shared for slot in self._start.slots.values())
        may_edit = has_callback and (self._is_finished or is_shared)
        self._break = _Break(self.mark, states, self.values() if may_edit else None)

    def end_break(self) -> None:
        self._note_break()
        self._break = None

    def cancel_break(self) -> None:
        self.mark, self._break = self._break.mark if self._break else self.mark, None

    def bookmark(self, number: int) -> Bookmark:
        """The place in the epoch under way, or the start of the next if `number` is that one."""
        self._note_break()
        if number != self.mark.epochs[-1].number:
            return self._with_values(self._bookmark_at_start(number), self.values())
        self._note_changes()
        return replace(self._with_values(self.mark, self._start), upcoming=self.upcoming())

    def is_worth_keeping(self, always: bool) -> bool:
        """Whether this reader can go on, and holds state that its bookmark does not."""
        lost = lost_in(self._start.store(self.mark.by_callbacks, self.others))
        return self._is_intact and bool(always or self.mark.hidden or lost)

    def go_on(self) -> None:
        """Continues where an earlier `fit` left this reader."""
        states = self.mark.epochs[-1].generators if self._iterator is None else self.mark.after_step
        set_generator_states(self._shared, states)

    def values(self) -> Values:
        return Values({"loader": self.loader})

    def generators(self) -> dict[str, Any]:
        return generators_in(slots_in({"loader": self.loader, "val_loader": self.val_loader}))

    def _note_place(self) -> None:
        """Before a batch is read."""
        state = own_state(self.loader, self._iterator) if self._asks_loader else None
        self.mark.epochs[-1].own_state, self.mark.after_step = state, {}
        self.mark.before_read = self._states(self._generators if state else self._shared)

    def _states(self, generators: dict[str, Any]) -> States:
        edited = self.mark.by_callbacks.keys() & self._settings.keys()
        values = {path: self._settings[path].read() for path in edited}
        return generator_states(generators) | {
            p: x for p, x in values.items() if type(x) in SCALARS
        }

    def _note_break(self) -> None:
        """Enters in the bookmark what the break under way has changed so far."""
        if self._break is None:
            return
        (mark, states, before), edits, stored = self._break, Changes(), {}
        if before:
            # An iterator always counts as changed. A list outside the loader that grows is a log.
            now, always = self.values(), before.changes_since(before)
            edits = {
                path: change
                for path, change in now.changes_since(before).items()
                if path not in always
                and (_is_own(path) or change & ~Change.ASSIGNED != Change.GROWN)
            }
            stored = {} if self._is_finished else now.store(edits, self.others)
        self.mark = replace(mark, by_callbacks=merged(mark.by_callbacks, edits))
        if self._is_finished:  # the next epoch notes all that it begins with
            return
        *earlier, epoch = mark.epochs
        drawn = {p: x for p, x in self.others_states().items() if not are_equal(x, states.get(p))}
        # A host that has run out of batches has several breaks at one count.
        old_drawn, old_stored = epoch.breaks.get(count := str(mark.batches), ({}, {}))
        breaks = epoch.breaks | {count: (old_drawn | drawn, old_stored | stored)}
        validating = {p: x.states() for p, x in self.workers.items() if not p.startswith("loader")}
        epoch = replace(epoch, breaks=breaks, workers=epoch.workers | validating)
        self.mark.epochs, self.mark.after_step = [*earlier, epoch], self._states(self._shared)

    def _note_changes(self) -> None:
        if self._iterator is None or self._is_finished:
            return
        mark, now = self.mark, self.values()
        found = now.changes_since(self._start).items()
        changes = {path: change for path, change in found if _matters(now, path, change)}
        mark.by_loader = merged(mark.by_loader, changes)
        kept = _without_caches(mark.by_loader)
        new = {
            path: kept[path]
            for path in changes.keys() & kept.keys() - mark.by_callbacks.keys()
            if not mark.hidden
        }
        sizes = {
            p: _data_in(now.slots[p].value)
            for p in new.keys() & now.slots.keys()
            if new[p] & Change.ALTERED
        }
        hidden = (
            [max(sizes, key=sizes.__getitem__)]
            if sum(sizes.values()) > MAX_DATA
            else lost_in(now.store(new))
        )
        if any(change & Change.ASSIGNED for change in kept.values()):
            # An assignment may say which file is open, or what is cached.
            hidden += mark.by_loader.keys() - kept.keys()
        for path, workers in self.workers.items():
            is_hidden = workers.is_iterable or mark.epochs[-1].workers.get(path) == []
            if is_hidden and path.startswith("loader") and not workers.restart_each_epoch:
                hidden.append(f"{path}.persistent_workers")
        mark.hidden = sorted({*mark.hidden, *hidden})

    def _bookmark_at_start(self, number: int) -> Bookmark:
        mark, states = self.mark, generator_states(self.generators())
        epochs = self._with_values(mark, self._start).epochs if mark.epochs else []
        if len(epochs) > 3:  # `seek` starts from the first, the second or the last but one
            epochs[-2] = _shortened(epochs[-2], epochs[-1], mark.by_callbacks)
        workers = {path: workers.states() for path, workers in self.workers.items()}
        return Bookmark(
            [*epochs[0 if mark.hidden else -MAX_EPOCHS :], Epoch(number, states, workers=workers)],
            type(self.loader).__name__,
            list(dict.fromkeys([*mark.lengths, length_of(self.loader)])),
            mark.by_loader,
            mark.by_callbacks,
            mark.hidden,
            source=id(self.loader),
        )

    def _with_values(self, mark: Bookmark, start: Values) -> Bookmark:
        """A copy, with the values at the epoch's start of all that is known to change."""
        *earlier, epoch = mark.epochs
        # What changes along with hidden state must not be set apart from it.
        changes = merged({} if mark.hidden else _without_caches(mark.by_loader), mark.by_callbacks)
        new = {path: change for path, change in changes.items() if path not in epoch.values}
        values = epoch.values | start.store(new, self.others)
        epoch.values = {path: values[path] for path in changes}
        return replace(mark, epochs=[*earlier, replace(epoch)])


def _shortened(epoch: Epoch, following: Epoch, by_callbacks: Changes) -> Epoch:
    """Only what the epochs before it do not bring about when they are read again."""
    later = following.generators
    drawn = {path: x for path, x in epoch.generators.items() if not are_equal(x, later.get(path))}
    values = {path: x for path, x in epoch.values.items() if path in by_callbacks}
    return Epoch(epoch.number, drawn, values, first=epoch.first, breaks=epoch.breaks)


def _without_caches(changes: Changes) -> Changes:
    return {path: x for path, x in changes.items() if x & ~Change.ASSIGNED != Change.GROWN}


def _data_in(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_data_in, value.values() if isinstance(value, dict) else value))
    is_data = is_array(value) and not str(value.dtype).endswith(("int32", "int64"))
    return math.prod(value.shape) if is_data else 0


def _is_own(path: str) -> bool:
    """False for a global, a closed-over variable or a class's attribute, and all below it."""
    return path.startswith("loader") and ".<" not in path and not path.endswith(" of the class")


def _matters(now: Values, path: str, change: int) -> bool:
    if (slot := now.slots.get(path)) is None:
        return _is_own(path)
    if _is_own(path):  # `set_epoch` sets its attribute again
        return not (slot.key in ("epoch", "_epoch") and hasattr(slot.holder, "set_epoch"))
    # The program's counters and logs are no part of the loader, but what it shuffles is.
    is_data = isinstance(slot.value, list | Iterator) or hasattr(slot.value, "shape")
    return is_data and not change & Change.GROWN
