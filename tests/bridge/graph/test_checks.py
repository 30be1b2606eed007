"""A value that torch's kernels refuse raises torch's error, and no update is made from it."""

import jax
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
from bridge.bridge_support import assert_close, assert_same_state
from flax import nnx
from torch import nn

import jaxsync
from torch_bridge import convert, function

X = torch.linspace(0.1, 0.9, 12).reshape(4, 3)
GOOD = torch.tensor([0, 2, 1, 1])


def assigned(x, i):
    x = x.clone()
    x[:, i] = 0.0
    return x


INDEXING = {
    "embedding": (lambda x, i: F.embedding(i, x), -1),
    "bag": (lambda x, i: F.embedding_bag(i[None], x), 4),
    "index": (lambda x, i: x[:, i], -4),
    "scalar index": (lambda x, i: x[i[1]], 4),
    "hash": (lambda x, i: x[(i > 2) * i * i], 70000),
    "assign": (assigned, 3),
    "gather": (lambda x, i: x.gather(1, i[:, None]), -1),
    "scatter": (lambda x, i: x.scatter(1, i[:, None], 1.0), 3),
    "index_add": (lambda x, i: x.index_add(0, i, x), 9),
    "take": (lambda x, i: x.take(i), 12),
    "one_hot": (lambda x, i: F.one_hot(i, 3), 3),
    "cross_entropy": (F.cross_entropy, 255),
    "unused": (lambda x, i: (F.nll_loss(x, i), x)[1], -1),
}


@pytest.mark.parametrize("name", INDEXING)
def test_an_index_out_of_range_raises_with_its_value(name):
    fn, value = INDEXING[name]
    bad, converted = torch.tensor([0, value, 1, 1]), function(fn)
    with pytest.raises((IndexError, RuntimeError)) as theirs:
        fn(X, bad)
    with pytest.raises(theirs.type, match=rf" {value**2 if name == 'hash' else value}\b"):
        converted(X, bad)
    assert_close(converted(X, GOOD), fn(X, GOOD), tolerance=1e-6)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: F.binary_cross_entropy(x, x * 2), "elements of target"),
        (lambda x: 5 // x.long(), "ZeroDivisionError"),
        (lambda x: torch.linalg.cholesky(-x.T @ x), "positive-definite"),
        (lambda x: torch._assert_async(x.sum() < 0, "too large") or x, "too large"),
    ],
)
def test_other_values_that_torch_refuses(fn, message):
    for each in (fn, function(fn)):
        with pytest.raises(RuntimeError, match=message):
            each(X)


def test_what_is_ignored_or_not_selected_is_not_checked():
    def fn(x, i):
        known = i < 3
        losses = F.cross_entropy(x, i, ignore_index=255) + F.cross_entropy(x[known], i[known])
        return losses + (i[known] // i[known]).sum()

    labels = torch.tensor([1, 255, 2, 255])
    assert_close(function(fn)(X, labels), fn(X, labels), tolerance=1e-6)


def test_under_a_jit_of_ones_own_the_results_are_nan():
    write = jax.jit(jax.value_and_grad(function(lambda x, i: assigned(x, i).sum())))
    assert all(np.isnan(x).any() for x in write(X.numpy(), GOOD.numpy() + 1))
    assert all(np.isfinite(x).all() for x in write(X.numpy(), GOOD.numpy()))


def new_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 3), nn.BatchNorm1d(3))


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


IDS, LABELS = torch.arange(7), torch.arange(7) % 3
BAD_LABELS = torch.tensor([0, 1, 2, 0, 1, 2, 255])


@pytest.mark.parametrize("options", [{}, {"micro_batches": 2, "freeze_batch_norm": True}])
def test_a_trainer_raises_within_four_steps_and_makes_no_update(options, compilations):
    trainers = [
        jaxsync.Trainer(new_net(), optax.adam(0.1), function(loss_fn), devices=range(3), **options)
        for _ in "ab"
    ]
    trainers[0].step((IDS, BAD_LABELS))
    with pytest.raises(IndexError, match=r"Target 255 is out of bounds.*test_checks.py.*step 1,"):
        for _ in range(4):
            trainers[0].step((IDS, LABELS))
    for _ in range(trainers[0].steps - 1):
        trainers[1].step((IDS, LABELS))
    jax.tree.map(np.testing.assert_array_equal, *(nnx.state(one.model) for one in trainers))
    trainers[0].step((IDS[:5] + 5, LABELS[:5]))
    with pytest.raises(IndexError, match=r"9 is no row of a table of 9, in `0`"):
        trainers[0].model  # noqa: B018
    assert len(compilations) == 2


def test_a_dropped_write_is_found_though_the_loss_is_finite():
    def loss_fn(model, batch):
        return model(batch[0]).scatter(1, batch[1][:, None], 0.0).square().mean()

    trainer = jaxsync.Trainer(new_net(), optax.sgd(0.1), function(loss_fn), devices=range(2))
    with pytest.raises(
        RuntimeError, match="index 255 is out of bounds for dimension 1 with size 3"
    ):
        trainer.fit([(IDS, BAD_LABELS)], progress=False)
    assert_same_state(trainer.model, new_net(), 0)


def test_a_nan_that_fails_a_check_is_still_a_skipped_step():
    loss = function(lambda model, x: F.binary_cross_entropy(model(x).sigmoid(), x * 0))
    trainer = jaxsync.Trainer(nn.Linear(3, 3), optax.sgd(0.1), loss, devices=range(2))
    with pytest.warns(jaxsync.NonFiniteWarning):
        trainer.fit([X * torch.nan, X], progress=False)


def test_every_other_parallel_call_raises_too():
    trainer = jaxsync.Trainer(new_net(), optax.sgd(0.1), function(loss_fn), devices=range(2))
    parallel = jaxsync.DataParallel(new_net(), device_ids=[0, 1])
    step = jaxsync.MultiDevicesTrainStep(function(loss_fn), devices=[0, 1])
    ids = IDS + 70
    for call in (
        lambda: trainer.evaluate([(IDS, LABELS), (ids, LABELS)]),
        lambda: trainer.predict([IDS, ids]),
        lambda: parallel(ids),
        lambda: nnx.grad(lambda parallel: parallel(ids).sum())(parallel),
        lambda: step.step([iter([(IDS, LABELS)]), iter([(ids, LABELS)])], convert(new_net())),
    ):
        with pytest.raises(IndexError, match="76 is no row"):
            call()
    assert_close(trainer.predict([IDS]), new_net().eval()(IDS), tolerance=1e-5)
    assert np.isnan(nnx.jit(lambda parallel: parallel(ids))(parallel)).all()
