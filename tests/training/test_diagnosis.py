"""A step that is not finite says what was not, and where that began."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from twins import assert_identical, rows, twins

from jaxsync import NonFiniteWarning, Shared, Trainer, Weighted
from jaxsync._step.diagnosis import NONE, first_not_finite

cross_entropy = optax.softmax_cross_entropy_with_integer_labels
SIZES = {-2: 1, 7: 0, 3: 5000, 0: 3, 5: 4096}


@settings(max_examples=8)
@given(st.dictionaries(st.sampled_from([-2, 3, 0, 5]), st.sampled_from([0, -1])))
def test_the_first_array_that_is_not_finite_is_numbered(places):
    arrays = {key: np.ones(size, np.float32) for key, size in SIZES.items()}
    for key, place in places.items():
        arrays[key][place] = np.inf if place else np.nan
    assert first_not_finite(arrays) == next((key for key in SIZES if key in places), NONE)


class Model(nnx.Module):
    def __init__(self):
        self.a, self.b = nnx.Param(jnp.ones(())), nnx.Param(jnp.zeros(()))
        self.peak = nnx.BatchStat(jnp.zeros(()))


def bad_gradient(model, x):
    unused = jnp.where(x > 0, x, -jnp.inf).max() * 0
    return model.a * x + jnp.sqrt(model.b**2) + unused


def bad_loss(model, x):
    return jnp.exp(jnp.log(model.b * x - 1))


def bad_statistic(model, x):
    model.peak[...] = (1 / (x * model.b)).max()
    return model.a * x


def at_line(function, line):
    return rf"\(.*test_diagnosis.py:{function.__code__.co_firstlineno + line}\)"


@pytest.mark.parametrize(
    ("loss_fn", "cause", "operation"),
    [
        (bad_gradient, "the gradient of `b`", f"the gradient of `sqrt` {at_line(bad_gradient, 2)}"),
        (bad_loss, "the loss was nan", f"`log` {at_line(bad_loss, 1)}"),
        (bad_statistic, "the statistic `peak`", f"`div` {at_line(bad_statistic, 1)}"),
    ],
)
def test_the_array_is_named_and_debug_nans_finds_the_operation(loss_fn, cause, operation):
    trainer, x = Trainer(Model(), optax.sgd(0.1), loss_fn, devices=[0, 1]), np.arange(3.0)
    with pytest.warns(NonFiniteWarning, match=f"Step 1 was skipped, because {cause}"):
        trainer.fit([x])
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=f"{cause}.* in {operation}"):
        trainer.step(x)
    assert_identical(trainer.model, Model())


@pytest.mark.sweep
def test_debug_nans_goes_through_a_model_and_leaves_good_steps_alone(backend):
    def loss_fn(model, batch):
        return (
            cross_entropy(model(batch[0]), batch[1])
            + jnp.sqrt(batch[2] * model(batch[0]) ** 2).sum()
        )

    trainer, (x, y) = Trainer(twins(backend)[1], optax.sgd(0.1), loss_fn, devices=[0, 1]), rows(3)
    with jax.debug_nans(True):
        assert not trainer.step((x, y, Shared(1.0))).skipped
        with pytest.raises(FloatingPointError, match="began in the gradient of `sqrt`"):
            trainer.step((x, y, Shared(0.0)))
        with pytest.raises(FloatingPointError, match="began in the batch"):
            trainer.step((x * np.nan, y, Shared(1.0)))


def test_debug_nans_finds_the_operation_in_an_evaluation():
    trainer = Trainer(Model(), optax.sgd(0.1), bad_loss, devices=[0, 1])
    for call in (trainer.evaluate, functools.partial(trainer.predict, function=bad_loss)):
        with jax.debug_nans(True), pytest.raises(FloatingPointError, match="began in `log`"):
            call([np.ones(3)])


@pytest.mark.sweep
def test_a_phase_is_named():
    optimizers, losses = dict.fromkeys("ab", optax.sgd(0.1)), {"a": bad_gradient, "b": bad_loss}
    with pytest.warns(NonFiniteWarning, match="because `b/loss` was nan"):
        Trainer(Model(), optimizers, losses, devices=[0]).fit([np.ones(2)])


def test_an_index_out_of_range_raises_unless_it_is_masked():
    def loss_fn(model, batch):
        ids, scale, labels = batch
        logits = model(ids) * scale[:, None]
        factor = 1 + np.random.rand()  # so that the model's call is kept as one operation
        return Weighted(factor * cross_entropy(logits, labels) * (labels != -100), labels != 255)

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Embed(5, 2, rngs=rngs), nnx.Linear(2, 3, rngs=rngs))
    trainer = Trainer(model, optax.sgd(0.1), loss_fn, devices=[0, 1])
    ids, ones, labels = np.arange(4), np.ones(4), np.array([0, 255, -100, 2])
    for batch, message in [
        ((ids, ones, np.array([300, 255, -100, 2])), "300 .* size 3.*test_diagnosis.py"),
        ((ids, ones, np.array([0, 255, -100, -7])), "-7 .* size 3"),
        ((ids * 2, ones, labels), "6 .* size 5"),
    ]:
        with pytest.raises(IndexError, match=f"Index {message}.*changed nothing"):
            trainer.fit([batch])
    with pytest.raises(IndexError, match=r"Index 6 .* size 5"):
        trainer.evaluate([batch])
    assert_identical(trainer.model, model)
    assert not trainer.step((ids, ones, labels)).skipped
    with pytest.warns(NonFiniteWarning, match="the loss was nan"):
        trainer.fit([(ids, ones * np.nan, labels)])
