import copy
import json
import random
import resource
import shutil
import signal
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from recipes import TorchGanLoop, assert_same_weights, gan_batch, gan_trainer
from small_run import Net, batches, new_trainer, squared_error, start_python
from twins import (
    arrays_of,
    assert_close,
    assert_identical,
    assert_same_state,
    cross_entropy,
    rows,
    sgd,
    torch_steps,
    twins,
)

from jaxsync import CheckpointError, Checkpoints, Trainer

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format_1"


@pytest.mark.usefixtures("x64")
def test_a_run_moves_to_fewer_devices_and_still_equals_pytorch(backend, tmp_path):
    net, model = twins(backend)
    data = [rows(7, seed) for seed in range(3)]
    for step, devices in enumerate([4, 2, 1]):
        trainer = Trainer(model, sgd(), cross_entropy, devices=range(devices))
        if step:
            trainer.restore(tmp_path)
        trainer.step(data[step])
        trainer.save(tmp_path)
    torch_steps(net, data)
    assert trainer.steps == 3
    assert_same_state(trainer.model, net)


def test_the_same_devices_continue_bit_for_bit(tmp_path):
    first, second = (new_trainer([0, 1], seed=seed, dropout=0.3) for seed in (5, 6))
    first.fit(batches(6, 5), progress=False)
    first.save(tmp_path)
    second.restore(tmp_path)
    assert (second.steps, second.epochs) == (2, 1)
    for batch in batches(6, 6, seed=1):
        assert first.step(batch).loss == second.step(batch).loss
    assert_identical(first.model, second.model)


def test_a_resume_at_the_short_last_batch_pads_as_the_run_did(tmp_path, compilations):
    data, (whole, resumed) = batches(34, 19, 34), (new_trainer([0, 1]) for _ in range(2))
    whole.step(data[0])
    whole.save(tmp_path)
    resumed.restore(tmp_path)
    for batch in data[1:]:
        assert whole.step(batch).loss == resumed.step(batch).loss
    assert_identical(resumed.model, whole.model)
    assert len(compilations) == 2
    for _ in range(101):  # as if the script had been given a smaller batch size
        resumed.step(data[1])
    assert len(compilations) == 3


def test_random_keys_in_the_optimizer_are_kept(tmp_path):
    first, second = (
        Trainer(Net(), optax.add_noise(0.1, 0.5, key=key), squared_error, devices=[0])
        for key in (1, 2)
    )
    first.save(tmp_path)
    second.restore(tmp_path)
    for trainer in (first, second):
        trainer.step(batches(4)[0])
    assert_identical(first.model, second.model)


class Interruption(Exception):
    pass


@pytest.mark.parametrize("last_step", [5, 6])
def test_fit_resumes_by_itself_with_the_same_shuffling(tmp_path, last_step):
    def fit(directory, on_step=None):
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(batches(17)[0], 6, shuffle=True)
        trainer = new_trainer([0, 1], dropout=0.3)
        checkpoints = Checkpoints(tmp_path / directory, every_steps=2, keep=1)
        return trainer, trainer.fit(loader, 3, checkpoints=checkpoints, on_step=on_step)

    def interrupt(trainer, result):
        if result.step > last_step:
            raise Interruption

    whole, history = fit("whole")
    with pytest.raises(Interruption):
        fit("cut", interrupt)
    steps = []
    resumed, resumed_history = fit("cut", lambda _, result: steps.append(result.step))
    assert steps == list(range(7, 10) if last_step == 6 else range(5, 10))
    assert resumed_history == history
    assert_identical(resumed.model, whole.model)


def test_the_last_few_the_best_and_manual_saves_are_kept(tmp_path):
    trainer, checkpoints = new_trainer([0]), Checkpoints(tmp_path, keep=2, mode="max")
    trainer.save(tmp_path)
    history = trainer.fit(batches(8), 5, checkpoints=checkpoints)
    assert np.argmax(history["loss"]) == 0
    assert [int(path.name[-2:]) for path in sorted(tmp_path.iterdir())] == [1, 2, 5, 6]
    trainer.restore(checkpoints.best())
    assert trainer.epochs == 1


def test_a_misspelt_monitor_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"'val_acc'.*\['loss', 'absolute'\]"):
        checkpoints = Checkpoints(tmp_path, monitor="val_acc", mode="max")
        new_trainer([0]).fit(batches(8), checkpoints=checkpoints)


def test_only_a_loss_is_monitored_without_a_mode():
    for name in [None, "loss", "val_loss", "val_d/loss", "loss_kl"]:
        assert Checkpoints("run", monitor=name).mode is None
    for name in ["val_accuracy", "gloss", "lossless_rate"]:
        with pytest.raises(ValueError, match=f"'{name}', which is no loss.*mode='max'"):
            Checkpoints("run", monitor=name)


def test_format_1_opens_and_continues():
    trainer = new_trainer([0, 1], dropout=0.3)
    trainer.restore(FORMAT_1)
    expected = json.loads((FORMAT_1 / "expected.json").read_text())
    assert (trainer.steps, trainer.epochs) == (3, 1)
    assert {name: a.tolist() for name, a in arrays_of(trainer.model).items()} == expected["saved"]
    trainer.model.dropout.deterministic = True
    trainer.step(batches(6, seed=1)[0])
    for name, array in arrays_of(trainer.model).items():
        assert_close(array, expected["one step later"][name], 1e-5)


@pytest.mark.usefixtures("x64")
def test_format_2_opens_and_continues(tmp_path):
    """The fixture is of the same run on one device, stopped by `on_step` at step 4."""
    shutil.copytree(FORMAT_1.with_name("format_2"), tmp_path, dirs_exist_ok=True)
    trainer, loader = gan_trainer(devices=[0, 1]), GanLoader()
    history = trainer.fit(loader, 2, checkpoints=tmp_path)
    fresh = GanLoader()
    expected = TorchGanLoop([*fresh, *fresh])
    assert_close(history["loss"], np.sum(expected.losses, 1).reshape(2, 3).mean(1))
    assert_same_weights(trainer.model, expected.gan, 1e-7)
    assert_same_weights(trainer.ema_model, expected.average, 1e-7)
    assert trainer.model.note == "set in the first epoch"


class GanLoader:
    def __init__(self):
        self.batches, self.generator = [gan_batch(6, seed) for seed in range(3)], random.Random(0)

    def __iter__(self):
        self.generator.shuffle(self.batches)
        return iter(self.batches)


def rewrite_manifest(path, old, new):
    manifest = path / "manifest.json"
    manifest.write_text(manifest.read_text().replace(old, new))


def damage_files(path, change):
    for file in (path / "arrays").rglob("*"):
        if file.is_file() and file.parent.name == "d":
            file.write_bytes(change(file.read_bytes()))


DAMAGE = {
    "newer": (lambda p: rewrite_manifest(p, '"format": 1', '"format": 4'), "format 4.*Upgrade"),
    "edited": (lambda p: rewrite_manifest(p, '"steps": 3', '"steps": 4'), "damaged.*checksum"),
    "empty manifest": (lambda p: (p / "manifest.json").write_text(""), "damaged"),
    "no manifest": (lambda p: (p / "manifest.json").unlink(), "damaged"),
    "no arrays": (lambda p: shutil.rmtree(p / "arrays"), "damaged"),
    "truncated": (lambda p: damage_files(p, lambda data: data[:-9]), "damaged"),
    "overwritten": (lambda p: damage_files(p, lambda data: data[::-1]), "damaged"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_bad_checkpoint_is_refused_whole(tmp_path, name):
    damage, message = DAMAGE[name]
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    damage(tmp_path / "checkpoint-000001")
    trainer = new_trainer([0], dropout=0.3)
    with pytest.raises(CheckpointError, match=message):
        trainer.restore(tmp_path)
    assert trainer.steps == 0
    assert_identical(trainer.model, Net())


def test_a_checkpoint_of_something_else_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"norm.bias` is float32\[5\] there and float32\[6\]"):
        new_trainer([0], width=6).restore(FORMAT_1)
    with pytest.raises(CheckpointError, match=r"has no `optimizer\."):
        Trainer(Net(), optax.sgd(0.1), squared_error, devices=[0]).restore(FORMAT_1)
    with pytest.raises(FileNotFoundError, match="no complete checkpoint"):
        new_trainer([0]).restore(tmp_path)


def test_a_full_disk_loses_nothing(tmp_path):
    trainer = new_trainer([0], width=5000)
    trainer.save(tmp_path)
    trainer.step(batches(4)[0])
    before = nnx.clone(trainer.model)
    # A limit on file sizes makes the kernel refuse writes, as a full disk does.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(CheckpointError, match="free space"):
            trainer.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert_identical(trainer.model, before)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-000001"]
    trainer.restore(tmp_path)
    assert trainer.steps == 0


def test_every_dtype_survives(tmp_path):
    def build(fill):
        model = Net()
        dtypes = [jax.numpy.bfloat16, np.float16, np.int8, bool, np.complex64]
        model.extras = nnx.List(nnx.Variable(jax.numpy.full(2, fill, dtype)) for dtype in dtypes)
        model.empty = nnx.Variable(jax.numpy.zeros((0, 3)))
        return Trainer(model, optax.sgd(0.1), squared_error, devices=[0])

    saved, restored = build(3), build(0)
    saved.save(tmp_path)
    restored.restore(tmp_path)
    assert_identical(restored.model, saved.model)


SAVING_FOR_EVER = """
import sys, jaxsync, small_run
checkpoints = jaxsync.Checkpoints(sys.argv[1], every_steps=1, keep=1)
report = lambda trainer, result: print(result.step, flush=True)
small_run.new_trainer([0]).fit(small_run.batches(4) * 1000, checkpoints=checkpoints, on_step=report)
"""


@pytest.mark.sweep
def test_a_kill_at_any_moment_leaves_a_whole_checkpoint(tmp_path):
    trainer, run = new_trainer([0]), tmp_path / "run"
    states = []
    for _ in range(2):
        with start_python("-c", SAVING_FOR_EVER, run) as child:
            steps = (int(line) for line in child.stdout if line.strip().isdigit())
            assert next(steps) == trainer.steps + 1
            next(steps), next(steps)  # a save starts only once the one before is whole
            # A stopped process has written what a killed one would have, and can go on.
            for delay in np.random.default_rng(len(states)).uniform(0, 0.05, 8):
                time.sleep(delay)
                child.send_signal(signal.SIGSTOP)
                time.sleep(0.02)
                shutil.copytree(run, tmp_path / "stopped")
                child.send_signal(signal.SIGCONT)
                trainer.restore(tmp_path / "stopped")
                states.append((trainer.steps, arrays_of(trainer.model)))
                shutil.rmtree(tmp_path / "stopped")
            while not list(run.glob(".incomplete-*")):
                assert child.poll() is None
            child.kill()
        trainer.restore(run)
        states.append((trainer.steps, arrays_of(trainer.model)))

    reference = new_trainer([0])
    for steps, state in states:
        while reference.steps < steps:
            reference.step(batches(4)[0])
        assert reference.steps == steps
        jax.tree.map(lambda a, b: assert_close(a, b, 1e-3), state, arrays_of(reference.model))


def test_a_broken_install_is_not_blamed_on_the_checkpoint(tmp_path, monkeypatch):
    trainer = new_trainer()
    trainer.save(tmp_path)
    monkeypatch.setitem(sys.modules, "jaxsync._storage.orbax", None)
    with pytest.raises(ImportError):
        trainer.restore(tmp_path)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("has_trained", [pytest.param(False, marks=pytest.mark.sweep), True])
def test_the_weights_alone_start_a_new_run(backend, has_trained, tmp_path):
    def build(model):
        is_torch = isinstance(model, torch.nn.Module)
        lookahead = optax.lookahead(optax.adam(0.1), 2, 0.5)  # which keeps a copy of the weights
        optimizer = torch.optim.Adam(model.parameters(), 0.1) if is_torch else lookahead
        return Trainer(model, optimizer, cross_entropy, ema=0.5, devices=[0])

    (net, model), loader = twins(backend), [rows(6), rows(6, 1)]
    first = Trainer(model, sgd(), cross_entropy, freeze="w1", devices=[0])
    first.fit(loader, checkpoints=tmp_path)
    trainer = build(net if backend == "torch" else model)
    trainer.fit(loader, int(has_trained))
    trainer.restore(tmp_path, weights_only=True)
    assert (trainer.steps, trainer.epochs) == (0, 0)
    assert_identical(trainer.model, first.model)
    fresh = build(copy.deepcopy(net) if backend == "torch" else first.model)
    assert trainer.fit(loader) == fresh.fit(loader)
    assert_identical(trainer.ema_model, fresh.ema_model)


def test_a_script_that_starts_from_the_weights_alone_resumes_its_own_run(tmp_path):
    def run(steps):
        trainer, taken = Trainer(Net(), sgd(), squared_error, devices=[0]), []
        trainer.restore(FORMAT_1, weights_only=True)
        trainer.fit(
            batches(4), steps=steps, checkpoints=tmp_path, on_step=lambda _, r: taken.append(r.step)
        )
        return taken

    assert [run(1), run(2)] == [[1], [2]]
    with pytest.raises(CheckpointError, match=r"norm.bias` is float32\[5\] there.*same model\."):
        new_trainer([0], width=6).restore(FORMAT_1, weights_only=True)
