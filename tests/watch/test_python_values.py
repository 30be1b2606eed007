"""A loss and a model see at each call what their Python would see.

Each program is built twice. One copy runs through an entry point, and the other as plain Python.
"""

import argparse
import dataclasses
import functools
import gc
import itertools
import os
import random
import sys
import types
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from jax.extend.core import Jaxpr
from twins import assert_close
from wrappers.test_data_parallel import module_of

import jaxsync
import torch_bridge
import torch_bridge.nn
from jaxsync import DataParallel, MultiDevicesTrainStep, Shared, Trainer
from jaxsync._parallel import device_program

X = np.ones((3, 2), np.float32)
FACTOR = 1.0
STEPS = 6


@dataclasses.dataclass(slots=True)
class Slotted:
    factor: float


class Scaler:
    factor = 1.0

    def scale(self, x):
        return x * self.factor


# A program gives a function of an array, and what changes before each step, if anything does.
PROGRAMS = {}


def program(make):
    PROGRAMS[make.__name__] = make


@program
def a_closure():
    factor = 1.0

    def change(value):
        nonlocal factor
        factor = value

    return (lambda x: x * factor), change


@program
def a_global_of_a_helper():
    def helper(x):
        return x * FACTOR

    return (lambda x: helper(x)), functools.partial(globals().__setitem__, "FACTOR")


@program
def a_slot():
    config = Slotted(1.0)
    change = functools.partial(setattr, config, "factor")
    return functools.partial(lambda c, x: x * c.factor, config), change


@program
def a_class_attribute():
    kind = type("Own", (Scaler,), {})
    return kind().scale, functools.partial(setattr, kind, "factor")


@program
def a_computed_name():
    args = argparse.Namespace(lambda_0=1.0, lambda_1=1.0)
    change = functools.partial(setattr, args, "lambda_1")
    return (lambda x: sum(x * getattr(args, f"lambda_{k}") for k in range(2))), change


@program
def keywords_from_a_namespace():
    args = argparse.Namespace(a=1.0)
    change = functools.partial(setattr, args, "a")
    return (lambda x: (lambda a: x * a)(**vars(args))), change


@program
def an_attribute_that_is_added_later():
    config = Scaler()
    return (
        lambda x: x * getattr(config, "late", 0.5)
    ), lambda v: v > 3 and setattr(config, "late", v)


@program
def one_entry_of_a_large_array():
    table = np.ones(200_000)
    return (lambda x: x * float(table[77_777])), functools.partial(table.put, 77_777)


@program
def one_entry_of_a_list_that_is_too_long():
    table = [1.0] * 300_000
    return (lambda x: x * table[-3]), functools.partial(table.__setitem__, -3)


@program
def a_tensors_data():
    factor = torch.ones(1000)
    values = factor.numpy()
    return (lambda x: x * float(values[501])), lambda value: factor.data[501].fill_(value)


@program
def the_environment():
    def change(value):
        os.environ["A_LOSS_WEIGHT"] = str(value)

    return (lambda x: x * float(os.environ["A_LOSS_WEIGHT"])), change


@program
def a_torch_scheduler():
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    return (lambda x: x * scheduler.get_last_lr()[0]), lambda _: (
        optimizer.step(),
        scheduler.step(),
    )


@program
def an_iterator():
    weights = itertools.count(2.0)
    return (lambda x: x * next(weights)), None


@program
def a_python_generator():
    weights = (1 / n for n in range(1, 100))
    return (lambda x: x * next(weights)), None


@program
def a_queue():
    weights = [2.0 + n for n in range(20)]
    return (lambda x: x * weights.pop()), None


@program
def a_seeded_generator():
    rng = np.random.default_rng(0)
    return (lambda x: x * rng.beta(0.4, 0.4)), None


@program
def the_global_generators():
    np.random.seed(0)
    random.seed(0)
    return (lambda x: x * np.random.beta(0.4, 0.4) + random.random()), None


@program
def a_warm_up_counter():
    class Loss:
        calls = 0

        def __call__(self, x):
            self.calls += 1
            return x + 1 if self.calls > 3 else x

    return Loss(), None


@program
def every_other_call():
    state = {"calls": 0}

    def function(x):
        state["calls"] += 1
        return x * state["calls"] if state["calls"] % 2 else x - 3

    return function, None


def as_loss(function):
    trainer = Trainer(nnx.Dict(), optax.sgd(0.1), lambda _, x: function(x), devices=[0, 1])
    return lambda: trainer.step(X).loss


def as_trained_model(backend, function):
    model = module_of(lambda x: function(x), backend)
    trainer = Trainer(model, optax.sgd(0.1), lambda model, x: model(x), devices=[0, 1])
    return lambda: trainer.step(X).loss


def as_wrapped_model(backend, function):
    parallel = DataParallel(module_of(lambda x: function(x), backend), [0, 1])
    return lambda: parallel(X).mean()


def as_torch_loss(function):
    loss_fn = torch_bridge.function(lambda model, x: function(x))
    trainer = Trainer(torch.nn.Identity(), optax.sgd(0.1), loss_fn, devices=[0, 1])
    return lambda: trainer.step(X).loss


def as_plain_call(make, function):
    call = make(module_of(lambda x: function(x), "torch"))
    return lambda: call(X).mean()


def as_part_of_a_torch_program(function):
    model = torch_bridge.nn.DataParallel(module_of(lambda x: function(x), "torch"), [0, 1])

    def call():
        result = model(torch.from_numpy(X)).mean()
        places.append(model.explain().splitlines()[2].split()[3])
        return result

    call.places = places = []
    return call


#: Each takes a function, and gives one that returns the mean of `function(X)`.
ENTRIES = {
    "loss": as_loss,
    "Trainer": functools.partial(as_trained_model, "flax"),
    "DataParallel": functools.partial(as_wrapped_model, "flax"),
    "torch loss": as_torch_loss,
    "Trainer of a torch module": functools.partial(as_trained_model, "torch"),
    "DataParallel of a torch module": functools.partial(as_wrapped_model, "torch"),
    "convert": functools.partial(as_plain_call, torch_bridge.convert),
    "function": functools.partial(as_plain_call, torch_bridge.function),
    "torch_bridge.nn": as_part_of_a_torch_program,
}


def results(make, entry):
    function, change = make()
    call = entry(function)
    return [(change and change(2.0 + step), float(call()))[1] for step in range(STEPS)]


# Each program goes through a third of the entry points, and each entry point gets a third of them.
@pytest.mark.parametrize(
    ("name", "entry"),
    [
        (name, entry)
        for i, name in enumerate(PROGRAMS)
        for j, entry in enumerate(ENTRIES)
        if (i + j) % 3 == 0
    ],
)
def test_each_call_gives_what_plain_python_gives(name, entry, compilations, monkeypatch):
    monkeypatch.setenv("A_LOSS_WEIGHT", "1")
    expected = results(PROGRAMS[name], lambda function: lambda: function(X).mean())
    assert len(set(expected)) > 1
    assert_close(np.array(results(PROGRAMS[name], ENTRIES[entry])), np.array(expected), 1e-6)
    assert len(compilations) <= (3 if name == "every_other_call" else 2)


@pytest.fixture
def runs():
    """Counts the runs of functions by name, in a way that they cannot see."""
    counts = {}

    def count(frame, event, _):
        if frame.f_code.co_filename == __file__:
            counts[frame.f_code.co_qualname] = counts.get(frame.f_code.co_qualname, 0) + 1

    before = sys.gettrace()
    sys.settrace(count)
    yield counts
    sys.settrace(before)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.norm = nnx.Linear(2, 2, rngs=rngs), jaxsync.SyncBatchNorm(2, rngs=rngs)
        self.scaler = Scaler()

    def __call__(self, x):
        return self.scaler.scale(nnx.relu(self.norm(self.linear(x))))


class Net(nnx.Module):
    def __init__(self):
        self.block, self.calls = Block(nnx.Rngs(0)), 0

    def __call__(self, x, counts=False):
        if counts:
            self.calls += 1
        return self.block(x) * (1 + self.calls)


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(x) * FACTOR


ROWS = np.random.default_rng(0).normal(size=(5, 2)).astype(np.float32)


def by_hand(model, loss_fn, steps, between=lambda: None):
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    for _ in range(steps):
        between()
        loss, grads = nnx.value_and_grad(lambda model: loss_fn(model, ROWS).mean())(model)
        optimizer.update(model, grads)
        yield float(loss)


@pytest.mark.parametrize("kind", ["flax", "linen", "torch"])
def test_an_ordinary_loss_runs_only_to_be_traced(kind, runs):
    def loss_fn(model, batch):
        return optax.softmax_cross_entropy(model(batch["x"]) * batch["weight"], batch["x"])

    model = {
        "flax": Net,
        "linen": lambda: LinenNet().bind(LinenNet().init(jax.random.key(0), X)),
        "torch": lambda: torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)),
    }[kind]()
    trainer, counts = Trainer(model, optax.sgd(0.1), loss_fn, devices=[0, 1]), []
    for step in range(3):
        trainer.step({"x": ROWS, "weight": Shared(step / 2), "names": [f"{step}"] * 5})
        counts.append(runs[loss_fn.__qualname__])
    assert counts[0] == counts[-1]


@pytest.mark.parametrize("counts", [False, True])
def test_a_loss_that_runs_again_keeps_the_models_trace_and_plan(counts, runs, monkeypatch):
    def mixup(rng):
        def loss_fn(model, x):
            lam = rng.beta(2, 2)
            return (model(lam * x + (1 - lam) * x[::-1], counts) - lam) ** 2

        return loss_fn

    def change(steps=itertools.count()):  # noqa: B008
        monkeypatch.setattr(Scaler, "factor", 2.0 if next(steps) % 8 >= 6 else 1.0)

    reference = Net()
    expected = list(by_hand(reference, mixup(np.random.default_rng(0)), 8, change))
    trainer = Trainer(Net(), optax.sgd(0.1), mixup(np.random.default_rng(0)), devices=[0, 1])
    plans, plan_of = [], device_program.plan_of
    monkeypatch.setattr(device_program, "plan_of", lambda run: plans.append(0) or plan_of(run))
    work = []
    for step in range(8):
        change()
        assert_close(trainer.step(ROWS).loss, expected[step], 1e-4)
        work.append((runs["Block.__call__"], len(plans)))
    assert work[3] == work[5] < work[6]
    assert trainer.model.calls == reference.calls == 8 * counts
    assert_close(trainer.model.block.norm.mean[...], reference.block.norm.mean[...], 1e-5)
    assert Net.__call__.__code__.co_filename == __file__


@pytest.mark.parametrize("wrap", ["Trainer", "DataParallel"])
def test_a_model_keeps_state_in_its_lists_generators_and_modes(wrap):
    class Stateful(nnx.Module):
        def __init__(self):
            self.rng, self.draws = np.random.default_rng(0), []
            self.norm = jaxsync.SyncBatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0))

        def __call__(self, x):
            self.draws.append(self.rng.random())
            if len(self.draws) == 2:
                self.norm.eval()
            return self.norm(x) ** 2 * sum(self.draws)

    reference = Stateful()
    trainer = Trainer(Stateful(), optax.sgd(0.0), lambda model, x: model(x), devices=[0, 1])
    parallel = DataParallel(Stateful(), [0, 1])
    for _ in range(4):
        with warnings.catch_warnings(action="ignore"):  # that the model is in eval mode
            loss = trainer.step(ROWS).loss if wrap == "Trainer" else parallel(ROWS).mean()
        assert_close(loss, reference(ROWS).mean(), 1e-5)


def test_a_models_own_counter_counts_calls():
    model = Net()
    parallel, reference = DataParallel(model, [0, 1]), Net()
    for _ in range(3):
        assert_close(parallel(ROWS, counts=True), reference(ROWS, counts=True), 1e-5)
    assert model.calls == 3


@pytest.mark.parametrize("options", [{}, {"micro_batches": 2, "remat": True}])
def test_arrays_that_a_loss_stores_get_their_values(options, compilations):
    def make():
        state = types.SimpleNamespace(key=jax.random.key(0), center=jnp.zeros(2), log=[])

        def loss_fn(model, x):
            state.key, key = jax.random.split(state.key)
            y = model(x) + jax.random.normal(key, x.shape)
            losses = (y - state.center) ** 2
            state.center = jax.lax.stop_gradient(0.5 * state.center + 0.5 * y.mean(0))
            state.log.append({"rows": jax.lax.stop_gradient(y)})
            return losses

        return nnx.Linear(2, 2, rngs=nnx.Rngs(0)), loss_fn, state

    model, loss_fn, reference = make()
    expected = list(by_hand(model, loss_fn, 4))
    model, loss_fn, state = make()
    trainer = Trainer(model, optax.sgd(0.1), loss_fn, devices=[0, 1], **options)
    assert_close(np.array([trainer.step(ROWS).loss for _ in range(4)]), np.array(expected), 1e-5)
    assert (len(state.log), len(compilations)) == (4, 2)
    assert_close(state.log[-1]["rows"], reference.log[-1]["rows"], 1e-5)
    assert state.key == reference.key


def test_a_mean_teacher_is_the_present_average(compilations):
    def loss_fn(model, x):
        return (model(x) - 0.5 * trainer.ema_model(x)) ** 2 + trainer.epochs

    trainer = Trainer(Net(), optax.sgd(0.3), loss_fn, ema=0.5, devices=[0, 1])
    for _ in range(5):
        student, teacher = nnx.clone(trainer.model), nnx.clone(trainer.ema_model)
        expected = ((student(ROWS) - 0.5 * teacher(ROWS)) ** 2).mean()
        assert_close(trainer.step(ROWS).loss, expected, 1e-5)
    assert len(compilations) == 2


def test_an_array_that_is_written_in_place_is_data(compilations):
    weights = np.array([1.0, 3.0])
    call = as_loss(lambda x: x * weights)
    for weights[0] in (5.0, 7.0, 9.0):
        assert_close(call(), weights.mean(), 1e-6)
    assert len(compilations) == 2


@pytest.mark.parametrize("source", [itertools.count, lambda: list(range(9, -1, -1))])
def test_extra_traces_leave_no_mark(source):
    numbers = source()

    def loss_fn(model, batch):
        number = numbers.pop() if isinstance(numbers, list) else next(numbers)
        return batch["x"] * number + (batch["epoch"] > 0 and int(batch["names"][0]))

    trainer = Trainer(nnx.Dict(), optax.sgd(0.1), loss_fn, devices=[0, 1])
    for step, rows in enumerate([3, 3, 2, 3]):
        batch = {"x": X[:rows], "epoch": Shared(step), "names": [f"{step}0"] * rows}
        assert trainer.step(batch).loss == 11 * step


def test_a_step_that_raises_takes_back_what_the_loss_wrote():
    log = []
    trainer = Trainer(Net(), optax.sgd(0.1), lambda m, x: log.append(x) or m(x), devices=[0, 1])
    with pytest.raises(TypeError, match="dot_general"):
        trainer.step(ROWS[:, :1])
    assert log == []


def test_runs_leave_nothing_in_the_caches_of_jax():
    rng, counts = np.random.default_rng(0), []
    call = as_loss(lambda x: jax.nn.log_softmax(x * rng.random()).var(0))
    for _ in range(2):
        [float(call()) for _ in range(4)]
        gc.collect()
        counts.append(sum(type(value) is Jaxpr for value in gc.get_objects()))
    assert counts[1] <= counts[0]


def test_an_array_that_a_model_stores_has_its_gradient():
    features = {}
    parallel = DataParallel(module_of(lambda x: features.update(last=x**2) or x, "flax"), [0, 1])
    gradient = jax.grad(lambda x: parallel(x).sum() + features["last"].sum())(ROWS)
    assert_close(gradient, 1 + 2 * ROWS, 1e-6)


def test_a_log_that_is_too_long_to_compare_still_gets_values():
    log = [0.0] * 300_000
    as_loss(lambda x: log.append(x.sum()) or x)()
    assert log[300_000:] == [X.sum()]


def test_each_device_sums_its_own_rows_also_if_the_module_runs_at_every_call():
    table, numbers = [1.0] * 300_000, itertools.count()
    parallel = DataParallel(module_of(lambda x: (x * table[0] * 2).sum(), "flax"), [0, 1])
    assert parallel(X).tolist() == [8, 4]
    with pytest.raises(ValueError, match="is a count, which cannot be turned back"):
        DataParallel(module_of(lambda x: (x * next(numbers)).sum(), "flax"), [0, 1])(X)


def test_a_scanned_helper_sees_each_draw_and_old_traces_are_cleared(monkeypatch):
    monkeypatch.setattr("jaxsync._watch.jax_caches.GENERATIONS_BETWEEN_CLEARINGS", 3)
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(True))
    cleared, numbers = [], itertools.count(2.0)

    def body(total, row):
        return total + row * next(numbers), None

    call = as_loss(lambda x: jax.lax.scan(body, x[0] * 0, x)[0])
    assert ([float(call()) for _ in range(4)], bool(cleared)) == ([6, 9, 12, 15], True)


def test_reading_strings_that_other_hosts_lack_is_refused(monkeypatch):
    def loss_fn(model, batch):
        return batch["x"] * ("fake" in batch["source"])

    trainer = Trainer(nnx.Dict(), optax.sgd(0.1), loss_fn, devices=[0, 1])
    monkeypatch.setattr("jaxsync._core.Devices.spans_hosts", True)
    with pytest.raises(ValueError, match=r"reads `batch\['source'\]`, of which each host"):
        trainer.step({"x": X, "source": ["fake"] * 3})


def test_an_unseeded_draw_is_new_at_each_step():
    call = as_loss(lambda x: x * np.random.default_rng().beta(2, 2))
    assert len({float(call()) for _ in range(4)}) == 4


def test_under_a_users_jit_what_would_be_frozen_is_refused():
    state, numbers = {"calls": 0}, itertools.count(2)

    def count():
        state["calls"] += 1
        return state["calls"]

    def call(function):
        parallel = DataParallel(module_of(function, "flax"), [0, 1])
        return nnx.jit(lambda model, x: model(x))(parallel, X)

    for source in (np.random.rand, count, lambda: next(numbers)):
        with pytest.raises(ValueError, match="`jit` would keep the first"):
            call(lambda x, source=source: x * source())
    assert (call(lambda x: count() and x).mean(), state["calls"]) == (1, 1)


def test_a_loss_reads_the_history_and_counts_evaluations():
    calls = []

    def loss_fn(model, x):
        calls.append(len(x))
        return x * (1 + sum(trainer.history["loss"]) if trainer.epochs else 1)

    trainer = Trainer(nnx.Dict(), optax.sgd(0.1), loss_fn, devices=[0, 1])
    history = trainer.fit([X], 3, val_loader=[X[:2]], progress=False)
    assert (history["loss"], calls) == ([1, 2, 4], [3, 2] * 3)


def test_a_phase_sees_what_the_one_before_it_stored():
    state = types.SimpleNamespace(steps=0)

    def first(model, x):
        state.steps += 1
        state.fake = x * state.steps
        return 0 * model["first"](x)

    losses = {"first": first, "second": lambda model, x: 0 * model["second"](x) + state.fake}
    model = nnx.Dict({name: nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for name in losses})
    trainer = Trainer(model, dict.fromkeys(losses, optax.sgd(0.1)), losses, devices=[0, 1])
    assert [trainer.step(X).loss for _ in range(3)] == [1, 2, 3]


def test_a_callback_in_a_loss_that_runs_again_costs_no_compilation(compilations):
    log = []
    call = as_loss(lambda x: jax.debug.callback(lambda v: log.append(v), x.sum()) or x)
    for _ in range(4):
        float(call())
        jax.effects_barrier()
    assert (len(log) >= 4, len(compilations)) == (True, 1)


def test_a_value_that_keeps_changing_the_program_is_named(monkeypatch):
    monkeypatch.setattr("jaxsync._parallel.recompilation.MANY_PROGRAMS", 2)
    state = {"length": 2}
    call = as_loss(lambda x: x + jnp.arange(state["length"]).sum())
    with pytest.warns(jaxsync.RecompilationWarning, match=r"\['length'\]` has changed"):
        for state["length"] in range(2, 5):
            call()


def test_a_closed_over_model_a_jitted_helper_and_the_trainers_steps():
    teacher, shift = nnx.Linear(2, 1, rngs=nnx.Rngs(0)), {"by": 0.0}
    shifted = jax.jit(lambda x: x + shift["by"])

    def loss_fn(model, x):
        return shifted(teacher(x)) + trainer.steps

    trainer = Trainer(nnx.Dict(), optax.sgd(0.1), loss_fn, devices=[0, 1])
    for step in range(4):
        teacher.kernel[...], shift["by"] = teacher.kernel[...] + step, step * 10.0
        assert_close(trainer.step(X).loss, teacher(X).mean() + 11 * step, 1e-6)


def scaled_by_rules(kind, config):
    """Gives `x * config["forward"]`, whose slope is taken to be `config["backward"]`."""
    scale = getattr(jax, f"custom_{kind}")(lambda x: x * config["forward"])
    if kind == "vjp":
        scale.defvjp(lambda x: (scale(x), None), lambda _, g: (g * config["backward"],))
    else:
        scale.defjvp(lambda x, t: (scale(*x), t[0] * config["backward"]))
    return scale


@pytest.mark.parametrize("kind", ["vjp", "jvp"])
def test_the_numbers_in_a_derivative_rule_are_data(kind, compilations):
    scale = scaled_by_rules(kind, config := {})
    model = nnx.Dict(w=nnx.Param(jnp.ones(())))
    trainer = Trainer(model, optax.sgd(1.0), lambda m, x: scale(m["w"][...] * x), devices=[0, 1])
    w = 1.0
    for step, rows in enumerate([3, 3, 3, 2], 2):
        config.update(forward=step + 0.5, backward=-float(step))
        assert_close(trainer.step(X[:rows]).loss, w * (step + 0.5), 1e-6)
        assert_close(trainer.model["w"][...], w := w + step, 1e-6)
    assert len(compilations) == 2


def test_a_forward_rule_sees_a_changed_value():
    config = {}
    scale = jax.custom_vjp(lambda x: x * config["forward"])
    scale.defvjp(lambda x: (x * config["forward"], None), lambda _, g: (g,))
    parallel = DataParallel(module_of(lambda x: scale(x), "flax"), [0, 1])
    for config["forward"] in (2.0, 3.0, 4.0):
        assert jax.value_and_grad(lambda x: parallel(x).mean())(X)[0] == config["forward"]


class Configured(nnx.Module):
    def __init__(self):
        self.factors, self.config = [1.0], Scaler()

    def __call__(self, x):
        return self.config.scale(x) * self.factors[0]


class TorchConfigured(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.factors, self.config = [1.0], Scaler()

    forward = Configured.__call__


@pytest.mark.parametrize("wrap", ["Trainer", "DataParallel"])
def test_a_models_list_or_config_is_edited_in_place(backend, wrap):
    model = Configured() if backend == "flax" else TorchConfigured()
    if wrap == "Trainer":
        trainer = Trainer(model, optax.sgd(0.1), lambda model, x: model(x), devices=[0, 1])
        call, live = (lambda: trainer.step(X).loss), trainer.model
    else:
        live = DataParallel(model, [0, 1])
        call = lambda: live(X).mean()  # noqa: E731
    assert call() == 1
    live.factors[0] = 2.0
    assert call() == 2
    config = live.config
    config.factor = 3.0
    live.config = config
    assert call() == 6


def test_a_torch_module_is_followed_between_steps_from_loaders():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.factor, self.last = 1.0, torch.nn.Dropout(0.0)
            self.register_buffer("shift", torch.zeros(()), persistent=False)
            self.register_buffer("calls", torch.zeros(()), persistent=False)

        def forward(self, x):
            self.calls += 1
            return self.last(x * self.factor + self.shift)

    net, stepper = Net(), MultiDevicesTrainStep(lambda model, x: model(x), [0, 1])
    edits = [
        (lambda: None, 1),
        (lambda: setattr(net, "factor", 2.0), 2),
        (lambda: net.shift.fill_(3), 5),
        (lambda: setattr(net.last, "p", 1.0), 0),
        (lambda: setattr(net, "last", torch.nn.Hardtanh()), 1),
    ]
    for edit, expected in edits:
        edit()
        assert stepper.step([iter([X]), iter([X])], net)[0][0].loss == expected
    assert net.calls == len(edits)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_torch_wrapper_compiles_the_code_that_only_reads(name, monkeypatch):
    function, change = PROGRAMS[name]()
    monkeypatch.setenv("A_LOSS_WEIGHT", "1")
    call = as_part_of_a_torch_program(function)
    with torch.no_grad():
        call()
    reads_all_it_can = name not in ("one_entry_of_a_list_that_is_too_long",)
    assert call.places == ["JAX" if change and reads_all_it_can else "torch"]


@pytest.mark.parametrize("in_torch", [False, True])
def test_a_loss_that_can_reach_large_tensors_runs_again_only_for_those_it_reads(in_torch, caplog):
    held = types.SimpleNamespace(data=torch.empty(2**24), gain=torch.ones(2), shown=torch.ones(()))

    def loss_fn(model, x):
        gain = held.gain if in_torch else np.asarray(held.gain)
        return 0 * model(x) + gain, {"shown": held.shown}

    wrap = torch_bridge.function if in_torch else lambda function: function
    trainer = Trainer(torch.nn.Linear(2, 2), optax.sgd(0.1), wrap(loss_fn), devices=[0, 1])
    seen = []
    with caplog.at_level("DEBUG", "jaxsync"):
        for tensor in held.data, held.data, held.gain, held.shown:
            tensor.data[...] += 1
            result = trainer.step(X)
            runs = sum("The function runs" in message for message in caplog.messages)
            seen.append((float(result.loss), float(result.metrics["shown"]), runs))
    assert seen == [(1, 1, 1), (1, 1, 1), (2, 1, 2), (2, 2, 3)]


def test_another_branch_of_a_derivative_rule_inside_a_map_over_rows_is_compiled():
    config = {"reverses": False}

    @jax.custom_jvp
    def passed(x):
        return x

    passed.defjvp(lambda xs, ts: (xs[0], -ts[0] if config["reverses"] else ts[0]))
    model = nnx.Linear(2, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    trainer = Trainer(model, optax.sgd(1), lambda m, x: jax.lax.map(passed, m(x)), devices=[0, 1])
    weights = []
    for config["reverses"] in (False, True, True, False):
        trainer.step(X)
        weights.append(float(trainer.model.kernel[0, 0]))
    assert_close(weights, [-1, 0, 1, 0], tolerance=1e-6)
