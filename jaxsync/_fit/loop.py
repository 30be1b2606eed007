"""The loop over epochs: progress, validation, callbacks, saving and resuming."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from jaxsync import _storage as storage
from jaxsync._core import as_caller
from jaxsync._fit import checkpoint, resuming
from jaxsync._fit.checkpoint import ByFit, Checkpoints
from jaxsync._fit.goal import Goal
from jaxsync._fit.history import EpochFigures, History, as_figures, scalars_in
from jaxsync._fit.position import EarlyStop
from jaxsync._fit.progress import ProgressBar
from jaxsync._fit.run import Run
from jaxsync._fit.scalar_log import ScalarLog, Writer
from jaxsync._hosts import EXIT_STATUS, HostBatch, Notice, Preemption, signals_held
from jaxsync._loaders import Reader, length_of, seek
from jaxsync._step import Averages, StepResult


class Recipe(NamedTuple):
    """The arguments of one call of `fit`."""

    goal: Goal
    loader: Iterable[object]
    val_loader: Iterable[object] | None
    validate_ema: bool
    #: What the callbacks get, and what evaluates.
    trainer: Any
    on_step: Callable[[Any, StepResult], object] | None
    on_epoch: Callable[[Any, EpochFigures], object] | None
    checkpoints: Checkpoints | None
    writer: Writer | None
    progress: bool


def fit(run: Run, recipe: Recipe) -> History:
    goal = recipe.goal
    if goal.after is None and not resuming.resume(recipe.checkpoints, run, goal, recipe.on_epoch):
        return run.position.history.since(0)
    return _Loop(run, recipe).until_done() if goal.length else History()


class _Preempted(BaseException):
    """Leaves a validation that is under way."""


class _Loop:
    def __init__(self, run: Run, recipe: Recipe) -> None:
        self._run, self._recipe, self._goal = run, recipe, recipe.goal
        #: Whether a later call goes on in the middle of an epoch.
        self._can_pause = recipe.goal.after is None
        self._hosts, self._engine, self._position = run.hosts, run.engine, run.position
        self._checkpoints = recipe.checkpoints
        self._preemption = Preemption(can_save=recipe.checkpoints is not None)
        #: The run is saved, and SIGTERM ends it.
        self._is_ending = False
        has_log = recipe.writer is not None and run.hosts.index == 0
        self._log = ScalarLog(recipe.writer) if has_log else None  # type: ignore[arg-type]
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
        total, done = self._goal.length, self._goal.progress(run)
        if self._goal.unit == "epochs":
            batches = length_of(recipe.loader) or 0
            total, done = total * batches, done * batches + self._position.batches
        is_visible = recipe.progress and self._hosts.index == 0
        self._bar = stack.enter_context(ProgressBar(total or None, done, is_visible))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Reader]:
        """A reader at the batch that comes next. Its last place stays in the position."""
        recipe, position, saves = self._recipe, self._position, self._checkpoints is not None
        kept, mark = position.reader, position.own_bookmark()
        resumes = self._can_pause and (position.batches or not position.was_run_of_its_own)
        reader = Reader(recipe.loader, recipe.val_loader, self._run.python.named(), saves)
        if kept and kept.loader is not recipe.loader:
            kept = None
        if kept and resumes:
            reader, kept.val_loader = kept, recipe.val_loader
        elif kept and isinstance(kept.loader, Iterator):
            reader.unused = kept.unused + kept.waiting
        with reader.opened():
            lost = {}
            if reader is kept:
                if saves:
                    reader.go_on()
            elif resumes and mark and (saves or mark.source is None):
                lost = as_caller(seek, reader, mark, position.batches > 0)
            else:
                if self._goal.unit == "epochs":
                    position.batches, position.averages = 0, Averages()
                reader.begin(position.passes)
            self._run.python.catch_up(self._can_pause, lost)
            position.reader, position.early_stop = reader, None
            self._run.saved_in = self._run.saved_in if saves else None
            position.was_run_of_its_own = not self._can_pause
            try:
                yield reader
            finally:
                with signals_held():
                    position.bookmark = reader.bookmark(position.passes)
                    is_kept = reader.is_worth_keeping(always=self._can_pause and not saves)
                    position.reader = reader if is_kept else None

    def _run_epochs(self) -> History:
        while not self._goal.is_reached(self._run):
            stops = self._train()
            if self._can_pause and not self._is_epoch_complete():
                return self._pause()
            if self._close_epoch() or stops:
                break
        return self._position.history.since(self._goal.after or 0)

    def _train(self) -> bool:
        """Runs the rest of an epoch, unless `on_step` asks to stop. Returns whether it did."""
        batches, stops = self._open(may_be_empty=self._position.batches > 0), False
        while not (stops or self._is_epoch_complete()):
            if self._upcoming:
                stops = self._step(self._upcoming, batches)
                continue
            with signals_held():
                self._reader.finish()
                self._position.passes += 1
                self._reader.begin(self._position.passes)
            batches = self._open(may_be_empty=False)
        with signals_held():
            self._engine.pending.settle()
        return stops

    def _open(self, may_be_empty: bool) -> Iterator[HostBatch]:
        """Reads the upcoming batch of the pass, and returns those after it."""
        batches = self._hosts.batches(self._reader.batches())
        self._upcoming = next(batches, None)
        if not (self._upcoming or may_be_empty):
            raise ValueError(
                f"`loader` has no batches for step {self._run.steps + 1}. If it is an iterator, it "
                "may be used up."
            )
        self._act_on(self._agreed_notice())
        return batches

    def _is_epoch_complete(self) -> bool:
        return self._goal.ends_epoch(self._run, ends_pass=not self._upcoming)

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
        # Counted in steps, an epoch often ends at such a step, and brings a save of its own.
        is_saved_next = stops or (self._goal.unit == "steps" and self._is_epoch_complete())
        if notice:
            self._act_on(notice)
        elif every and engine.steps % every == 0 and not is_saved_next:
            self._start_save({})
        return stops

    def _report(self, result: StepResult) -> object:
        averages = self._position.averages
        self._bar.step(self._label(), averages.values() if averages.totals else {})
        if self._log:
            self._log.add_step(result, self._engine.learning_rates())
        if not self._recipe.on_step:
            return None
        self._engine.store.refresh_model()
        return as_caller(self._recipe.on_step, self._recipe.trainer, result)

    def _figures(self, is_pause: bool) -> EpochFigures:
        """The epoch's averages so far, and a validation's."""
        figures, val_loader = dict(self._position.averages.values()), self._recipe.val_loader
        if val_loader is None:
            return figures

        def leave_if_preempted() -> None:
            if self._agreed_notice() == Notice.SAVE_AND_END:
                raise _Preempted

        # A loss that counts its calls, or draws numbers, is not to notice a validation that the
        # uninterrupted run would not have made.
        undo = self._run.python.undoing() if self._can_pause else lambda: None
        self._hosts.before_batch = leave_if_preempted
        try:
            for ema in (False, True)[: 1 + self._recipe.validate_ema]:
                evaluate = functools.partial(self._recipe.trainer.evaluate, ema=ema)
                found = as_caller(evaluate, val_loader).items()
                figures |= {f"val_{'ema_' * ema}{name}": x for name, x in found}
        except _Preempted:
            undo()
            self._act_on(Notice.SAVE_AND_END)
        finally:
            self._hosts.before_batch = None
        if is_pause:
            undo()
        return figures

    def _pause(self) -> History:
        """`on_step` has stopped the run. The epoch stays unfinished, for the next call to go on."""
        figures = self._figures(is_pause=True)
        self._bar.end_epoch(self._label(), figures)
        self._start_save({n: x for n, x in scalars_in(figures).items() if n.startswith("val_")})
        history = self._position.history.since(0)
        history.append(figures)
        return history

    def _close_epoch(self) -> bool:
        """Validates, records the figures, and saves. Returns whether `on_epoch` asked to stop."""
        position, reader, label = self._position, self._reader, self._label()
        if ends_pass := not (self._upcoming and self._can_pause):
            reader.finish()
        states, figures = reader.others_states(), self._figures(is_pause=False)
        unfinished = position.history, position.batches, position.averages, position.passes
        averaged, is_closed = set(position.averages.values()), False
        try:
            with signals_held():  # `on_epoch` sees a finished epoch, and may save it
                reader.begin_break(states, has_callback=self._recipe.on_epoch is not None)
                position.history = position.history.since(0)
                position.history.append(figures)
                position.batches, position.averages = 0, Averages()
                position.passes += ends_pass
            figures, stopper = self._call_on_epoch(figures)
            with signals_held():
                position.history.update_last(figures)
                if stopper and self._checkpoints:
                    position.early_stop = EarlyStop(stopper, self._goal.length, self._goal.unit)
                reader.end_break()
                if ends_pass:
                    reader.begin(position.passes)
                is_closed, self._run.owes_save = True, self._checkpoints is not None
        finally:
            if not is_closed:  # so the next call ends this epoch, callback and all
                position.history, position.batches, position.averages, position.passes = unfinished
                reader.cancel_break()
        self._bar.end_epoch(label, figures)
        if self._log:
            self._log.add_epoch(figures, averaged, self._engine.steps)
        is_last = bool(stopper) or self._goal.is_reached(self._run)
        try:
            if self._checkpoints and not is_last:  # so that a resumed run can check its next batch
                as_caller(self._reader.read_ahead)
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
            answer = as_caller(on_epoch, self._recipe.trainer, handed := dict(figures))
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

    def _label(self) -> str:
        """Such as `epoch 2/10` while the second is under way, or `step 500/2000`."""
        unit, number = self._goal.unit, self._goal.progress(self._run)
        return f"{unit[:-1]} {number + (unit == 'epochs')}/{self._goal.length}"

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
