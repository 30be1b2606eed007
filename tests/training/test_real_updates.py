"""Clipping and the moving average follow updates, and the average knows what a statistic is."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from twins import assert_close

import torch_bridge
from jaxsync import SyncBatchNorm, Trainer

pytestmark = pytest.mark.usefixtures("x64")

#: Each row is the gradient of one step.
GRADIENTS = np.random.default_rng(0).normal(size=(7, 2))


def trained(optimizer, ema=0.5, **options):
    def loss_fn(model, rows):
        return model["a"] * rows[:, 0] + model["b"] * rows[:, 1]

    model = nnx.Dict(a=nnx.Param(jnp.zeros(())), b=nnx.Param(jnp.zeros(())))
    trainer = Trainer(model, optimizer, loss_fn, ema=ema, devices=[0, 1], **options)
    for gradient in GRADIENTS:
        trainer.step(np.tile(gradient, (3, 1)))
    return [[m["a"][...], m["b"][...]] for m in (trainer.model, trainer.ema_model)]


def by_hand(updates):
    weights = average = np.zeros(2)
    for update in updates:
        weights = weights - update
        average = (average + weights) / 2
    return np.array([weights, average])


@pytest.mark.parametrize("is_mean", [True, False])
def test_the_accumulated_gradient_is_clipped(is_mean):
    sums = GRADIENTS[:6].reshape(2, 3, 2).sum(1) / (3 if is_mean else 1)
    norms = np.linalg.norm(sums, axis=1, keepdims=True)
    steps = optax.MultiSteps(optax.sgd(1.0), 3, use_grad_mean=is_mean, accumulator_dtype=float)
    found = trained(steps if is_mean else steps.gradient_transformation(), clip_grad_norm=0.1)
    assert_close(found, by_hand(sums * np.minimum(1, 0.1 / (norms + 1e-6))))


@pytest.mark.parametrize("least", [min, jnp.minimum])
def test_the_decay_may_be_a_function_of_the_step(least, compilations):
    weights = average = np.zeros(2)
    for step, gradient in enumerate(GRADIENTS):
        weights, decay = weights - gradient, min(0.4, (1 + step) / (10 + step))
        average = decay * average + (1 - decay) * weights
    found = trained(optax.sgd(1.0), lambda step: least(0.4, (1 + step) / (10 + step)))
    assert_close(found, np.array([weights, average]))
    assert len(compilations) <= 1


def test_a_bad_decay_is_named_with_its_step():
    with pytest.raises(ValueError, match=r"`ema\(0\)` must be between 0 and 1, but is 2"):
        trained(optax.sgd(1.0), lambda step: jnp.array(2.0))
    with pytest.raises(TypeError, match=r"`ema\(1\)` must be a number, but is None"):
        trained(optax.sgd(1.0), {0: 0.5}.get)


def test_with_clipping_the_norm_is_a_metric():
    model = nnx.Dict(w=nnx.Param(jnp.zeros(2)))
    options = {"clip_grad_norm": 0.1, "devices": [0, 1]}
    trainer = Trainer(model, optax.sgd(1.0), lambda m, rows: rows @ m["w"][...], **options)
    norms = np.linalg.norm(GRADIENTS, axis=1)
    assert_close(trainer.step(GRADIENTS[:1]).metrics["grad_norm"], norms[0])
    assert_close(trainer.fit(list(GRADIENTS[:, None]))["grad_norm"], [norms.mean()])


def test_each_parameter_is_averaged_when_its_own_part_updates():
    parts = {"now": optax.sgd(1.0), "later": optax.chain(optax.apply_every(2), optax.sgd(1.0))}
    optimizer = optax.partition(parts, nnx.State({"a": "now", "b": "later"}))
    each, pairs = by_hand(GRADIENTS), by_hand(GRADIENTS[:6].reshape(3, 2, 2).sum(1))
    assert_close(trained(optimizer), np.stack([each[:, 0], pairs[:, 1]], 1))
    with pytest.raises(ValueError, match=r"Make `optax\.MultiSteps` the outermost"):
        trained(optimizer, clip_grad_norm=1.0)


def test_the_average_of_a_spectral_norm_equals_torchs():
    torch.manual_seed(0)
    layer = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(2, 3))
    net = torch.nn.Sequential(layer, torch.nn.Linear(3, 1)).double()
    utils = torch.optim.swa_utils
    average = utils.AveragedModel(net, multi_avg_fn=utils.get_ema_multi_avg_fn(0.9))
    average.update_parameters(net)
    trainer = Trainer(net, optax.sgd(0.3), lambda m, x: m(x) ** 2, ema=0.9, devices=[0, 1])
    for step in range(3):
        if step == 1:  # its average goes on towards the last value
            trainer.model[1].requires_grad_(False)
        trainer.step(GRADIENTS)
        net.load_state_dict(torch_bridge.state_dict(trainer.model))
        average.update_parameters(net)
    for key, tensor in torch_bridge.state_dict(trainer.ema_model).items():
        assert_close(tensor.numpy(), average.module.state_dict()[key])


class LinenSpectral(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.SpectralNorm(nn.Dense(3))(nn.BatchNorm(False)(x), update_stats=True)


@pytest.mark.parametrize("is_linen", [False, True])
def test_flaxs_power_iteration_is_no_statistic(is_linen):
    rngs, x = nnx.Rngs(0), GRADIENTS.astype(np.float32)
    if is_linen:
        model = LinenSpectral().bind(LinenSpectral().init(rngs(), x))
    else:
        layer = nnx.SpectralNorm(nnx.Linear(2, 3, rngs=rngs), rngs=rngs)
        model = nnx.Sequential(SyncBatchNorm(2), layer)
    trainer = Trainer(model, optax.sgd(0.3), lambda m, x: m(x) ** 2, ema=0.5, devices=[0])
    trainer.step(x)
    own, averaged = (nnx.state(m, nnx.BatchStat) for m in (trainer.model, trainer.ema_model))
    are_equal = jax.tree.leaves(jax.tree.map(np.array_equal, own, averaged))
    assert are_equal == [False, False, True, True]  # mean and variance, sigma and u
