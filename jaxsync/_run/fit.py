"""The loop over epochs: progress, validation, callbacks, saving and resuming."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxsync._run import checkpoint
from jaxsync._run.checkpoint import Checkpoints
from jaxsync._run.history import History
from jaxsync._run.learner import Run
from jaxsync._run.position import set_epoch, set_shuffling_state, shuffling_state
from jaxsync._run.progress import ProgressBar
from jaxsync._run.step_result import Averages, StepResult


@dataclass
class Fit:
    run: Run
    loader: Iterable[object]
    validate: Callable[[], dict[str, float]] | None
    on_step: Callable[[StepResult], bool | None] | None
    on_epoch: Callable[[dict[str, float]], bool | None] | None
    checkpoints: Checkpoints | None

    def until(self, epochs: int, progress: bool) -> History:
        run = self.run
        if self.checkpoints:
            self._resume(Path(self.checkpoints.directory))
        else:
            run.position.epoch_start = None
        history, position = run.position.history, run.position
        # With checkpoints, the epochs of earlier calls belong to this run.
        first = 0 if self.checkpoints else history.epochs
        batches = _length(self.loader)
        done = (history.epochs - first) * (batches or 0) + self._batches_done()
        with ProgressBar(epochs, batches, done, progress and run.hosts.index == 0) as bar:
            for epoch in range(history.epochs - first + 1, epochs + 1):
                stops = self._train(epoch, bar)
                figures = position.averages.values()
                if self.validate:
                    figures |= {f"val_{name}": value for name, value in self.validate().items()}
                history.append(figures)
                position.epoch_start = None
                bar.end_epoch(epoch, figures)
                stops |= self._asks_to_stop(self.on_epoch, figures)
                self._note_shuffling()
                self._save(figures)
                if stops:
                    break
        return History({name: values[first:] for name, values in history.items()})

    def _train(self, epoch: int, bar: ProgressBar) -> bool:
        """Runs the rest of an epoch, and returns whether a callback asked to stop."""
        run, position = self.run, self.run.position
        if position.epoch_start is None:
            position.epoch_start, position.averages = run.learner.steps, Averages()
            self._note_shuffling()
        set_epoch(self.loader, position.history.epochs)
        batches = run.hosts.batches(itertools.islice(self.loader, self._batches_done(), None))
        upcoming, stops = next(batches, None), False
        while upcoming and not stops:
            result = run.learner.step(upcoming, position.averages)
            try:
                # Load the next batch while the devices work: callbacks and saves wait for them.
                upcoming = next(batches, None)
            finally:
                bar.step(epoch, position.averages.values() if position.averages.totals else {})
                stops = self._after_step(result)
        if not self._batches_done():
            raise ValueError("`loader` has no batches. If it is an iterator, it may be used up.")
        run.learner.settle()
        return stops

    def _after_step(self, result: StepResult) -> bool:
        if self._asks_to_stop(self.on_step, result):
            return True
        every = self.checkpoints and self.checkpoints.every_steps
        if every and self.run.learner.steps % every == 0:
            self._save({})
        return False

    def _batches_done(self) -> int:
        start = self.run.position.epoch_start
        return 0 if start is None else self.run.learner.steps - start

    def _asks_to_stop(self, callback: Callable[[Any], Any] | None, argument: Any) -> bool:
        return callback is not None and any(self.run.hosts.gather(_is_true(callback(argument))))

    def _resume(self, directory: Path) -> None:
        run, hosts = self.run, self.run.hosts
        saved = hosts.together(lambda: checkpoint.saved_steps(directory), "to find a checkpoint")
        if (saved := hosts.gather(saved)[0]) is not None and saved > run.learner.steps:
            checkpoint.restore(directory, run)
        if states := run.position.shuffling:
            set_shuffling_state(self.loader, states[hosts.index % len(states)])

    def _note_shuffling(self) -> None:
        states = self.run.hosts.gather(shuffling_state(self.loader)) if self.checkpoints else []
        self.run.position.shuffling = states

    def _save(self, figures: Mapping[str, float]) -> None:
        if checkpoints := self.checkpoints:
            checkpoint.save(Path(checkpoints.directory), self.run, figures)
            self.run.hosts.on_first(lambda: checkpoint.prune(checkpoints), "to prune")


def require_loader(loader: object, name: str, epochs: int = 1) -> None:
    if isinstance(loader, Mapping) or hasattr(loader, "shape") or not _is_iterable(loader):
        raise TypeError(
            f"`{name}` must be an iterable of batches, but is a {type(loader).__name__}. "
            "For a single batch, pass `[batch]`."
        )
    if epochs > 1 and isinstance(loader, Iterator):
        raise ValueError(
            f"`{name}` is an iterator, which one epoch uses up, and there are {epochs}. "
            "Pass a DataLoader, a list, or another object that can be iterated again."
        )


def _is_iterable(value: object) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _is_true(answer: object) -> bool:
    """Only a boolean stops: a logging callback may well return something else, such as a count."""
    return answer is True or (getattr(answer, "dtype", None) == "bool" and bool(answer))


def _length(loader: object) -> int | None:
    try:
        return len(loader) if isinstance(loader, Sized) else None
    except TypeError:  # a DataLoader has `__len__` even when its dataset has none
        return None
