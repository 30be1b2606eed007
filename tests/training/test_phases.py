"""Phases and the moving average."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from recipes import (
    TorchGanLoop,
    assert_same_optimizer,
    assert_same_weights,
    d_loss,
    g_loss,
    gan_batch,
    gan_parts,
    gan_trainer,
    torch_d_loss,
    torch_g_loss,
)
from twins import arrays_of, assert_close, cross_entropy, rows, twins

from jaxsync import NonFiniteWarning, Trainer

pytestmark = pytest.mark.usefixtures("x64")

DATA = [gan_batch(size, seed) for seed, size in enumerate([7, 5, 7, 2, 6])]


def assert_equals_loop(trainer, loop):
    assert_same_weights(trainer.model, loop.gan)
    assert_same_weights(trainer.ema_model, loop.average)
    for name, optimizer in loop.optimizers.items():
        assert_same_optimizer(trainer.optimizer_state[name], optimizer)


@pytest.mark.sweep
def test_a_gan_equals_the_loop_in_pytorch_across_a_resume(tmp_path, compilations):
    trainer, loop = gan_trainer(devices=range(4)), TorchGanLoop(DATA)
    results = [trainer.step(batch) for batch in DATA[:3]]
    assert len(compilations) == 2
    trainer.save(tmp_path)
    trainer = gan_trainer(devices=range(3))
    trainer.restore(tmp_path)
    results += [trainer.step(batch) for batch in DATA[3:]]
    assert list(results[0].metrics) == ["d/loss", "d/fooled", "g/loss"]
    assert_close([[r.metrics["d/loss"], r.metrics["g/loss"]] for r in results], loop.losses)
    assert_close([r.loss for r in results], np.sum(loop.losses, 1))
    assert_equals_loop(trainer, loop)

    whole = {name: torch.tensor(np.concatenate([b[name] for b in DATA])) for name in DATA[0]}
    figures = trainer.evaluate(DATA, ema=True)
    losses = [loss(loop.average.eval(), whole).item() for loss in (torch_d_loss, torch_g_loss)]
    assert_close([figures[name] for name in ("d/loss", "g/loss", "loss")], [*losses, sum(losses)])


def test_a_phase_that_fails_leaves_the_trainer_as_it_was():
    def fragile(gan, batch):
        return g_loss(gan, batch) * batch["scale"]

    def with_scale(batch, scale):
        return {**batch, "scale": np.full((len(batch["real"]), 1), scale)}

    gan, optimizers, _ = gan_parts()
    trainer = Trainer(gan, optimizers, {"d": d_loss, "g": fragile}, ema=0.8, devices=[0, 1])
    trainer.step(with_scale(DATA[0], 1.0))
    with pytest.raises(KeyError, match="scale"):
        trainer.step(DATA[1])
    with pytest.warns(NonFiniteWarning):
        trainer.fit([with_scale(DATA[1], np.nan)], progress=False)
    assert (trainer.steps, trainer.skipped_steps) == (2, 1)
    assert_equals_loop(trainer, TorchGanLoop(DATA[:1]))


class Pair(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.nets = nnx.List(nnx.Linear(4, 1, param_dtype=float, rngs=rngs) for _ in range(2))
        self.nets[1].bias = self.nets[0].bias
        self.scale = nnx.Param(jnp.ones(()))


def product(model, x):
    return (model.nets[0](x) * model.nets[1](x) * model.scale - 1) ** 2


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_each_phase_sees_its_own_submodule_and_the_updates_before_it(micro_batches):
    labels = nnx.State({"bias": "free", "kernel": "held"})
    only_bias = optax.partition({"free": optax.sgd(0.1), "held": optax.set_to_zero()}, labels)
    optimizers = {"nets.1": only_bias, "scale": optax.sgd(0.1), "nets.0": optax.sgd(0.1)}
    losses = dict.fromkeys(optimizers, product)
    trainer = Trainer(Pair(), optimizers, losses, devices=range(3), micro_batches=micro_batches)
    x, model = rows(7)[0], Pair()
    trainer.step(x)
    for names in (["nets.0.bias"], ["scale"], ["nets.0.bias", "nets.0.kernel"]):
        grads = arrays_of(nnx.grad(lambda model: product(model, x).mean())(model))
        for path, variable in nnx.to_flat_state(nnx.state(model)):
            if (name := ".".join(map(str, path))) in names:
                variable[...] -= 0.1 * grads[name]
    jax.tree.map(assert_close, arrays_of(trainer.model), arrays_of(model))


def test_phases_draw_their_own_noise():
    model = nnx.Dict(a=Pair(), b=Pair(), dropout=nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    losses = dict.fromkeys("ab", lambda model, x: model["dropout"](x))
    trainer = Trainer(model, dict.fromkeys("ab", optax.sgd(0.1)), losses, devices=[0])
    metrics = trainer.step(rows(9)[0]).metrics
    assert metrics["a/loss"] != metrics["b/loss"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda o: (o, d_loss), r"has \['d', 'g'\] and `loss_fn` none"),
        (lambda o: (o, {"d": d_loss}), r"and `loss_fn` \['d'\]"),
        (lambda o: ({"critic": o["d"]}, {"critic": d_loss}), r"no `critic`, only \['d', 'g'\]"),
        (lambda o: ({"g": o["d"]}, {"g": g_loss}), "is not in `g`, which its phase trains"),
        (lambda o: ({"g.2": optax.sgd(1)}, {"g.2": g_loss}), "no parameter that it may train"),
        (lambda o: ({"d": "adam"}, {"d": d_loss}), r"`optimizer\['d'\]` must be"),
    ],
)
def test_phases_that_do_not_fit_are_named(arguments, message):
    gan, optimizers, _ = gan_parts()
    with pytest.raises((TypeError, ValueError), match=message):
        Trainer(gan, *arguments(optimizers))


def test_the_average_starts_from_the_weights_of_the_first_step_and_follows_edits(backend):
    trainer = Trainer(twins(backend)[1], optax.sgd(0.1), cross_entropy, ema=0.9, devices=[0, 1])
    trainer.model.w1[...] *= 2
    expected = arrays_of(trainer.model)
    for seed in range(3):
        trainer.step(rows(5, seed))
        for name, value in arrays_of(trainer.model).items():
            expected[name] = (
                0.9 * expected[name] + 0.1 * value if value.dtype.kind == "f" else value
            )
        trainer.model.w2[...] += 1
    assert trainer.ema_model is trainer.ema_model
    jax.tree.map(assert_close, arrays_of(trainer.ema_model), expected)


def test_the_average_of_bfloat16_weights_moves_and_an_infinite_buffer_stays():
    model = nnx.Dict(w=nnx.Param(jnp.ones((), jnp.bfloat16)), mask=nnx.Variable(jnp.array(-np.inf)))
    trainer = Trainer(model, optax.sgd(1.0), lambda m, x: m["w"] * x, ema=0.999, devices=[0])
    for x in [1.0] + [0.0] * 99:
        trainer.step(np.array([x]))
    assert_close(float(trainer.ema_model["w"][...]), 0.999**100, 2**-8)
    assert trainer.ema_model["mask"][...] == -np.inf
    with pytest.raises(ValueError, match="keeps no average"):
        _ = Trainer(model, optax.sgd(1.0), lambda m, x: x).ema_model
