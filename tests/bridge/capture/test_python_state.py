"""Torch code that counts, draws or caches does in a converted model what it does in PyTorch."""

import copy
import dataclasses
import gc
import itertools
import random
import time
import types
import weakref

import jax
import numpy as np
import optax
import pytest
import torch
import transformers
from bridge.bridge_support import Lambda, assert_close, randn
from flax import nnx
from torch import nn

from jaxsync import Trainer
from torch_bridge import CaptureError, convert, function
from torch_bridge._capture import Trial

X = randn(2, 3, dtype=torch.float32)


def counter(self, x):
    self.calls += 1
    return x * (self.calls % 2)


def counter_beside_a_cache(self, x):
    if self.length != len(x):
        self.length, self.table = len(x), torch.arange(len(x))[:, None]
    return counter(self, x) + self.table


def cache_in_a_dict(self, x):
    if len(x) not in self.tables:
        self.tables[len(x)], self.length = torch.arange(len(x))[:, None], len(x)
    return x + self.tables[len(x)] * self.length


def first_call(self, x):
    is_first, self.calls = not self.calls, 1
    return x * is_first


def arrays(self, x):
    self.array, self.tensor = self.array + 1, self.tensor * 2
    return x * float(self.array[0]) + self.tensor


def equal_values_and_a_gradient(self, x):
    a, b = (x.detach().requires_grad_().sin() for _ in range(2))
    first, second = a.cos(), a.cos()
    return counter(self, torch.autograd.grad((first * second * b).sum(), first)[0])


STATEFUL = {
    "counter": counter,
    "counter beside a cache": counter_beside_a_cache,
    "list": lambda self, x: self.log.append(1) or x * len(self.log),
    "first call": first_call,
    "random": lambda self, x: x * (random.random() < 0.8),
    "numpy": lambda self, x: x + torch.from_numpy(np.random.rand(3)).float(),
    "generator": lambda self, x: x * (self.rng.random() < 0.5),
    "torch generator": lambda self, x: x + torch.rand(3, generator=self.generator),
    "torch generator in place": lambda self, x: x.clone().normal_(generator=self.generator),
    "torch": lambda self, x: x * torch.distributions.Beta(0.4, 0.4).sample().item(),
    "torch, also as a tensor": lambda self, x: float(r := torch.rand(())) + x * r,
    "method": lambda self, x: x * self.draw(),
    "arrays": arrays,
    "iterator": lambda self, x: x * next(self.gains),
    "run twice": equal_values_and_a_gradient,
}


def build(forward):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    streams = {"rng": np.random.default_rng(0), "generator": torch.Generator().manual_seed(0)}
    streams |= {"gains": itertools.cycle([2, 3])} if "gains" in forward.__code__.co_names else {}
    streams |= {
        "draw": np.random.default_rng(1).random,
        "array": np.zeros(1),
        "tensor": torch.ones(()),
    }
    return Lambda(forward, calls=0, length=0, table=None, tables={}, log=[], **streams)


@pytest.fixture
def runs(monkeypatch):
    """One entry for each run of torch code."""
    found, run = [], Trial.run
    monkeypatch.setattr(Trial, "run", lambda *args: found.append(1) or run(*args))
    return found


@pytest.mark.parametrize("way", ["convert", "function", "closed over"])
@pytest.mark.parametrize("name", [*STATEFUL, "cache in a dict"])
def test_each_call_sees_what_torch_would(name, way):
    forward = STATEFUL.get(name, cache_in_a_dict)
    net = build(forward)
    expected = [net(X) for _ in range(3)], random.random(), np.random.rand()
    model = build(forward) if way == "closed over" else convert(build(forward))
    call = model if way == "convert" else function(lambda x: model(x))
    for output in expected[0]:
        assert_close(call(X), output, tolerance=1e-6)
    assert (random.random(), np.random.rand()) == expected[1:]
    assert (model.calls, model.log, model.rng.random()) == (net.calls, net.log, net.rng.random())
    assert (model.table, model.tables) == (None, {}) or way == "closed over"


@pytest.mark.parametrize("forward", [*STATEFUL.values(), lambda _, x: x * (time.time_ns() % 10**9)])
def test_under_a_jit_of_ones_own_state_is_refused(forward):
    model = convert(build(forward))
    with pytest.raises(CaptureError, match="under a `jit` of your own"):
        nnx.jit(lambda model: model(X))(model)
    assert (model.calls, model.log) == (0, [])


def count(state):
    state["calls"] += 1
    return state["log"].append(1) or 1


@pytest.mark.parametrize(
    "gain",
    [
        lambda state: count(state) * (state["calls"] > 5),
        lambda state: count(state) * (state["calls"] == 100),
        lambda state: count(state) * (len(state["log"]) % 9 == 0),
        lambda state: next(state["steps"]) > 5,
    ],
)
def test_under_a_jit_of_ones_own_a_counter_that_matters_only_later_is_refused(gain):
    state = {"calls": 0, "log": [], "steps": itertools.count()}
    model = convert(Lambda(lambda _, x: x * gain(state)))
    with pytest.raises(CaptureError, match="under a `jit` of your own"):
        jax.eval_shape(lambda: model(X))
    assert (state["calls"], state["log"], type(state["steps"])) == (0, [], itertools.count)


def test_under_a_jit_of_ones_own_a_counter_that_is_never_read_counts_traces():
    state = {"calls": 0, "log": [], "steps": itertools.count()}
    model = convert(Lambda(lambda _, x: x * count(state)))
    jax.eval_shape(lambda: model(X))
    assert (state["calls"], state["log"], next(state["steps"])) == (1, [1], 0)


@dataclasses.dataclass(slots=True)
class Memory:
    total: object
    steps: int = 0


def edit(_, x, features, batch, memory, empty):
    features.append(x * len(features))
    batch["kept"], batch["y"] = batch.pop("own"), batch["y"].add_(1)
    batch["own"] = batch["kept"]
    batch["nested"][0].insert(0, x + 1)
    memory.total, memory.steps = memory.total + x, memory.steps + 1
    empty.last = x.sin()


@pytest.mark.parametrize("way", [convert, function])
def test_edits_of_the_arguments_reach_the_caller(way):
    def given():
        batch = {"own": X, "y": X * 2, "nested": ([],)}
        return [], batch, Memory(X * 3), types.SimpleNamespace()

    def contents(features, batch, memory, empty):
        return jax.tree.leaves([features, batch, memory.total, memory.steps, vars(empty)])

    ours, theirs, model = given(), given(), way(Lambda(edit))
    for _ in range(3):
        model(X, *ours), edit(None, X, *theirs)
        for found, expected in zip(contents(*ours), contents(*theirs), strict=True):
            assert_close(np.asarray(found), expected, tolerance=1e-6)
    assert list(ours[1]) == list(theirs[1]) and ours[1]["own"] is X


def test_a_loss_gets_gradients_through_the_list_that_forward_fills():
    def loss_fn(model, x):
        model(x, features := [])
        return (features[0] ** 2).mean()

    net = Lambda(lambda self, x, out: out.append(self.layer(x)), layer=nn.Linear(3, 2))
    trainer = Trainer(net, optax.sgd(1.0), loss_fn, devices=[0, 1])
    trainer.step(X), loss_fn(net, X).backward()
    expected = net.layer.bias - net.layer.bias.grad
    assert_close(trainer.model.layer.bias[...], expected, tolerance=1e-6)


@pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")
@pytest.mark.parametrize("jit", [lambda f: f, nnx.jit])
def test_a_cache_of_keys_is_filled_in_place(jit):
    def decode(model):
        cache = transformers.DynamicCache(config=config)
        model(ids[:, :2], past_key_values=cache)
        return model(ids[:, 2:], past_key_values=cache).logits

    config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=2, n_positions=4)
    net, ids = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[1, 5, 2]])
    assert_close(jit(decode)(convert(net)), decode(net), tolerance=1e-6)


def test_a_meta_tensor_gets_no_values():
    with pytest.raises(CaptureError, match="meta tensor"):
        convert(Lambda(lambda _, x: x.to("meta") + 1))(X)


def test_a_jit_inside_a_trainers_loss_repeats_no_draw():
    call = nnx.jit(lambda model, x: model(x))
    net = Lambda(lambda self, x: self.layer(x) * np.random.rand(), layer=nn.Linear(3, 1))
    trainer = Trainer(net, optax.sgd(0.1), lambda model, x: call(model, x) - call(model, x))
    with pytest.raises(CaptureError, match="under a `jit` of your own"):
        trainer.step(X)


def test_a_forward_that_flips_a_mode_trains_as_in_torch():
    def forward(self, x):
        return self.norm.train(not self.norm.training)(x)

    net = Lambda(forward, norm=nn.BatchNorm1d(3))
    trainer = Trainer(copy.deepcopy(net), optax.sgd(0.0), lambda model, x: model(x) ** 2)
    for _ in range(3):
        assert_close(trainer.step(X).loss, net(X).square().mean(), tolerance=1e-5)


def test_layers_that_share_a_generator_take_turns():
    def build():
        rng = np.random.default_rng(0)
        return nn.Sequential(*(Lambda(lambda s, x: x * s.rng.random(), rng=rng) for _ in "ab"))

    net, model = build(), convert(build())
    for index in (0, 1, 0):
        assert_close(model[index](X), net[index](X), tolerance=1e-6)


def test_a_generator_among_the_arguments_moves():
    model, rng = convert(Lambda(lambda _, x, rng: x * rng.random())), np.random.default_rng(0)
    for gain in np.random.default_rng(0).random(2):
        assert_close(model(X, rng), X * gain, tolerance=1e-6)


def test_features_that_a_hook_keeps_serve_within_a_call_only(runs):
    features, net = {}, nn.Linear(3, 2)
    net.register_forward_hook(lambda module, x, y: features.update(last=y))
    model = convert(net)
    total = function(lambda model, x: model(x) + features["last"])
    assert_close(total(model, X), 2 * net.forward(X), tolerance=1e-6)
    for _ in range(3):
        model(X)
    assert len(runs) == 2
    with pytest.raises(CaptureError, match="an earlier call has kept"):
        function(lambda x: x + features["last"])(X)


def test_a_forward_that_was_replaced_twice():
    def doubled(forward):
        return lambda x: 2 * forward(x)

    net = nn.Linear(3, 2)
    net.forward = doubled(doubled(net.forward))
    assert_close(convert(net)(X), net(X), tolerance=1e-6)


def test_a_published_model_runs_its_python_once(runs):
    config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=2, n_positions=4)
    model, ids = convert(transformers.GPT2LMHeadModel(config).eval()), np.array([[1, 5, 2]])
    for _ in range(3):
        jax.eval_shape(lambda: model(ids, labels=ids).loss)
    before = len(runs)
    jax.eval_shape(lambda: model(ids, labels=ids).loss)
    assert len(runs) == before <= 3


def test_a_generator_that_is_seeded_in_forward_gives_torchs_numbers():
    net = build(lambda self, x: torch.rand(3, generator=self.generator.manual_seed(1)) * x)
    model = convert(net)
    for _ in range(2):
        assert_close(model(X), net(X), tolerance=1e-6)
    with pytest.raises(CaptureError, match="Generator` depends on"):
        convert(build(lambda self, x: x.sigmoid().bernoulli(generator=self.generator)))(X)


def test_a_constant_tensor_that_is_kept_outside_the_model_has_its_values():
    state = {"total": torch.zeros(())}
    model = convert(
        Lambda(lambda _, x: state.update(total=state["total"] + 1) or x * state["total"])
    )
    assert_close(np.stack([model(X), model(X)]), torch.stack([X, 2 * X]), tolerance=1e-6)
    assert state["total"].item() == 2


def test_a_capture_keeps_no_weight_and_no_tracer():
    model = convert(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)))
    weight = weakref.ref(model[0].weight.get_raw_value())
    model(X)
    model[0].weight[...] += 1
    gc.collect()
    assert weight() is None
    with jax.checking_leaks():
        nnx.jit(lambda model: model(X[:1].repeat(3, 1)))(model)
