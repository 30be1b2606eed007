"""Losses equal torch's, and computed inside a model they are the whole batch's."""

import logging

import jax
import numpy as np
import optax
import pytest
import torch
from bridge.nn_harness import (
    assert_matches_torch,
    constant,
    randint,
    randn,
    randomized,
    run_converted,
)
from torch import nn
from torch.nn import functional as F

import jaxsync
import torch_bridge

pytestmark = pytest.mark.usefixtures("x64")

ROWS, CLASSES, TIME = 7, 4, 5


def make_batch():
    labels = randint(CLASSES, ROWS, TIME)
    tokens = labels.masked_fill(torch.arange(TIME) > torch.arange(ROWS)[:, None] - 2, -100)
    return {
        "x": randn(ROWS, TIME, CLASSES),
        "y": constant(randn(ROWS, TIME, CLASSES, seed=1).softmax(-1)),
        "signs": constant(randn(ROWS, TIME).sign()),
        "labels": labels,
        "tokens": tokens,  # from none in the first rows to all in the last
        "frames": torch.tensor([5, 4, 5, 1, 3, 5, 2]),
        "lengths": torch.tensor([2, 0, 3, 3, 1, 2, 1]),
    }


def class_weights():
    return torch.arange(1, CLASSES + 1, dtype=torch.float64)


# Each takes scores of shape (rows, time, classes), the batch, and the reduction as a keyword.
LOSSES = {
    "tokens": lambda x, b, **r: F.cross_entropy(x.flatten(0, 1), b["tokens"].flatten(), **r),
    "weighted, smoothed": lambda x, b, **r: F.cross_entropy(
        x.mT, b["tokens"], class_weights(), label_smoothing=0.2, **r
    ),
    "soft targets": lambda x, b, **r: F.cross_entropy(
        x.mT, b["y"].mT, class_weights(), label_smoothing=0.1, **r
    ),
    "nll": lambda x, b, **r: F.nll_loss(x[:, 0], b["labels"][:, 0], ignore_index=1, **r),
    "mse": lambda x, b, **r: F.mse_loss(x, b["y"], **r),
    "weighted mse": lambda x, b, **r: F.mse_loss(x, b["y"], weight=b["y"] ** 2, **r),
    "l1": lambda x, b, **r: F.l1_loss(x, b["y"], **r),
    "weighted l1": lambda x, b, **r: F.l1_loss(x, b["y"], weight=b["y"] ** 2, **r),
    "smooth l1": lambda x, b, **r: F.smooth_l1_loss(x, b["y"], beta=0.5, **r),
    "huber": lambda x, b, **r: F.huber_loss(x, b["y"], delta=0.5, **r),
    "bce": lambda x, b, **r: F.binary_cross_entropy(x.sigmoid(), b["y"], class_weights(), **r),
    "bce with logits": lambda x, b, **r: F.binary_cross_entropy_with_logits(
        x, b["y"], pos_weight=class_weights(), **r
    ),
    "kl": lambda x, b, reduction: F.kl_div(
        x, b["y"], reduction=reduction.replace("mean", "batchmean")
    ),
    "poisson": lambda x, b, **r: F.poisson_nll_loss(x, b["y"] * 5, full=True, **r),
    "gaussian": lambda x, b, **r: F.gaussian_nll_loss(x, b["y"], x**2, eps=0.1, **r),
    "soft margin": lambda x, b, **r: F.soft_margin_loss(x[..., 0], b["signs"], **r),
    "hinge": lambda x, b, **r: F.hinge_embedding_loss(x[..., 0], b["signs"], **r),
    "ranking": lambda x, b, **r: F.margin_ranking_loss(x[..., 0], x[..., 1], b["signs"], **r),
    "cosine": lambda x, b, **r: F.cosine_embedding_loss(x[:, 0], x[:, 1], b["signs"][:, 0], **r),
    "triplet": lambda x, b, **r: F.triplet_margin_loss(x[:, 0], x[:, 1], x[:, 2], swap=True, **r),
    "multi margin": lambda x, b, **r: F.multi_margin_loss(
        x[:, 0], b["labels"][:, 0], 2, weight=class_weights(), **r
    ),
    "multilabel margin": lambda x, b, **r: F.multilabel_margin_loss(
        x[:, 0], b["tokens"][:, :CLASSES].clamp(min=-1), **r
    ),
    "multilabel soft": lambda x, b, **r: F.multilabel_soft_margin_loss(x, b["y"], **r),
    "ctc": lambda x, b, **r: F.ctc_loss(
        x.log_softmax(-1).transpose(0, 1),
        b["labels"][:, :3].clamp(min=1),
        b["frames"],
        b["lengths"],
        zero_infinity=True,
        **r,
    ),
}


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_losses(reduction):
    def losses(xs, batch):
        return {name: loss(xs[name], batch, reduction=reduction) for name, loss in LOSSES.items()}

    batch = make_batch()
    assert_matches_torch(losses, {name: batch["x"].clone() for name in LOSSES}, batch)


def test_losses_at_their_kinks_and_limits():
    def losses(p, x, target, labels):
        return {
            "saturated": F.binary_cross_entropy(p, target),
            "no error": F.l1_loss(p, target),
            "on the margin": F.hinge_embedding_loss(p, -torch.ones_like(p)),
            "impossible target": F.kl_div(p, target, reduction="sum"),
            "huge logits": F.binary_cross_entropy_with_logits(x, target),
            "nothing to count": F.cross_entropy(x[None], labels),
        }

    p, x, target = torch.tensor([[0, 1, 0, 1], [-900, 0, 0, 900], [0, 1, 1, 0]]).double()
    assert_matches_torch(losses, p, x, constant(target), torch.tensor([-100]))


def test_ctc_with_concatenated_targets_and_its_own_gradient():
    def loss(log_probs, targets):
        return F.ctc_loss(log_probs, targets, (6, 4, 5), (3, 1, 2), blank=3, reduction="none")

    assert_matches_torch(loss, randn(6, 3, 4).log_softmax(-1), torch.tensor([1, 1, 2, 0, 2, 0]))


def test_a_negative_variance_gives_nan():
    def loss(x, variance):
        return F.gaussian_nll_loss(x[0], x[1], variance.double(), reduction="none")

    losses = run_converted(loss, randn(3, 3), torch.tensor([-1, 2, 3]))
    assert np.isnan(losses).tolist() == [True, False, False]


class WithLosses(nn.Module):
    def __init__(self, reduction):
        super().__init__()
        self.head, self.reduction = nn.Linear(CLASSES, CLASSES), reduction

    def forward(self, batch):
        scores = self.head(batch["x"])
        return {name: f(scores, batch, reduction=self.reduction) for name, f in LOSSES.items()}


class WithBatchWideState(nn.Module):
    """Layers whose state or gradient depends on every row, and layers that scan or gather."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, 4, scale_grad_by_freq=True)
        self.bag = nn.EmbeddingBag(CLASSES, 4, mode="mean", padding_idx=0)
        self.norm = nn.InstanceNorm1d(TIME, affine=True, track_running_stats=True)
        self.gru = nn.GRU(4, 4, batch_first=True)

    def forward(self, batch):
        x = self.embedding(batch["labels"]) + self.bag(batch["labels"])[:, None] + batch["x"]
        image = self.gru(self.norm(x))[0][:, None]
        image = F.max_unpool2d(*F.max_pool2d(image, 2, return_indices=True), 2)
        image = F.max_pool2d(F.pad(image, (1, 1, 1, 1), "circular"), 3, 1)
        image = F.interpolate(image, (5, 6), mode="bilinear")
        image = F.grid_sample(image, x[:, None, :, :2], align_corners=False)
        return {"mse": F.mse_loss(image[:, 0, 0], batch["signs"])}


@pytest.mark.parametrize(
    ("make_module", "devices"),
    [(lambda: WithLosses("mean"), 3), (lambda: WithLosses("sum"), 2), (WithBatchWideState, 3)],
    ids=["mean", "sum", "state"],
)
def test_a_step_on_an_uneven_batch_equals_torch(make_module, devices, caplog):
    caplog.set_level(logging.INFO, "jaxsync")
    module, batch = randomized(make_module()), make_batch()

    def loss_fn(model, batch):
        losses = model(batch)
        return sum(losses.values()), losses

    trainer = jaxsync.Trainer(module, optax.sgd(0.1), loss_fn, devices=jax.devices()[:devices])
    result = trainer.step(batch)
    assert ROWS % devices and "gets all rows" not in caplog.text, "the batch was not padded"

    total, losses = loss_fn(module, batch)
    total.backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    for name, loss in losses.items():
        np.testing.assert_allclose(result.metrics[name], loss.item(), rtol=1e-10, err_msg=name)
    torch.testing.assert_close(
        torch_bridge.state_dict(trainer.model), module.state_dict(), rtol=1e-10, atol=1e-10
    )
