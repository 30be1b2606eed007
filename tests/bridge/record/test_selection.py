"""`x[mask]` that ends in a reduction gives PyTorch's values and gradients."""

import math

import numpy as np
import pytest
import torch
from bridge.bridge_support import Lambda, randn
from bridge.op_harness import assert_like_torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import jaxsync
from torch_bridge import CaptureError, convert

WEIGHT = randn(4, seed=5).abs()
LABELS = torch.tensor([[0, 255, 3], [255, 255, 255], [2, 1, 255], [3, 3, 0], [1, 255, 2]])


def old_style_cross_entropy(x, y):
    known = y != 255
    return F.cross_entropy(x[known.view(5, 3, 1).repeat(1, 1, 4)].view(-1, 4), y[known])


def assigning(x, y):
    x = x.clone()
    x[y == 255] *= 2
    x[y == 3] = x[y == 3].softmax(1) + x.sin()[y == 3]
    return x


def in_place(x, y):
    chosen = x[y != 255]
    chosen -= 1
    chosen[:, 1].mul_(3)
    return chosen.relu_().sum(0)


def depth_loss(x, y):
    truth = torch.where(y == 255, math.nan, y.double())
    known = truth > 0
    assert x[..., 0][known].shape == truth[known].shape
    gap = x[..., 0].exp()[known].log() * x[0, 0, 1] - truth[known].log()
    return (gap.var() + 0.15 * gap.mean() ** 2).sqrt()


def on_known(function):
    return lambda x, y: function(x[y != 255], y[y != 255])


LOSSES = {
    "cross entropy": F.cross_entropy,
    "weighted": lambda x, y: F.cross_entropy(x, y, WEIGHT, label_smoothing=0.1, ignore_index=3),
    "summed": lambda x, y: F.nll_loss(x.log_softmax(1), y, reduction="sum"),
    "unreduced": lambda x, y: (F.cross_entropy(x, y, reduction="none") * WEIGHT[y]).mean(),
    "soft targets": lambda x, y: F.cross_entropy(x, x.flip(1).softmax(1)),
    "margin": F.multi_margin_loss,
    "mse": lambda x, y: F.mse_loss(x[:, 0], y.double()),
    "l1": lambda x, y: F.l1_loss(x, x.cos(), reduction="sum") + F.smooth_l1_loss(x, x.sin()),
    "huber": lambda x, y: F.huber_loss(x, torch.zeros_like(x)),
    "bce": lambda x, y: F.binary_cross_entropy(x.sigmoid(), F.one_hot(y, 4).double(), WEIGHT),
    "logits": lambda x, y: F.binary_cross_entropy_with_logits(x, (x > 0).type_as(x)),
    "kl": lambda x, y: F.kl_div(x.log_softmax(1), x.sin().softmax(1), reduction="batchmean"),
    "focal": lambda x, y: (1 - x.softmax(-1).gather(1, y[:, None]).squeeze(1)).pow(2).mean(),
    "head": lambda x, y: F.cross_entropy(F.linear(F.layer_norm(x, [4]), WEIGHT.diag()), y),
    "cosine": lambda x, y: F.cosine_similarity(F.normalize(x), x.exp()).mean(),
    "accuracy": lambda x, y: (x.argmax(1) == y).double().mean(),
    "by count": lambda x, y: x.sum() / x.numel() + x.t().sum(1) / x.size(0) / x.shape[0],
    "moments": lambda x, y: (x.mean(0), x.std(), *torch.var_mean(x, 0, False, True)),
    "extremes": lambda x, y: (x.max(), x.amin(0), y.max(), y.min(), x.logsumexp(0), x.median()),
    "others": lambda x, y: (x.norm(), x[:, 0].prod(), (y > 2).any(), (y < 4).all()),
    "twice": lambda x, y: x[y > 1].mean() + x[x > 0].sum() + x.flatten().mean(),
}
CASES = {name: on_known(loss) for name, loss in LOSSES.items()} | {
    "masked_select": lambda x, y: torch.masked_select(x, (y != 255)[..., None]).sum(),
    "flattened": lambda x, y: F.cross_entropy(x.view(-1, 4)[(y < 9).view(-1)], y[y < 9]),
    "rows": lambda x, y: x[y[:, 0] != 255].square().mean(),
    "columns": lambda x, y: x.permute(2, 0, 1)[:, y != 255].mean(1),
    "one column": lambda x, y: x[y != 255, 2].mean(),
    "joined": lambda x, y: torch.cat([x[y == 0], 2 * x[y == 3], x[0]]).mean(),
    "nothing": lambda x, y: (x[y == 7].sum(), x[y == 7].mean()),
    **{f.__name__: f for f in (old_style_cross_entropy, assigning, in_place, depth_loss)},
}


def test_selections_equal_torchs(x64):
    assert_like_torch(CASES, randn(5, 3, 4), LABELS)


@settings(max_examples=4)
@given(rows=st.integers(1, 7), devices=st.integers(1, 4), seed=st.integers(0, 99))
def test_a_selection_covers_the_whole_batch(rows, devices, seed):
    def forward(self, x, y):
        known = y > 0
        return x * F.cross_entropy(x[known], y[known]) + x[known].mean()

    net, x = Lambda(forward), randn(rows, 3, seed=seed, dtype=torch.float32)
    y = torch.randint(3, (rows,), generator=torch.Generator().manual_seed(seed))
    y[-1] = 1
    found = jaxsync.DataParallel(net, range(devices))(x, y)
    np.testing.assert_allclose(found, net(x, y), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, m: x[m],
        lambda x, m: x[m].sum() / len(x[m]),
        lambda x, m: x[m].sum() if x[m].numel() else x.sum(),
        lambda x, m: x[m][0],
        lambda x, m: x[m][:2].sum(),
        lambda x, m: x[m].cumsum(0).sum(),
        lambda x, m: x[m].softmax(0).sum(),
        lambda x, m: x[m].argmax(),
        lambda x, m: x[m].max(0).indices,
        lambda x, m: (x[m] @ x[m].t()).sum(),
        lambda x, m: (x[m] + x[~m]).sum(),
        lambda x, m: (x[m] * x).sum(),
        lambda x, m: x[m].view(4, -1).sum(1).max(),
        lambda x, m: x[x > 0].view(-1, 2).prod(1).sum(),
        lambda x, m: F.batch_norm(x[m], None, None, training=True).sum(),
        lambda x, m: F.cross_entropy(x[m], m.long()),
        lambda x, m: x.clone().add_(x[m]),
        lambda x, m: sum(row.sum() for row in x[m]),
    ],
)
def test_a_use_that_would_see_the_padding_is_refused(use):
    with pytest.raises(CaptureError, match="depends on the values"):
        convert(Lambda(lambda _, x: use(x, x[:, 0] > 0)))(torch.ones(4, 2))
