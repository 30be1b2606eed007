"""Runs that are counted in steps."""

import itertools
import random
import signal

import numpy as np
import optax
import pytest
import torch
from loader_kinds import (
    HIDDEN,
    SAVED,
    Level,
    distance,
    level_trainer,
    seed_everything,
    signature,
    torch_loader,
)

from jaxsync import Checkpoints, Trainer

ROWS = [np.full(4, row, np.float32) for row in (3, 1, 4, 1, 5)]


def round_and_round(loader):
    while True:
        yield from loader


class Scaled:
    def __init__(self):
        self.factors = [1.0]

    def __iter__(self):
        return (rows * sum(self.factors) for rows in ROWS)


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    """Gives a trainer as a new process finds it. It is always the same, so it compiles once."""
    trainer, start = level_trainer(), tmp_path_factory.mktemp("start")
    trainer.save(start)
    return lambda: trainer.restore(start, weights_only=True) or trainer


def by_hand(batches, validation=0.0):
    """The loss of each step, and the loss on `validation` after it."""
    weight, momentum, figures = 0.0, 0.0, []
    for rows in batches:
        loss, momentum = ((weight - rows) ** 2).mean(), momentum / 2 + 2 * (weight - rows).mean()
        weight -= 0.05 * momentum
        figures.append((loss, (weight - validation) ** 2))
    return np.array(figures).T


@pytest.mark.parametrize(
    ("build", "every", "ends"),
    [
        (lambda: ROWS, 3, [3, 6, 9, 11]),
        (lambda: ROWS, 5, [5, 10, 11]),
        (lambda: ROWS, 20, [11]),
        (lambda: ROWS, None, [5, 10, 11]),
        (lambda: itertools.cycle(ROWS), 4, [4, 8, 11]),
        (lambda: itertools.cycle(ROWS), None, [11]),
    ],
)
def test_the_history_has_a_row_for_each_validation(fresh, build, every, ends, capsys):
    trainer, called = fresh(), []
    history = trainer.fit(
        build(),
        steps=11,
        validate_every=every,
        val_loader=[np.zeros(4, np.float32)],
        on_epoch=lambda trainer, _: called.append(trainer.steps),
    )
    losses, validated = by_hand((ROWS * 3)[:11])
    means = [part.mean() for part in np.split(losses, ends[:-1])]
    np.testing.assert_allclose(history["loss"], means, rtol=1e-5)
    np.testing.assert_allclose(history["val_loss"], validated[np.array(ends) - 1], rtol=1e-5)
    assert called == ends
    lines = capsys.readouterr().err.splitlines()
    assert [line.partition(":")[0] for line in lines] == [f"step {end}/11" for end in ends]


@pytest.mark.parametrize("build", [lambda: ROWS, lambda: itertools.cycle(ROWS)])
def test_without_checkpoints_a_later_call_goes_on_in_the_same_loader(fresh, build, caplog):
    trainer, loader = fresh(), build()
    trainer.fit(loader, steps=4, validate_every=2, on_step=lambda _, result: result.step == 3)
    for steps in (4, 8, 8):
        history = trainer.fit(loader, steps=steps, validate_every=2)
    np.testing.assert_allclose(
        history["loss"], by_hand((ROWS * 2)[:8])[0].reshape(4, 2).mean(1), 1e-5
    )
    assert trainer.steps == 8 and "nothing left to train" in caplog.text


WORKERS = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
#: For training and for validation.
LOADERS = {
    "drawing": lambda: (SAVED["augmenting"](), SAVED["augmenting"]()),
    "endless": lambda: (round_and_round(SAVED["dataloader"]()), torch_loader()),
    "edited": lambda: (Scaled(), ROWS),
    "own list": lambda: (SAVED["own list"](), torch_loader(shuffle=True, seed=1)),
    "hidden": lambda: (HIDDEN["endless"](), SAVED["augmenting"]()),
    "workers": lambda: (torch_loader(shuffle=True, **WORKERS), torch_loader(**WORKERS)),
}


@pytest.mark.filterwarnings("ignore:.*fork")  # these workers never touch JAX
@pytest.mark.parametrize(
    "kind", [pytest.param(x, marks=[pytest.mark.sweep] * (n > 2)) for n, x in enumerate(LOADERS)]
)
def test_a_resume_is_exact_from_any_step(fresh, kind, tmp_path):
    def run(directory, steps, seed=0, pause=None, crash=None):
        def on_step(_, result):
            return result.step == pause

        def on_epoch(trainer, figures):
            figures["drawn"] = random.random()
            getattr(loader, "factors", []).append(trainer.steps / 8)
            if trainer.steps == crash:
                raise OSError

        seed_everything(seed)
        torch.manual_seed(seed)
        (loader, validation), trainer = LOADERS[kind](), fresh()
        if (directory := tmp_path / directory).exists():
            trainer.restore(directory)
        options = {"val_loader": validation, "on_step": on_step, "on_epoch": on_epoch}
        return trainer.fit(loader, steps=steps, validate_every=2, checkpoints=directory, **options)

    whole = run("whole", 11)
    run("cut", 2)
    run("cut", 11, seed=1, pause=3)
    run("cut", 11, seed=2, pause=6)
    with pytest.raises(OSError):
        run("cut", 11, seed=3, crash=10)
    assert run("cut", 11, seed=4) == whole


def test_an_endless_run_keeps_its_best_and_ends_once(tmp_path, caplog):
    checkpoints = Checkpoints(tmp_path, every_steps=2, keep=1, monitor="val_loss")
    options = {"steps": 8, "val_loader": [np.full(4, 1.5, np.float32)], "checkpoints": checkpoints}
    first, second = level_trainer(), level_trainer()
    assert first.fit(itertools.cycle(ROWS), **options) == second.fit(
        itertools.cycle(ROWS), **options
    )
    assert second.steps == 8 and "nothing left to train" in caplog.text
    assert sorted(path.name[-1] for path in tmp_path.iterdir()) == ["2", "4"]
    second.restore(checkpoints.best())
    assert second.steps == 4 == 2 + 2 * by_hand((ROWS * 2)[:8], 1.5)[1][1::2].argmin()


def test_an_early_stop_stays_and_sigterm_saves(tmp_path, caplog):
    def run(steps, on_step=None):
        options = {"on_step": on_step, "on_epoch": lambda trainer, _: trainer.steps == 6}
        trainer.fit(ROWS, steps=steps, validate_every=3, checkpoints=tmp_path, **options)
        return trainer.steps

    trainer, handler = level_trainer(), signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match="143"):
            run(20, lambda _, result: result.step == 3 and signal.raise_signal(signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, handler)
    trainer = level_trainer()
    assert [run(20), run(20), run(21)] == [6, 6, 21] and trainer.epochs == 7
    assert "after step 6. To train on, ask for more than 20 steps" in caplog.text


def test_going_back_to_earlier_weights_does_not_lengthen_the_run(fresh, tmp_path):
    (trainer := fresh()).save(tmp_path)
    history = trainer.fit(
        ROWS, steps=6, validate_every=2, on_epoch=lambda t, _: t.restore(tmp_path)
    )
    expected = np.reshape([signature(rows) for rows in (ROWS * 2)[:6]], (3, 2)).mean(1)
    assert history["rows"] == list(expected)


def test_a_later_stage_begins_at_the_start_of_its_own_loader(fresh, tmp_path):
    (trainer := fresh()).fit(ROWS, steps=2, checkpoints=tmp_path)
    assert trainer.fit(ROWS[:3], steps=3, checkpoints=tmp_path)["rows"][-1] == signature(ROWS[0])


def test_the_average_is_validated_and_monitored(tmp_path):
    trainer = Trainer(Level(), optax.sgd(0.5), distance, ema=0.5, devices=[0])
    checkpoints, loader = Checkpoints(tmp_path, monitor="val_ema_loss"), [np.full(4, 8.0)]
    options = {"val_loader": [np.full(4, 6.0)], "checkpoints": checkpoints}
    history = trainer.fit(loader, steps=3, validate_every=1, **options)
    assert (history["val_loss"], history["val_ema_loss"]) == ([4, 4, 4], [4, 0, 1])
    assert checkpoints.best().name.endswith("2")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 2, "steps": 3}, "either `epochs`, or `steps`"),
        ({"validate_every": 3}, "either `epochs`, or `steps`"),
        ({"steps": 3, "validate_every": 0}, "validate_every"),
        ({"steps": 3, "validate_every": 2, "val_loader": iter(ROWS)}, "2 are needed"),
        ({"val_loader": ROWS, "validate_ema": True}, "give `Trainer` an `ema`"),
    ],
)
def test_bad_arguments_are_refused_before_any_step(fresh, options, message):
    with pytest.raises(ValueError, match=message):
        (trainer := fresh()).fit(ROWS, **options)
    assert trainer.steps == 0


def test_an_iterator_that_runs_out_says_when(fresh):
    with pytest.raises(ValueError, match="no batches for step 6"):
        fresh().fit(iter(ROWS), steps=9, validate_every=4)
