"""Saves in the background, and what can go wrong with them."""

import contextlib
import os
import resource
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from loader_kinds import level_trainer
from small_run import batches, new_trainer, output_of, start_python

from jaxsync import CheckpointError, Checkpoints
from jaxsync._storage import start_job

BATCH = np.arange(4.0)


def test_training_goes_on_while_the_state_of_an_earlier_step_is_written(tmp_path):
    may_write, weights, written = threading.Event(), {}, {}

    def on_step(trainer, result):
        weights[result.step] = float(trainer.model.w[...])
        written[result.step] = list(tmp_path.glob("checkpoint-*"))
        if result.step == 1:
            start_job(lambda: may_write.wait(60))  # as a slow disk would hold up the next save
        if result.step == 5:
            may_write.set()

    trainer = level_trainer()
    trainer.fit([BATCH] * 5, checkpoints=Checkpoints(tmp_path, every_steps=3), on_step=on_step)
    assert written[5] == []
    assert [path.name[-1] for path in sorted(tmp_path.iterdir())] == ["1", "2"]
    trainer.restore(tmp_path / "checkpoint-000001")
    assert float(trainer.model.w[...]) == weights[3] != weights[5]


def test_saves_that_share_their_memory_each_hold_their_own_step(tmp_path):
    weights = []

    def on_step(trainer, _):
        weights.append(float(trainer.model.w[...]))

    trainer, checkpoints = level_trainer(), Checkpoints(tmp_path, every_steps=1, keep=9)
    trainer.fit([BATCH] * 4, checkpoints=checkpoints, on_step=on_step)
    assert trainer._run.last_copy is None and len(set(weights)) == 4
    for path, weight in zip(sorted(tmp_path.iterdir()), [*weights, weights[-1]], strict=True):
        trainer.restore(path)
        assert float(trainer.model.w[...]) == weight


@contextlib.contextmanager
def full_disk():
    """A limit on file sizes makes the kernel refuse writes, as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_failed_save_is_raised_once_and_loses_nothing(tmp_path):
    def interrupt(_, result):
        if result.step == 6:
            raise KeyboardInterrupt

    trainer, loader = new_trainer([0], width=5000), batches(4, 4)
    trainer.fit(loader, checkpoints=tmp_path)
    before = sorted(tmp_path.iterdir())
    # The run's last save, and then one that is under way when something else ends the run.
    for epochs, every_steps in [(2, None), (3, 5)]:
        with full_disk(), pytest.raises(CheckpointError, match="free space"):
            trainer.fit(
                loader,
                epochs,
                checkpoints=Checkpoints(tmp_path, every_steps=every_steps),
                on_step=interrupt,
            )
        assert sorted(tmp_path.iterdir()) == before
    assert trainer.fit(loader, 3, checkpoints=tmp_path).epochs == 3


@pytest.mark.parametrize("on_epoch", [None, lambda *_: True])
def test_the_next_fit_makes_up_for_a_last_save_that_failed(tmp_path, on_epoch):
    trainer, checkpoints = new_trainer([0], width=5000), Checkpoints(tmp_path)
    options = {"epochs": 2 if on_epoch else 1, "checkpoints": checkpoints, "on_epoch": on_epoch}
    with full_disk(), pytest.raises(CheckpointError, match="free space"):
        trainer.fit(batches(4), **options)
    for _ in range(2):
        trainer.fit(batches(4), **options)
        assert (trainer.steps, list(tmp_path.iterdir())) == (1, [checkpoints.best()])


def test_two_runs_do_not_share_a_directory(tmp_path):
    def other_run(*_):
        level_trainer().fit([BATCH], checkpoints=tmp_path)

    with pytest.raises(CheckpointError, match="Another run is saving"):
        level_trainer().fit([BATCH], checkpoints=Checkpoints(tmp_path, keep=1), on_step=other_run)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-000001"]


def test_ctrl_c_during_a_save_and_another_save_at_once(tmp_path, monkeypatch):
    # Python drops an exception that lands in a finalizer.
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    trainer, interrupted = level_trainer(), 0
    trainer.save(tmp_path)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for delay in np.random.default_rng(0).uniform(0.001, 0.03, 12):
            trainer.step(BATCH)
            try:
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
                for _ in range(20):
                    trainer.save(tmp_path)
            except KeyboardInterrupt:
                interrupted += 1
            trainer.save(tmp_path)
    finally:
        signal.signal(signal.SIGINT, handler)
    trainer.restore(tmp_path)
    assert interrupted > 6 and trainer.steps == 12
    assert not list(tmp_path.glob(".*"))


SAVING_AT_EXIT = """
import atexit, sys, numpy, loader_kinds
trainer = loader_kinds.level_trainer()
atexit.register(trainer.save, sys.argv[1])
trainer.step(numpy.ones(4))
"""


def test_a_save_as_python_exits(tmp_path):
    output_of(start_python("-c", SAVING_AT_EXIT, tmp_path))
    (trainer := level_trainer()).restore(tmp_path)
    assert float(trainer.model.w[...]) == pytest.approx(0.1)


@pytest.mark.parametrize("url", ["madeup://bucket/run", Path("madeup://bucket/run")])
def test_a_url_is_no_directory(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = level_trainer()
    for call in (trainer.save, trainer.restore, Checkpoints):
        with pytest.raises(ValueError, match=r"bucket/run' is a URL"):
            call(url)
    assert not list(tmp_path.iterdir())


def test_a_tilde_is_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    level_trainer().save("~/run")
    assert (tmp_path / "run" / "checkpoint-000001").exists()


def test_a_directory_that_cannot_be_made_is_refused_before_any_step(tmp_path):
    (tmp_path / "file").touch()
    trainer = level_trainer()
    with pytest.raises(CheckpointError, match="No checkpoint could be written"):
        trainer.fit([BATCH], checkpoints=tmp_path / "file" / "run")
    assert trainer.steps == 0
