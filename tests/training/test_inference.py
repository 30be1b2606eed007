"""What `evaluate` and `predict` make of the model, and what is compiled only once."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from twins import assert_close

from jaxsync import Trainer

ONES = np.ones((3, 1), np.float32)


class TorchAdapter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.base = torch.nn.Parameter(torch.tensor(1.0), requires_grad=False)
        self.adapter, self.merged = torch.nn.Parameter(torch.tensor(2.0)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.base.data += -self.adapter if mode else self.adapter
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return x * (self.base if self.merged else self.base + self.adapter)


class FlaxAdapter(nnx.Module):
    def __init__(self):
        self.base, self.adapter = nnx.Variable(jnp.array(1.0)), nnx.Param(jnp.array(2.0))

    def eval(self):
        self.base[...] += self.adapter[...]
        del self.adapter

    def __call__(self, x):
        return x * (self.base + self.adapter if hasattr(self, "adapter") else self.base[...])


def test_an_adapter_that_eval_folds_in_counts_and_is_put_back(backend, compilations):
    model = TorchAdapter() if backend == "torch" else FlaxAdapter()
    trainer = Trainer(model, optax.sgd(0.5), lambda model, x: model(x), devices=[0, 1])
    for expected in (3.0, 2.5, 2.0):
        assert_close(trainer.predict([ONES]), ONES * expected)
        assert trainer.evaluate([ONES]) == {"loss": expected}
        assert trainer.step(ONES).loss == expected
    assert (trainer.model.base[...], trainer.model.adapter[...]) == (1.0, 0.5)
    assert len(compilations) == 3


class AlwaysDropping(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.dropout(x, 0.5, training=True)


def test_every_call_batch_and_step_draws_its_own_noise_and_the_seed_repeats_it(backend):
    def draws():
        def noisy(model, x):
            y = model(x) if backend == "torch" else model(x, deterministic=False)
            return y @ np.random.default_rng(0).normal(size=64)

        model = AlwaysDropping() if backend == "torch" else nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        trainer, x = Trainer(model, optax.sgd(0.1), noisy, devices=[0]), np.ones((1, 64))
        found = []
        for _ in range(2):
            found += [*trainer.predict([x, x], noisy), *trainer.predict([x], noisy)]
            found += [trainer.evaluate([x])["loss"], trainer.step(x).loss]
        return list(map(float, found))

    first = draws()
    assert len(set(first)) == 10 and draws() == first


def test_predict_takes_a_function_and_compiles_it_once(compilations):
    trainer = Trainer(FlaxAdapter(), optax.sgd(0.5), lambda model, x: model(x), devices=[0, 1])
    loader = [(ONES, np.arange(3)), (ONES[:2], np.arange(2))]
    for _ in range(2):
        outputs = trainer.predict(loader, lambda model, b: {"y": model(b[0])[:, 0] + b[1]})
        assert_close(outputs["y"], [3, 4, 5, 3, 4])
    assert len(compilations) == 1
    for factor in (1, 2):
        assert_close(trainer.predict([ONES], lambda _, x, factor=factor: x * factor), ONES * factor)
    with pytest.raises(TypeError, match="`function` must be a function"):
        trainer.predict(loader, "encode")


class Noting(torch.nn.Linear):
    """Notes its task in the first call, as Hugging Face's classifiers do."""

    task, factor, comment = None, 1.0, ""

    def forward(self, x):
        if self.task is None:
            self.task = "regression"
        return super().forward(x) * self.factor


def test_a_plain_value_compiles_again_only_if_it_changes_the_program(compilations):
    trainer = Trainer(Noting(1, 1), optax.sgd(0.0), lambda model, x: model(x), devices=[0, 1])
    loss = trainer.step(ONES).loss
    assert trainer.step(ONES).loss == loss and trainer.model.task == "regression"
    trainer.model.comment = "unread"
    assert trainer.step(ONES).loss == loss and len(compilations) == 1
    trainer.model.factor = 2.0
    assert trainer.step(ONES).loss == 2 * loss and len(compilations) == 2


def test_a_scalar_is_predicted_once_for_each_batch():
    trainer = Trainer(
        nnx.Linear(1, 1, rngs=nnx.Rngs(0)), optax.sgd(1), lambda m, x: m(x), devices=range(3)
    )
    means = trainer.predict([np.arange(7.0), np.arange(2.0)], lambda _, x: x.mean())
    assert means.tolist() == pytest.approx([3, 0.5])
