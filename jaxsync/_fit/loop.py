"""The loop over epochs: progress, validation, callbacks, saving and resuming."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jaxsync import _storage as storage
from jaxsync._fit import checkpoint, resuming
from jaxsync._fit.checkpoint import ByFit, Checkpoints
from jaxsync._fit.history import EpochFigures, History, as_figures, scalars_in
from jaxsync._fit.position import EarlyStop
from jaxsync._fit.progress import ProgressBar
from jaxsync._fit.run import Run
from jaxsync._fit.scalar_log import ScalarLog, Writer
from jaxsync._gpu import on_callers_gpu
from jaxsync._hosts import EXIT_STATUS, HostBatch, Notice, Preemption, signals_held
from jaxsync._loaders import Reader, length_of, seek
from jaxsync._step import Averages, StepResult


@dataclass
class Recipe:
    """The arguments of one call of `fit`."""

    loader: Iterable[object]
    val_loader: Iterable[object] | None
    #: What the callbacks get, and what evaluates.
    trainer: Any
    on_step: Callable[[Any, StepResult], object] | None
    on_epoch: Callable[[Any, EpochFigures], object] | None
    checkpoints: Checkpoints | None
    writer: Writer | None
    progress: bool


def fit(run: Run, recipe: Recipe, epochs: int) -> History:
    """With checkpoints `epochs` is the length of the whole run, and without, how many more."""
    checkpoints = recipe.checkpoints
    if checkpoints and not resuming.resume(checkpoints, run, epochs, recipe.on_epoch):
        return run.position.history.since(0)
    first = 0 if checkpoints else run.position.history.epochs
    return _Loop(run, recipe, first, epochs).until_done() if epochs else History()


class _Preempted(BaseException):
    """Leaves a validation that is under way."""


class _Loop:
    def __init__(self, run: Run, recipe: Recipe, first: int, epochs: int) -> None:
        self._run, self._recipe, self._first, self._epochs = run, recipe, first, epochs
        self._hosts, self._engine, self._position = run.hosts, run.engine, run.position
        self._checkpoints = recipe.checkpoints
        self._preemption = Preemption(can_save=recipe.checkpoints is not None)
        #: The run is saved, and SIGTERM ends it.
        self._is_ending = False
        is_first = run.hosts.index == 0
        self._log = ScalarLog(recipe.writer) if recipe.writer is not None and is_first else None
        self._shows_progress = recipe.progress and is_first
        if recipe.checkpoints:
            self._directory = storage.as_directory(recipe.checkpoints.directory)

    def until_done(self) -> History:
        try:
            with contextlib.ExitStack() as stack:
                with self._hosts.failing_together("to start `fit`"):
                    self._set_up(stack)
                stack.push(self._save_if_preempted)
                with self._hosts.failing_together("in `fit`"):
                    history = self._run_epochs()
                    checkpoint.wait_for_save(self._run)
                    self._act_on(self._agreed_notice())
                    return history
        except Exception:
            if self._is_ending:  # the signal has ended the loader's workers too, and it says so
                raise SystemExit(EXIT_STATUS) from None
            raise

    def _set_up(self, stack: contextlib.ExitStack) -> None:
        if self._checkpoints and self._hosts.index == 0:
            self._run.newest[self._directory] = storage.prepare(self._directory)
        run, recipe = self._run, self._recipe
        callbacks: dict[str, object] = {"on_epoch": recipe.on_epoch, "on_step": recipe.on_step}
        stack.enter_context(run.python.watching(callbacks, [recipe.loader, recipe.val_loader]))
        self._reader = stack.enter_context(self._reading())
        stack.enter_context(run.fitting())
        stack.callback(run.engine.store.refresh_model)
        stack.enter_context(self._preemption)
        stack.callback(checkpoint.wait_for_save, self._run)
        if self._log:
            stack.callback(self._log.flush)
        batches, position = length_of(self._recipe.loader), self._position
        done = (position.history.epochs - self._first) * (batches or 0) + position.batches
        self._bar = stack.enter_context(
            ProgressBar(self._epochs, batches, done, self._shows_progress)
        )

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Reader]:
        """A reader at the batch that comes next. Its last place stays in the position."""
        recipe, position = self._recipe, self._position
        kept, mark = position.reader, position.own_bookmark()
        # An earlier `fit` without checkpoints was a run of its own, unless it was cut short.
        resumes = self._checkpoints and (position.batches or not position.was_without_checkpoints)
        others = self._run.python.named()
        reader = Reader(recipe.loader, recipe.val_loader, others, self._checkpoints is not None)
        if kept and kept.loader is not recipe.loader:
            kept = None
        if kept and resumes:
            reader, kept.val_loader = kept, recipe.val_loader
        elif kept and isinstance(kept.loader, Iterator):
            reader.unused = kept.unused + kept.waiting
        with reader.opened():
            if reader is kept:
                reader.go_on()
            elif resumes and mark:
                on_callers_gpu(seek, reader, mark)
            else:
                position.batches, position.averages = 0, Averages()
                reader.begin(position.history.epochs)
            self._run.python.catch_up(resumes=self._checkpoints is not None)
            position.reader, position.early_stop = reader, None
            self._run.saved_in = self._run.saved_in if self._checkpoints else None
            position.was_without_checkpoints = self._checkpoints is None
            try:
                yield reader
            finally:
                with signals_held():
                    position.bookmark = reader.bookmark(position.history.epochs)
                    position.reader = reader if reader.is_worth_keeping() else None

    def _run_epochs(self) -> History:
        position = self._position
        while position.history.epochs < self._first + self._epochs:
            is_complete, stops = self._train()
            if not is_complete and self._checkpoints:
                return self._pause()
            self._reader.finish()
            if self._close_epoch(self._figures()) or stops:
                break
        return position.history.since(self._first)

    def _train(self) -> tuple[bool, bool]:
        """Runs the rest of an epoch. Returns whether it is complete, and whether to stop."""
        batches = self._hosts.batches(self._reader.batches())
        self._upcoming, stops = next(batches, None), False
        if not (self._upcoming or self._position.batches):
            raise ValueError("`loader` has no batches. If it is an iterator, it may be used up.")
        self._act_on(self._agreed_notice())
        while self._upcoming and not stops:
            stops = self._step(self._upcoming, batches)
        with signals_held():
            self._engine.pending.settle()
        return not self._upcoming, stops

    def _step(self, batch: HostBatch, batches: Iterator[HostBatch]) -> bool:
        """One step and all that follows it. Returns whether `on_step` asked to stop."""
        engine, position = self._engine, self._position
        before, result = engine.steps, None
        try:
            # The other hosts take this step in any case, and would wait for this one for ever.
            with signals_held(lambda: self._hosts.are_several or engine.steps != before):
                try:
                    result = engine.step(batch, position.averages)
                finally:
                    if engine.steps != before:  # even if it went on to raise for an earlier step
                        position.batches += 1
                        self._reader.count_step()
            # Load the next batch while the devices work: callbacks and saves wait for them.
            self._upcoming = next(batches, None)
        except BaseException as error:
            if isinstance(error, Exception) and not self._checkpoints:
                self._reader.waiting = []  # the next `fit` is not to meet the same bad batch
            if result is not None and not self._hosts.are_several:  # else it might wait for them
                self._report(result)
            raise
        with self._reader.watching_step():
            answer = self._report(result)
        checkpoint.wait_for_save(self._run, blocking=False)
        answers = self._hosts.gather((_is_true(answer), self._preemption.poll()))
        stops, notice = any(asks for asks, _ in answers), max(notice for _, notice in answers)
        every = self._checkpoints and self._checkpoints.every_steps
        if notice:
            self._act_on(notice)
        elif every and engine.steps % every == 0 and not stops:
            self._start_save({})
        return stops

    def _report(self, result: StepResult) -> object:
        averages = self._position.averages
        self._bar.step(self._epoch_number(), averages.values() if averages.totals else {})
        if self._log:
            self._log.add_step(result, self._engine.learning_rates())
        if not self._recipe.on_step:
            return None
        self._engine.store.refresh_model()
        return on_callers_gpu(self._recipe.on_step, self._recipe.trainer, result)

    def _figures(self) -> EpochFigures:
        """The epoch's averages so far, and a validation's."""
        figures, val_loader = dict(self._position.averages.values()), self._recipe.val_loader
        if val_loader is None:
            return figures

        def leave_if_preempted() -> None:
            if self._agreed_notice() == Notice.SAVE_AND_END:
                raise _Preempted

        # A loss that counts its calls, or draws numbers, is not to notice a validation that the
        # uninterrupted run would not have made.
        undo = self._run.python.undoing() if self._checkpoints else lambda: None
        self._hosts.before_batch = leave_if_preempted
        try:
            validation = on_callers_gpu(self._recipe.trainer.evaluate, val_loader)
            figures |= {f"val_{name}": x for name, x in validation.items()}
        except _Preempted:
            undo()
            self._act_on(Notice.SAVE_AND_END)
        finally:
            self._hosts.before_batch = None
        if self._upcoming:
            undo()
        return figures

    def _pause(self) -> History:
        """`on_step` has stopped the run. The epoch stays unfinished, for the next call to go on."""
        figures = self._figures()
        self._bar.end_epoch(self._epoch_number(), figures)
        self._start_save({n: x for n, x in scalars_in(figures).items() if n.startswith("val_")})
        history = self._position.history.since(0)
        history.append(figures)
        return history

    def _close_epoch(self, figures: EpochFigures) -> bool:
        """Records the figures, and saves. Returns whether `on_epoch` asked to stop."""
        position, number = self._position, self._epoch_number()
        unfinished = position.history, position.batches, position.averages
        averaged, is_closed = set(position.averages.values()), False
        try:
            with signals_held():  # `on_epoch` sees a finished epoch, and may save it
                position.history = position.history.since(0)
                position.history.append(figures)
                position.batches, position.averages = 0, Averages()
            figures, stopper = self._call_on_epoch(figures)
            with signals_held():
                position.history.update_last(figures)
                if stopper and self._checkpoints:
                    position.early_stop = EarlyStop(stopper, self._epochs)
                self._reader.begin(position.history.epochs)
                is_closed, self._run.owes_save = True, self._checkpoints is not None
        finally:
            if not is_closed:  # so the next call ends this epoch, callback and all
                position.history, position.batches, position.averages = unfinished
        self._bar.end_epoch(number, figures)
        if self._log:
            self._log.add_epoch(figures, averaged, self._engine.steps)
        is_last = bool(stopper) or number == self._epochs
        try:
            if self._checkpoints and not is_last:  # so that a resumed run can check its next batch
                on_callers_gpu(self._reader.read_ahead)
        finally:
            self._start_save(scalars_in(figures))
        self._check_monitor(is_last)
        return bool(stopper)

    def _call_on_epoch(self, figures: EpochFigures) -> tuple[EpochFigures, str | None]:
        """The figures with those that `on_epoch` adds, and its name if it asks to stop."""
        checkpoint.wait_for_save(self._run)  # the callback may look at the checkpoints
        self._hosts.gather(None)
        added: EpochFigures = {}
        stopper = None
        self._engine.store.refresh_model()
        if on_epoch := self._recipe.on_epoch:
            with self._reader.watching_callback():
                answer = on_callers_gpu(on_epoch, self._recipe.trainer, handed := dict(figures))
            added = as_figures(handed | (dict(answer) if isinstance(answer, Mapping) else {}))
            added = {name: x for name, x in added.items() if x is not figures.get(name)}
            stopper = resuming.name_of(on_epoch) if _is_true(answer) else None
        for their_figures, their_stopper in reversed(self._hosts.gather((added, stopper))):
            figures, stopper = figures | their_figures, their_stopper or stopper
        return figures, stopper

    def _check_monitor(self, is_last: bool) -> None:
        """`on_epoch` may add the monitored figure to some epochs only."""
        monitor, history = self._checkpoints and self._checkpoints.monitor, self._position.history
        may_come = self._recipe.on_epoch and not is_last and monitor not in history
        if monitor and not may_come and monitor not in (names := history.scalar_names()):
            raise checkpoint.unknown_monitor(monitor, names)

    def _epoch_number(self) -> int:
        return self._position.history.epochs - self._first + 1

    def _start_save(self, figures: Mapping[str, float]) -> None:
        if self._checkpoints:
            checkpoint.start_save(self._directory, self._run, ByFit(self._checkpoints, figures))

    def _agreed_notice(self) -> Notice:
        return max(self._hosts.gather(self._preemption.poll()))

    def _act_on(self, notice: Notice) -> None:
        if not notice:
            return
        with signals_held():
            self._start_save({})
            self._hosts.together(lambda: checkpoint.wait_for_save(self._run), "to save")
            self._preemption.notice, self._is_ending = Notice.NONE, notice == Notice.SAVE_AND_END
        if self._is_ending:
            raise SystemExit(EXIT_STATUS)

    def _save_if_preempted(self, raised: type[BaseException] | None, *_: object) -> None:
        if raised and not self._is_ending:
            with signals_held():
                state = self._engine.steps, self._position.history.epochs
                self._act_on(self._preemption.after_failure(self._hosts, state))


def _is_true(answer: object) -> bool:
    """Only a boolean stops: a logging callback may well return something else, such as a count."""
    is_boolean = str(getattr(answer, "dtype", None)) in ("bool", "torch.bool")
    return answer is True or (is_boolean and bool(answer))
