"""A Python value that has changed takes effect, or an error names it. None is ignored."""

import argparse
import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from twins import assert_close
from wrappers.test_data_parallel import module_of

import jaxsync
import torch_bridge
from jaxsync import DataParallel, MultiDevicesTrainStep, Trainer

X = np.ones((3, 2), np.float32)
FACTOR = 1.0
GENERATOR = np.random.default_rng(0)


@dataclasses.dataclass(slots=True)
class Slotted:
    factor: float


class Scaler:
    factor = 1.0

    def scale(self, x):
        return x * self.factor


def a_closure(monkeypatch):
    factor = 1.0

    def change(value):
        nonlocal factor
        factor = value

    return (lambda x: x * factor), change


def a_global_of_a_helper(monkeypatch):
    def helper(x):
        return x * FACTOR

    return (lambda x: helper(x)), functools.partial(monkeypatch.setitem, globals(), "FACTOR")


def a_dict_entry(monkeypatch):
    config = {"loss": {"factors": [1.0]}}
    factors = config["loss"]["factors"]
    return (lambda x: x * config["loss"]["factors"][0]), functools.partial(factors.__setitem__, 0)


def an_array_in_place(monkeypatch):
    factors = np.ones(2, np.float32)
    return (lambda x: x * float(factors[1])), factors.fill


def a_tensors_data(monkeypatch):
    factor = torch.ones(())
    return (lambda x: x * float(factor)), factor.data.fill_


def an_option(monkeypatch):
    args = argparse.Namespace(factor=1.0)
    return (lambda x: x * args.factor), functools.partial(setattr, args, "factor")


def a_slot(monkeypatch):
    config = Slotted(1.0)
    return functools.partial(lambda c, x: x * c.factor, config), functools.partial(
        setattr, config, "factor"
    )


def a_class_attribute(monkeypatch):
    return Scaler().scale, functools.partial(monkeypatch.setattr, Scaler, "factor")


def entry_point(name, function, backend):
    """A function that returns the mean of `function(X)`."""
    model = module_of(lambda x: x, backend)
    loss_fn = lambda model, x: function(model(x))  # noqa: E731
    if name == "loss":
        loss_fn = loss_fn if backend == "flax" else torch_bridge.function(loss_fn)
        trainer = Trainer(model, optax.sgd(0.1), loss_fn, devices=[0, 1])
        return lambda: trainer.step(X).loss
    model = module_of(lambda x: function(x), backend)
    if name == "Trainer":
        trainer = Trainer(model, optax.sgd(0.1), lambda model, x: model(x), devices=[0, 1])
        return lambda: trainer.evaluate([X])["loss"]
    call = DataParallel(model, [0, 1]) if name == "DataParallel" else jaxsync.convert_model(model)
    return lambda: call(X).mean()


@pytest.mark.parametrize(
    ("make", "entry"),
    [
        (a_closure, "loss"),
        (a_global_of_a_helper, "Trainer"),
        (a_global_of_a_helper, "bare"),
        (a_dict_entry, "loss"),
        (an_array_in_place, "DataParallel"),
        (a_tensors_data, "loss"),
        (an_option, "Trainer"),
        (a_slot, "loss"),
        (a_class_attribute, "DataParallel"),
    ],
)
def test_a_changed_value_takes_effect_and_compiles_once_more(
    backend, make, entry, monkeypatch, compilations
):
    function, change = make(monkeypatch)
    call = entry_point(entry, function, backend)
    assert call() == 1
    for value in (2.0, 3.0, 4.0):
        change(value)
        assert_close(call(), value, 1e-6)
    assert len(compilations) <= 2


def test_a_closed_over_model_a_jitted_helper_and_the_trainers_steps():
    teacher, shift = nnx.Linear(2, 1, rngs=nnx.Rngs(0)), {"by": 0.0}
    shifted = jax.jit(lambda x: x + shift["by"])

    def loss_fn(model, x):
        return shifted(teacher(x)) + trainer.steps

    trainer = Trainer(nnx.Dict(), optax.sgd(0.1), loss_fn, devices=[0, 1])
    for step in range(4):
        teacher.kernel[...], shift["by"] = teacher.kernel[...] + step, step * 10.0
        assert_close(trainer.step(X).loss, teacher(X).mean() + 11 * step, 1e-6)


def test_a_backward_rule_sees_a_changed_value():
    config = {"reversal": 1.0}
    reverse = jax.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, None), lambda _, g: (-config["reversal"] * g,))
    model = nnx.Dict(w=nnx.Param(jnp.zeros(())))
    trainer = Trainer(model, optax.sgd(1.0), lambda m, x: reverse(m["w"][...] * x), devices=[0, 1])
    trainer.step(X)
    config["reversal"] = 2.0
    trainer.step(X)
    assert_close(trainer.model["w"][...], 3, 1e-6)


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


@pytest.mark.parametrize(
    ("draw", "name"),
    [
        (lambda: np.random.beta(1, 1), "numpy.random"),
        (lambda: random.random(), "random"),
        (lambda: 1 + (GENERATOR.random() < 1e-9), "GENERATOR"),
    ],
)
@pytest.mark.parametrize("entry", ["loss", "DataParallel"])
def test_a_draw_on_the_host_is_refused_by_name(backend, entry, draw, name):
    with pytest.raises((ValueError, torch_bridge.CaptureError), match=f"draws from `{name}`"):
        entry_point(entry, lambda x: x * draw(), backend)()


def test_a_counter_is_refused_only_if_the_result_depends_on_it():
    calls, log = 0, []

    def counting(x, uses_it):
        nonlocal calls
        calls += 1
        log.append("traced")
        return x * (calls if uses_it else 1)

    call = entry_point("loss", functools.partial(counting, uses_it=False), "flax")
    call()
    before = calls
    assert (call(), calls) == (1, before)
    with pytest.raises(ValueError, match="changes `calls` and depends on it"):
        entry_point("loss", functools.partial(counting, uses_it=True), "flax")()


def test_a_value_that_changes_at_every_call_is_named():
    state = {"step": 0}
    call = entry_point("loss", lambda x: x * state["step"], "flax")
    with pytest.warns(jaxsync.RecompilationWarning, match=r"`state\['step'\]` keeps changing"):
        for state["step"] in range(2, 14):
            assert_close(call(), state["step"], 1e-6)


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
