"""Micro-batches give the whole batch's gradient, or say once that they cannot."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
from flax import nnx
from rows.test_rows import Model, check, with_backward
from twins import assert_close, assert_same_state, cross_entropy, rows, sgd, torch_steps, twins

import jaxsync
import torch_bridge
from jaxsync import Trainer

pytestmark = pytest.mark.usefixtures("x64")

OF_SUMS = {
    "sum": lambda m, x: m(x).sum() + (m.w[...] ** 2).sum(),
    "rows over their number": lambda m, x: (m(x) * (1 / len(x))).sum(),
    "over a count": lambda m, x: (m(x) * (x > 0)).sum() / (x > 0).sum(),
    "rows over a count": lambda m, x: (m(x) / (x > 0).sum()).sum() ** 2,
    "dice": lambda m, x: 1 - 2 * (m(x) * x).sum(0) / ((m(x) ** 2 + x**2).sum(0) + 1),
    "sums by label": lambda m, x: jax.ops.segment_sum(m(x), x[:, 0].argmax(1), 3) ** 2,
    "noise": lambda m, x: m(x * jax.random.normal(jax.random.key(0), x.shape)),
    "straight through": lambda m, x: (x @ with_backward(lambda g: 2 * g)(m.w[...])) ** 2,
}


@pytest.mark.parametrize("name", OF_SUMS)
def test_a_function_of_sums_is_exact(name):
    check(OF_SUMS[name], micro_batches=3)


def test_more_parts_than_rows():
    check(OF_SUMS["dice"], size=2, micro_batches=4)


@pytest.mark.parametrize("labels", [[1, -100, -100, 0, 2, 1], [-100, -100, -100, 0, 2, 1]])
def test_torchs_loss_with_ignored_labels_is_exact(labels):
    torch.manual_seed(0)
    net, weight = torch.nn.Linear(4, 3).double(), torch.tensor([1.0, 2, 3]).double()

    def loss_fn(net, batch):
        return F.cross_entropy(net(torch.as_tensor(batch[0])), torch.as_tensor(batch[1]), weight)

    batches = [(rows(6)[0], np.array(labels))]
    trainer = Trainer(net, sgd(), torch_bridge.function(loss_fn), devices=[0, 1], micro_batches=2)
    assert_close([trainer.step(batches[0]).loss], torch_steps(net, batches, loss_fn))
    assert_same_state(trainer.model, net)


def test_batch_norm_sees_even_parts_and_a_short_batch_compiles_nothing(backend, compilations):
    def reference(net, batch):
        x, labels = map(torch.tensor, batch)
        return F.cross_entropy(torch.cat([net(part) for part in x.tensor_split(4)]), labels)

    net, model = twins(backend)
    trainer = Trainer(model, sgd(), cross_entropy, devices=range(2), micro_batches=4)
    data = [rows(10), rows(9)]
    assert_close([trainer.step(batch).loss for batch in data], torch_steps(net, data, reference))
    assert_same_state(trainer.model, net)
    assert len(compilations) == 1


def test_metrics_and_state_are_the_whole_batchs():
    def loss_fn(m, x):
        m.seen[...] += len(x)
        figures = {"top": x.max(), "spread": x.var(), "sums": jaxsync.Summed(x)}
        return m(x), figures | {"gram": jaxsync.Summed(x.T @ x)}

    model, x = Model(), np.random.default_rng(0).normal(size=(7, 3)) - 9
    model.seen = nnx.Variable(jnp.zeros(()))
    trainer = Trainer(model, sgd(), loss_fn, devices=range(2), micro_batches=3)
    expected = {"top": x.max(), "spread": x.var(), "sums": x.sum(0), "gram": x.T @ x}
    jax.tree.map(assert_close, trainer.step(x).metrics, expected)
    assert trainer.model.seen[...] == 7


OTHERS = {
    "dot_general": lambda m, x: jax.nn.logsumexp(m(x[:, 0]) @ x[:, 1].T, 1),
    "reduce_max": lambda m, x: m(x).max(),
    "sub": lambda m, x: (m(x) - m(x).mean(0)) ** 2,
    "custom_vjp_call": lambda m, x: x @ with_backward(lambda g: g.clip(-0.1, 0.1))(m.w[...]),
}


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_loss_says_so_once_and_averages_its_parts(name):
    x = np.random.default_rng(1).normal(size=(7, 2, 3))
    trainer = Trainer(Model(), optax.sgd(1.0), OTHERS[name], devices=range(2), micro_batches=3)
    with pytest.warns(UserWarning, match=r"cannot give the whole batch's gradient.*batches.py:\d"):
        trainer.step(x)
    gradient = nnx.grad(lambda m, part: OTHERS[name](m, jnp.array(part)).mean())
    parts = [len(p) / 7 * gradient(Model(), p)["w"][...] for p in np.array_split(x, 3)]
    assert_close(trainer.model.w[...], Model().w[...] - sum(parts))
    trainer.step(x)
