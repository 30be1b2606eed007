"""A run that is cut short and started again equals one that was not."""

import contextlib
import os
import random
import signal
import sys
import threading
import traceback

import numpy as np
import pytest
from flax import nnx
from loader_kinds import HIDDEN, SAVED, STEPS, level_trainer, seed_everything, signature
from small_run import batches, new_trainer
from twins import assert_identical, cross_entropy, rows, sgd, twins

from jaxsync import Checkpoints, ResumeWarning, Trainer

EPOCHS = 3


class Interruption(Exception):
    pass


def weight(trainer):
    return float(trainer.model.w[...])


class Script:
    """A training script whose callbacks draw random numbers and edit the model."""

    def __init__(self, build, directory, **options):
        self.build, self.checkpoints = build, directory and Checkpoints(directory, **options)
        self.seen = {}
        self.start()

    def start(self, seed=0):
        seed_everything(seed)
        self.trainer, self.loader = level_trainer(), self.build()

    def fit(self, at_step=lambda step: None, at_epoch=lambda epoch: None):
        def on_step(trainer, result):
            self.seen[result.step] = float(result.metrics["rows"])
            np.random.rand()
            return at_step(result.step)

        def on_epoch(trainer, figures):
            at_epoch(trainer.epochs)
            figures["drawn"] = random.random()

        return self.trainer.fit(
            self.loader,
            EPOCHS,
            val_loader=SAVED["augmenting"](),
            on_step=on_step,
            on_epoch=on_epoch,
            checkpoints=self.checkpoints,
            progress=False,
        )

    def assert_ends_as(self, whole):
        assert self.fit() == whole.trainer.history
        assert (self.seen, weight(self.trainer)) == (whole.seen, weight(whole.trainer))


@pytest.fixture(scope="module")
def whole_runs():
    runs = {}

    def whole(build):
        if build not in runs:
            runs[build] = Script(build, None)
            runs[build].fit()
        return runs[build]

    return whole


def raise_at(moment, error=Interruption):
    def check(now):
        if now == moment:
            raise error

    return check


def send_at(moment, number):
    return lambda now: signal.raise_signal(number) if now == moment else None


@contextlib.contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
        assert signal.getsignal(number) == handler
    finally:
        signal.signal(number, previous)


def test_fit_sees_the_rows_of_a_plain_loop(tmp_path):
    seed_everything()
    loader = SAVED["dataloader"]()
    expected = [signature(batch.numpy()) for _ in range(2) for batch in loader]
    seed_everything()
    seen = []
    level_trainer().fit(
        SAVED["dataloader"](),
        2,
        on_step=lambda _, result: seen.append(result.metrics["rows"]),
        checkpoints=tmp_path,
    )
    np.testing.assert_allclose(seen, expected, rtol=1e-6)


@pytest.mark.parametrize("is_new_process", [False, True])
@pytest.mark.parametrize(
    ("build", "step"),
    [(SAVED["augmenting"], 4), (SAVED["own list"], 1), (HIDDEN["large pairs"], 5)],
)
def test_a_run_that_on_step_stops_goes_on_with_the_next_batch(
    tmp_path, whole_runs, build, step, is_new_process
):
    whole, script = whole_runs(build), Script(build, tmp_path)
    history = script.fit(at_step=lambda now: now == step)
    assert (script.trainer.steps, script.trainer.epochs) == (step, step // STEPS)
    assert history.epochs == step // STEPS + 1 and script.checkpoints.best()
    script.start(seed=1) if is_new_process else seed_everything(1)
    script.assert_ends_as(whole)


@pytest.mark.parametrize("is_new_process", [False, True])
@pytest.mark.parametrize("cut", [{"at_step": raise_at(5)}, {"at_epoch": raise_at(2)}])
def test_an_exception_in_a_callback_loses_nothing(tmp_path, whole_runs, cut, is_new_process):
    whole = whole_runs(build := SAVED["own examples"])
    script = Script(build, tmp_path, every_steps=2)
    with pytest.raises(Interruption):
        script.fit(**cut)
    assert script.trainer.epochs == 1
    if is_new_process:
        script.start(seed=1)
    script.assert_ends_as(whole)


@contextlib.contextmanager
def pressing_ctrl_c(files, pressed, phase):
    """At the first place in `files` that is not in `pressed`, with its callers there and `phase()`.

    Python handles a signal when a function starts, and when one written in C returns.
    """

    def on_event(frame, event, _):
        if event in ("call", "c_return") and any(x in frame.f_code.co_filename for x in files):
            stack = [(f.f_code, f.f_lasti) for f, _ in traceback.walk_stack(frame)]
            place = phase(), *(at for at in stack if any(x in at[0].co_filename for x in files))
            if place not in pressed:
                pressed.add(place)
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

    with handling(signal.SIGINT, signal.default_int_handler):
        sys.setprofile(on_event)
        try:
            yield
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)


@pytest.mark.parametrize(
    ("length", "files"),
    [
        ({"epochs": 6}, ["loader_kinds.py", "_fit/position.py"]),
        pytest.param({"epochs": 6}, ["_fit/loop.py", "_loaders/"], marks=pytest.mark.sweep),
        pytest.param(
            {"steps": 24, "validate_every": 4},
            ["_fit/loop.py", "_loaders/"],
            marks=pytest.mark.sweep,
        ),
    ],
)
def test_ctrl_c_at_any_moment_of_a_run_loses_nothing(tmp_path, monkeypatch, length, files):
    def fit(trainer, loader, directory):
        checkpoints = Checkpoints(tmp_path / directory, every_steps=4)
        return trainer.fit(loader, **length, checkpoints=checkpoints, progress=False)

    # Python drops an exception that lands in a finalizer.
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    seed_everything()
    history = fit(whole := level_trainer(), SAVED["own list"](), "whole")
    seed_everything()
    trainer, loader, pressed = level_trainer(), SAVED["own list"](), set()
    first = length | {"steps": 4} if "steps" in length else {"epochs": 1}
    trainer.fit(loader, **first, checkpoints=tmp_path / "cut")
    while trainer.epochs < 6:
        with pressing_ctrl_c(files, pressed, lambda: trainer.steps % STEPS == 0):
            fit(trainer, loader, "cut")
    assert len(pressed) > 5
    assert (trainer.history, weight(trainer)) == (history, weight(whole))


def test_sigterm_saves_and_ends(tmp_path, whole_runs):
    whole, script = whole_runs(build := SAVED["augmenting"]), Script(build, tmp_path)
    with handling(signal.SIGTERM, signal.SIG_DFL), pytest.raises(SystemExit) as ended:
        script.fit(at_step=send_at(4, signal.SIGTERM))
    assert ended.value.code == 143 and list(script.seen) == [1, 2, 3, 4]
    script.start(seed=1)
    script.trainer.restore(tmp_path)
    assert script.trainer.steps == 4
    script.assert_ends_as(whole)


def test_sigterm_does_not_wait_for_a_validation(tmp_path):
    read = []

    def validation():
        for batch in batches(*[4] * 20):
            signal.raise_signal(signal.SIGTERM)
            read.append(batch)
            yield batch

    with handling(signal.SIGTERM, signal.SIG_DFL), pytest.raises(SystemExit):
        new_trainer([0]).fit(batches(4, 4), val_loader=validation(), checkpoints=tmp_path)
    trainer = new_trainer([0])
    history = trainer.fit(batches(4, 4), val_loader=batches(4), checkpoints=tmp_path)
    assert (len(read), trainer.steps, len(history["val_loss"])) == (1, 2, 1)


def test_a_handler_that_returns_gets_a_save_and_the_run_goes_on(tmp_path, whole_runs):
    whole, script = whole_runs(build := SAVED["augmenting"]), Script(build, tmp_path, keep=9)
    calls = []
    with handling(signal.SIGTERM, lambda *_: calls.append(script.trainer.steps)):
        assert script.fit(at_step=send_at(4, signal.SIGTERM)) == whole.trainer.history
    script.trainer.restore(tmp_path / "checkpoint-000002")
    assert calls == [4] == [script.trainer.steps]


@pytest.mark.parametrize("has_checkpoints", [False, True])
def test_a_handler_that_exits_is_obeyed_and_the_run_is_saved(tmp_path, whole_runs, has_checkpoints):
    whole = whole_runs(build := SAVED["own examples"])
    script = Script(build, tmp_path if has_checkpoints else None)
    with handling(signal.SIGTERM, lambda *_: sys.exit(7)), pytest.raises(SystemExit, match="7"):
        script.fit(at_step=send_at(5, signal.SIGTERM))
    if not has_checkpoints:
        script.trainer.save(tmp_path)
    resumed = Script(build, tmp_path)
    resumed.fit()
    assert resumed.seen == {step: rows for step, rows in whole.seen.items() if step > 5}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_handler_never_finds_the_state_donated(number):
    trainer, weights = level_trainer([0, 1]), []
    trainer.step(np.ones(4))
    with handling(number, lambda *_: weights.append(weight(trainer))):
        for delay in np.random.default_rng(0).uniform(0.001, 0.005, 30):
            (timer := threading.Timer(delay, os.kill, (os.getpid(), number))).start()
            while timer.is_alive():
                trainer.step(np.ones(4))
    assert len(weights) == 30


def test_fit_goes_on_from_an_older_checkpoint_that_was_restored(tmp_path, whole_runs):
    whole, script = whole_runs(build := SAVED["own list"]), Script(build, tmp_path)
    script.fit()
    script.seen.clear()
    script.trainer.restore(tmp_path / "checkpoint-000001")
    script.fit()
    assert script.seen == {step: rows for step, rows in whole.seen.items() if step > STEPS}


def test_a_script_that_starts_from_pretrained_weights_resumes_its_own_run(tmp_path):
    def run(epochs, trainer):
        steps = []
        trainer.restore(tmp_path / "pretrained")
        on_step = lambda _, result: steps.append(result.step)  # noqa: E731
        trainer.fit([np.ones(4)], epochs, checkpoints=tmp_path / "run", on_step=on_step)
        return steps

    level_trainer().save(tmp_path / "pretrained")
    assert run(2, level_trainer()) == [1, 2]
    assert run(3, trainer := level_trainer()) == [3]
    assert run(3, trainer) == [1, 2, 3]  # this trainer has been there, and was sent back


@pytest.mark.parametrize("source", ["restored", "saved elsewhere", "not saved"])
def test_a_fit_with_nothing_to_train_says_how_to_go_on(tmp_path, source, caplog):
    trainer, loader = level_trainer(), [np.ones(4)]
    trainer.fit(loader, 2, checkpoints=None if source == "not saved" else tmp_path / "old")
    if source == "restored":
        (trainer := level_trainer()).restore(tmp_path / "old")
    for epochs in (1, 2):
        with pytest.raises(ValueError, match=f"neither train nor save.*`epochs={2 + epochs}`"):
            trainer.fit(loader, epochs, checkpoints=tmp_path / "new")
    trainer.fit(loader, 3, checkpoints=tmp_path / "new")
    assert level_trainer().fit(loader, 3, checkpoints=tmp_path / "new") == trainer.history
    assert trainer.steps == 3 and "nothing left to train" in caplog.text


def test_a_callback_may_go_back_to_the_best_weights(tmp_path):
    trainer, checkpoints = level_trainer(), Checkpoints(tmp_path, mode="max")
    weights = []

    def on_epoch(trainer, _):
        if trainer.epochs > 1:
            trainer.restore(checkpoints.best())
        weights.append(weight(trainer))

    assert trainer.fit([np.ones(4)], 3, checkpoints=checkpoints, on_epoch=on_epoch).epochs == 3
    assert weights == weights[:1] * 3


def test_a_run_that_on_epoch_ended_stays_ended(tmp_path, caplog):
    def stop(trainer, _):
        return trainer.epochs == 2

    def epochs_after(epochs, on_epoch, directory="run"):
        trainer = level_trainer()
        return trainer.fit([np.ones(4)], epochs, checkpoints=tmp_path, on_epoch=on_epoch).epochs

    assert [epochs_after(3, stop), epochs_after(3, stop)] == [2, 2]
    assert "stopped this run after epoch 2. To train on" in caplog.text
    assert epochs_after(4, stop) == 4
    assert "It goes on" in caplog.text


def test_what_callbacks_set_on_the_model_comes_back(backend, tmp_path):
    def on_epoch(trainer, _):
        model = trainer.model
        if trainer.epochs == 1:
            norm = next(m for _, m in nnx.iter_modules(model) if hasattr(m, "momentum"))
            norm.momentum, model.sizes = 0.5, (1, 2.5)
            if backend == "torch":
                norm.requires_grad_(False)
            else:
                norm.bias = nnx.Variable(norm.bias[...])

    def run(directory, epochs):
        trainer = Trainer(twins(backend)[1], sgd(), cross_entropy, devices=[0])
        trainer.fit([rows(6)], epochs, checkpoints=tmp_path / directory, on_epoch=on_epoch)
        return trainer

    whole, _, resumed = run("whole", 2), run("cut", 1), run("cut", 2)
    assert_identical(resumed.model, whole.model)
    assert resumed.model.sizes == (1, 2.5)


@pytest.mark.parametrize("has_checkpoints", [False, True])
def test_a_paused_iterator_loses_no_batch(tmp_path, has_checkpoints):
    trainer, seen = level_trainer(), []
    rows = (np.full(4, row, np.float32) for row in range(6))

    def on_step(_, result):
        seen.append(result.metrics["rows"] / 100)
        return result.step in (2, 3)

    for _ in range(3):
        trainer.fit(rows, on_step=on_step, checkpoints=tmp_path if has_checkpoints else None)
    assert seen == list(range(6))


def test_restoring_takes_back_the_edits_of_later_epochs(tmp_path):
    trainer = level_trainer()
    grow = lambda trainer, _: trainer.epochs == 2 and setattr(trainer.model, "scale", 3.0)  # noqa: E731
    trainer.fit([np.ones(4)], 2, checkpoints=tmp_path, on_epoch=grow)
    for name, scale in [("checkpoint-000001", 1), ("checkpoint-000002", 3)]:
        trainer.restore(tmp_path / name)
        assert trainer.model.scale == scale


def test_an_edit_that_cannot_be_saved_is_named(tmp_path):
    def on_epoch(trainer, _):
        trainer.model.activation = nnx.gelu

    level_trainer().fit([np.ones(4)], checkpoints=tmp_path, on_epoch=on_epoch)
    with pytest.warns(ResumeWarning, match="`activation` to gelu"):
        level_trainer().restore(tmp_path)


def test_what_on_epoch_does_to_the_loader_comes_back(tmp_path):
    def run(directory, epochs):
        seed_everything()
        trainer, loader = level_trainer(), SAVED["wrapped"]()
        loader.inner = [np.full(4, row, np.float32) for row in range(5)]
        shuffle = lambda *_: random.shuffle(loader.inner)  # noqa: E731
        return trainer.fit(loader, epochs, checkpoints=tmp_path / directory, on_epoch=shuffle)

    run("cut", 2)
    assert run("cut", 4) == run("whole", 4)
