"""What callbacks change around the step comes back in a resumed run."""

import argparse
import dataclasses
import datetime
import enum
import itertools
import random
import types
import weakref
from collections import deque

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from loader_kinds import Endless, Level, Wrapping, level_trainer, seed_everything
from twins import rows, twins

from jaxsync import CheckpointError, ResumeWarning, Trainer

Stage = enum.Enum("Stage", "EARLY LATE")


@dataclasses.dataclass(frozen=True)
class Frozen:
    weight: float
    norm: object = abs


class Config:
    shared = 1.0


BETA = 1.0


def plain_data():
    """Each epoch changes values of every kind, and the loss reads them all."""
    global BETA
    BETA, Config.shared = 1.0, 1.0
    args = argparse.Namespace(beta=1.0, stage=Stage.EARLY, term=jnp.sin, recent=deque([0.0], 2))
    args.frozen = base = Frozen(1.0)
    args.weights, args.tensor, args.key = np.ones(300), torch.ones(2), jax.random.key(0)
    options, factor = {"terms": [1.0], "dropped": 1.0}, 1.0
    teacher, generator = Level(), random.Random(0)

    def other_term(x):
        return jnp.cos(x)

    def on_epoch(trainer, _):
        global BETA
        nonlocal factor
        BETA, Config.shared, factor = BETA * 0.9, Config.shared + 0.1, factor * 0.8
        args.beta, args.stage, args.term = generator.random(), Stage.LATE, other_term
        args.frozen = dataclasses.replace(args.frozen, weight=args.frozen.weight / 2 + base.weight)
        args.weights[150] += 1
        args.tensor.mul_(0.5)
        args.key, args.added = jax.random.split(args.key)[0], getattr(args, "added", 0) + 1
        args.recent.append(args.beta)
        options["terms"].append(args.beta)
        options.pop("dropped", None)
        options[trainer.epochs] = 0.25
        teacher.w[...] = (teacher.w[...] + trainer.model.w[...]) / 2
        trainer.model.scale = np.float32(trainer.model.scale * 0.9)

    def loss_fn(model, rows):
        numbers = [BETA, Config.shared, factor, args.beta, args.stage.value, args.frozen.weight]
        numbers += [args.weights[150], *args.tensor.tolist(), getattr(args, "added", 0)]
        numbers += [*args.recent, *options["terms"], len(options), "dropped" in options]
        target = sum(numbers) + jax.random.uniform(args.key) + args.term(teacher.w[...])
        return (model.scale * model.w - rows - target) ** 2

    return loss_fn, {"on_epoch": on_epoch}


def callbacks_with_counters():
    config = types.SimpleNamespace(beta=0.0, gamma=0.0)

    class WarmUp:
        calls = 0

        def __call__(self, *_):
            self.calls += 1
            config.beta = min(self.calls, 3) / 3

    def on_epoch(*_):
        nonlocal epochs
        epochs += 1
        config.gamma = epochs

    epochs = 0
    callbacks = {"on_step": WarmUp(), "on_epoch": on_epoch}
    return lambda model, rows: (model.w - rows * config.beta - config.gamma) ** 2, callbacks


@pytest.mark.filterwarnings("ignore::jaxsync.RecompilationWarning")
@pytest.mark.parametrize("script", [plain_data, callbacks_with_counters])
def test_a_resumed_run_has_what_callbacks_changed(script, tmp_path):
    def run(directory, epochs):
        loss_fn, callbacks = script()
        trainer = Trainer(Level(), optax.sgd(0.1), loss_fn, devices=[0])
        return trainer.fit([np.ones(4)], epochs, checkpoints=tmp_path / directory, **callbacks)

    run("cut", 1), run("cut", 2)
    assert run("cut", 4) == run("whole", 4)


def test_a_loss_that_counts_and_draws_does_not_notice_a_pause(tmp_path):
    def run(directory, stop=None):
        def loss_fn(model, rows):
            state.calls += 1
            return (model.w - rows * state.calls - state.generator.random() - random.random()) ** 2

        random.seed(0)
        state = types.SimpleNamespace(calls=0, generator=np.random.default_rng(0))
        return Trainer(Level(), optax.sgd(0.1), loss_fn, devices=[0]).fit(
            [np.ones(4)] * 2,
            3,
            val_loader=[np.ones(4)],
            on_step=lambda _, result: result.step == stop,
            checkpoints=tmp_path / directory,
        )

    run("cut", stop=3)
    assert run("cut") == run("whole")


def test_iterators_go_on_and_a_dataset_that_the_loss_reaches_is_the_loaders(tmp_path):
    def run(directory, epochs):
        def loss_fn(model, rows):
            return (model.w - rows * next(weights) * next(factors) - bool(dataset)) ** 2

        seed_everything()
        weights, factors, dataset = iter(range(99)), itertools.count(1, -0.25), Endless()
        trainer = Trainer(Level(), optax.sgd(0.1), loss_fn, devices=[0])
        return trainer.fit(Wrapping(dataset), epochs, checkpoints=tmp_path / directory)

    run("cut", 2)
    assert run("cut", 3) == run("whole", 3)


def test_a_second_fit_in_one_process_leaves_callbacks_and_generators_as_they_are(tmp_path):
    def on_epoch(*_):
        state["epochs"] += 1
        generator.random()

    trainer, state, generator = level_trainer(), {"epochs": 0}, random.Random(0)
    trainer.fit([np.ones(4)], 2, checkpoints=tmp_path, on_epoch=on_epoch)
    state["epochs"] = 0
    generator.seed(1)
    trainer.fit([np.ones(4)], 3, checkpoints=tmp_path, on_epoch=on_epoch)
    assert (state["epochs"], generator.random()) == (
        1,
        [*map(random.Random.random, [random.Random(1)] * 2)][1],
    )


def test_patience_comes_back_but_not_a_log_or_a_count_of_this_jobs_steps(tmp_path):
    def run():
        state, log = {"steps": 0, "patience": 4}, []

        def on_step(*_):
            state_of_job["steps"] += 1
            return state_of_job["steps"] == 5

        def on_epoch(trainer, _):
            log.append(trainer.epochs)
            state["patience"] -= 1
            return not state["patience"]

        state_of_job = {"steps": 0}
        callbacks = {"on_step": on_step, "on_epoch": on_epoch}
        level_trainer().fit([np.ones(4)] * 2, 9, checkpoints=tmp_path, **callbacks)
        return log, state_of_job["steps"]

    assert [run(), run()] == [([1, 2], 5), ([3, 4], 3)]


def test_a_loop_of_ones_own_gets_its_config_back(tmp_path):
    def build():
        config = {"beta": 1.0, "epochs": 3}
        loss_fn = lambda model, rows: (model.w - rows * config["beta"]) ** 2  # noqa: E731
        return Trainer(Level(), optax.sgd(0.1), loss_fn, devices=[0]), config

    (first, config), (second, other) = build(), build()
    config["beta"], other["epochs"] = 2.0, 5
    first.save(tmp_path)
    second.restore(tmp_path)
    assert other == {"beta": 2.0, "epochs": 5}


def test_a_teacher_that_is_a_copy_of_the_model_comes_back(backend, tmp_path):
    def run(directory, epochs):
        def on_epoch(trainer, _):
            state.teacher = trainer.ema_model
            state.teacher.eval()

        def loss_fn(model, batch):
            return (model(batch[0]) - (state.teacher(batch[0]) if state.teacher else 1)) ** 2

        state = types.SimpleNamespace(teacher=None)
        trainer = Trainer(twins(backend)[1], optax.sgd(0.1), loss_fn, ema=0.5, devices=[0])
        return trainer.fit([rows(4)], epochs, checkpoints=tmp_path / directory, on_epoch=on_epoch)

    run("cut", 1), run("cut", 2)
    assert run("cut", 3) == run("whole", 3)


def test_a_run_does_not_go_on_without_an_object_that_nothing_can_build(tmp_path):
    def build():
        def fit(epochs):
            return trainer.fit([np.ones(4)], epochs, checkpoints=tmp_path, on_epoch=on_epoch)

        state = types.SimpleNamespace(teacher=None)
        loss_fn = lambda model, rows: (model.w - rows - bool(state.teacher)) ** 2  # noqa: E731
        on_epoch = lambda t, _: t.epochs == 1 and setattr(state, "teacher", Scale(2))  # noqa: E731
        return (trainer := Trainer(Level(), optax.sgd(0.5), loss_fn, devices=[0])), fit, state

    build()[1](1)
    trainer, fit, state = build()
    message = r"`loss_fn.<state>.teacher` to a Scale"
    with pytest.raises(CheckpointError, match=f"{message}.*assign it"):
        fit(2)
    with pytest.warns(ResumeWarning, match=message):
        trainer.restore(tmp_path)
    with pytest.raises(CheckpointError, match=message):
        trainer.step(np.ones(4))
    state.teacher = Scale(2)
    assert fit(2)["loss"] == [1, 1]
    with pytest.raises(CheckpointError, match=message):  # the next job needs it too
        build()[1](3)


class Patience:
    def __init__(self):
        self.losses, self.best, self.log = [], None, {"epochs": []}

    def __call__(self, trainer, figures):
        self.log["epochs"].append(trainer.epochs)
        self.losses.append({"loss": figures["loss"]})
        if self.best is None:
            self.best = np.full(2, figures["loss"])
        return self.is_over()

    def is_over(self):
        return len(self.losses) == 3

    def report(self):
        return self.log


def test_what_a_callback_reads_comes_back_and_what_it_only_adds_to_does_not(tmp_path):
    for epochs in (2, 9):
        history = level_trainer().fit(
            [np.ones(4)], epochs, checkpoints=tmp_path, on_epoch=(stop := Patience())
        )
    assert [entry["loss"] for entry in stop.losses] == history["loss"] and history.epochs == 3
    assert (stop.best.tolist(), stop.report()) == ([1, 1], {"epochs": [3]})


@pytest.mark.parametrize("target", ["model", "config"])
def test_a_count_of_steps_comes_back_before_it_has_changed_anything(tmp_path, target):
    def run(epochs):
        def edit_model(trainer, _):
            trainer.model.scale = 1.0 if next(calls) < 2 else 0.0

        def edit_config(*_):
            nonlocal scale
            scale = 1.0 if next(calls) < 2 else 0.0

        scale, calls = 1.0, itertools.count(1)
        loss_fn = lambda model, rows: (model.w * 0 + rows) * model.scale * scale  # noqa: E731
        on_step = edit_model if target == "model" else edit_config
        trainer = Trainer(Level(), optax.sgd(0.1), loss_fn, devices=[0])
        return trainer.fit([np.ones(4)], epochs, checkpoints=tmp_path, on_step=on_step)["loss"]

    assert [run(1), run(3)] == [[1], [1, 1, 0]]


def test_a_callbacks_own_state_that_cannot_be_saved_stops_a_resume(tmp_path):
    def fit(trainer, epochs):
        def on_epoch(*_):
            state.stamp = state.stamp or datetime.datetime.now()
            return next(answers)

        answers, state = (epoch == 2 for epoch in range(9)), types.SimpleNamespace(stamp=None)
        trainer.fit([np.ones(4)], epochs, checkpoints=tmp_path, on_epoch=on_epoch)

    fit(level_trainer(), 1)
    with pytest.raises(CheckpointError, match=r"`on_epoch.<answers>`.*call `restore` before"):
        fit(trainer := level_trainer(), 2)
    trainer.restore(tmp_path)
    with pytest.warns(ResumeWarning, match="<answers>"):
        fit(trainer, 2)


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, rows):
        return rows * self.factor


class Transforming:
    def __init__(self):
        self.transforms, self.last, self.weights = [Scale(1)], np.sqrt, torch.ones(4)

    def __iter__(self):
        for _ in range(2):
            rows = torch.multinomial(self.weights, 4, True).numpy()
            yield self.last(self.transforms[0](rows))


def test_a_curriculum_comes_back(tmp_path):
    def run(directory, epochs):
        def on_epoch(trainer, _):
            loader.transforms, loader.last = [Scale(trainer.epochs + 1)], stronger
            loader.weights = loader.weights * torch.tensor([1, 2, 3, 4])

        seed_everything()
        loader, stronger = Transforming(), lambda rows: rows**2
        checkpoints = tmp_path / directory
        return level_trainer().fit(loader, epochs, checkpoints=checkpoints, on_epoch=on_epoch)

    run("cut", 2), run("cut", 3)
    assert run("cut", 4) == run("whole", 4)


def test_a_run_does_not_go_on_by_itself_without_what_a_callback_gave_the_loader(tmp_path):
    def run(epochs):
        def on_epoch(*_):
            loader.last = lambda rows: rows**2

        loader = Transforming()
        level_trainer().fit(loader, epochs, checkpoints=tmp_path, on_epoch=on_epoch)

    run(1)
    with pytest.raises(CheckpointError, match=r"`loader.last` to <lambda>"):
        run(2)


@pytest.mark.parametrize("stop", [1, 2, 4])
def test_what_on_step_sets_on_the_loader_comes_back(tmp_path, stop):
    class Growing:
        def __init__(self):
            self.scale, self.shift, self.passes = 1, 0, 0

        def __iter__(self):
            self.passes += 1
            return (np.full(4, row * self.scale + self.shift + self.passes) for row in range(4))

    def run(directory, stop=None):
        def on_step(_, result):
            loader.scale, loader.shift = result.step + 1, 3 * (result.step > 0)
            return result.step == stop

        loader = Growing()
        return level_trainer().fit(loader, 2, checkpoints=tmp_path / directory, on_step=on_step)

    run("cut", stop), run("cut", stop + 1)
    assert run("cut") == run("whole")


def test_what_a_callback_does_to_the_torch_module_comes_back(tmp_path):
    def run(directory, epochs):
        def on_epoch(trainer, _):
            net[1].negative_slope *= 2
            net[2].eval()
            net[0].bias.requires_grad_(False)

        torch.manual_seed(0)
        nn = torch.nn
        net = nn.Sequential(nn.Linear(2, 3), nn.LeakyReLU(), nn.BatchNorm1d(3), nn.Linear(3, 1))
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        trainer = Trainer(net, optimizer, lambda model, x: model(x) ** 2, devices=[0])
        loader = [torch.randn(4, 2)]
        history = trainer.fit(loader, epochs, checkpoints=tmp_path / directory, on_epoch=on_epoch)
        return history, net[1].negative_slope, net[0].weight.tolist()

    run("cut", 1)
    assert run("cut", 2) == run("whole", 2)


def test_a_tied_parameter_stays_tied_when_it_comes_back_frozen(tmp_path):
    def run(directory, epochs):
        def on_epoch(trainer, _):
            trainer.model.first = trainer.model.second = nnx.Variable(trainer.model.first[...])
            return gone is None

        model, gone = Level(), weakref.proxy(Config())
        model.first = model.second = nnx.Param(jnp.ones(()))
        loss_fn = lambda m, rows: (m.w + m.first + m.second - rows) ** 2  # noqa: E731
        trainer = Trainer(model, optax.sgd(0.1, 0.5), loss_fn, devices=[0])
        checkpoints = tmp_path / directory
        return trainer.fit([np.ones(4)], epochs, checkpoints=checkpoints, on_epoch=on_epoch)

    run("cut", 1)
    assert run("cut", 3) == run("whole", 3)
