"""Micro-batches give the whole batch's gradient, for any loss."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from flax import nnx
from jax import lax
from rows.test_rows import MIXING, SPLITTABLE, Model, check, with_backward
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
    "contrastive": lambda m, x: jax.nn.logsumexp(m(x[:, 0]) @ m(x[:, 1]).T, 1),
    "affine backward": lambda m, x: x @ with_backward(lambda g: g + 1)(m.w[...]),
    "weight and rows in one rule": lambda m, x: clipping_product(x, m.w[...]) ** 2,
    "mean in a loop": lambda m, x: lax.fori_loop(0, 2, lambda _, h: m(h - h.mean(0) / 2), x),
    "added to a weight": lambda m, x: m.w[...].at[x[:, 0].argmax(1)].add(m(x[:, 1])) ** 2,
    **{name: MIXING[name] for name in ("sorted", "hardest rows again", "scan over rows")},
    **{
        name: SPLITTABLE[name]
        for name in (
            "tied maxima",
            "centred by a plain mean",
            "centred gradient",
            "clamped weight gradient",
            "gradient penalty",
            "noise, time first",
            "a key for each row",
            "while",
        )
    },
}


@jax.custom_vjp
def clipping_product(x, w):
    return x @ w


clipping_product.defvjp(
    lambda x, w: (x @ w, (x, w)),
    lambda saved, g: (g @ saved[1].T, jnp.einsum("btc,btd->cd", saved[0], g).clip(-0.5, 0.5)),
)


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_loss_is_exact_too(name):
    check(OTHERS[name], micro_batches=3, devices=2)


@pytest.mark.parametrize("parts", [1, 2])
def test_remat_and_callbacks_go_with_parts(parts):
    seen = []

    def loss_fn(m, x):
        losses = OTHERS["contrastive"](m, x)
        jax.debug.callback(seen.append, losses.mean())
        return losses

    check(loss_fn, reference=OTHERS["contrastive"], micro_batches=parts, remat=True)
    jax.effects_barrier()
    assert len(seen) == 1


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.remat], ids=["plain", "remat"])
def test_both_towers_move_the_statistics_with_each_part(wrap):
    def towers(m, x):
        return [wrap(lambda m, x: m.bn(m(x)))(m, x[:, view]) for view in range(2)]

    def loss_of(left, right):
        return jax.nn.logsumexp(left @ right.T, 1)

    def reference(m, x):
        by_part = [towers(m, part) for part in jnp.array_split(x, 2)]
        return loss_of(*map(jnp.concatenate, zip(*by_part, strict=True)))

    check(lambda m, x: loss_of(*towers(m, x)), reference=reference, micro_batches=2)


@pytest.mark.parametrize(
    ("loss", "runs"),
    [
        (lambda y, x: y**2, 1),
        (lambda y, x: (y * (x[:, :3] > 0)).sum() / (x > 0).sum(), 1),
        (lambda y, x: (y / (x > 0).sum()).sum(), 1),
        (lambda y, x: jax.nn.logsumexp(y @ y.T, 1), 2),
    ],
    ids=["mean", "over a count", "rows over a count", "contrastive"],
)
def test_the_model_sees_one_part_and_runs_twice_only_if_it_must(loss, runs, monkeypatch):
    programs = []
    monkeypatch.setattr(
        "jaxsync._cache.compile.with_memory_check",
        lambda program, _: programs.append(program) or program,
    )

    def loss_fn(m, x):
        return loss(lax.erf(x @ m.kernel[...]) @ np.arange(33.0).reshape(11, 3), x)

    model = nnx.Linear(5, 11, use_bias=False, rngs=nnx.Rngs(0))
    Trainer(model, sgd(), loss_fn, devices=range(2), micro_batches=4).step(np.ones((16, 5), "f"))
    products = re.findall(
        r"f\d+\[(\d+),11\]\S* dot\(.*rhs_contracting_dims=\{0\}", programs[-1].as_text()
    )
    assert [rows for rows in products if rows != "5"] == ["2"] * runs
