"""Lowerings must keep rows apart, or every device would compute them on the whole batch."""

import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from bridge.op_harness import Call, Calls

import torch_bridge
from jaxsync._core import Tracing
from jaxsync._parallel.checks import collecting_checks
from jaxsync._partition import Action, Layout, make_plan, note_scaling, trace_graph


def assigned(x, where, value):
    x[where] = value
    return x


def actions(function):
    """What the devices do, for a batch of 4x4 matrices and a label each."""
    model = torch_bridge.convert(Calls([Call(function, (torch.zeros(1), torch.zeros(1).long()))]))

    def without_checks(*args):
        with collecting_checks():  # each is one maximum over all rows
            return model([list(args)])

    def graph(rows):
        x, labels = jnp.zeros((rows, 4, 4)), jnp.zeros(rows, int)
        return trace_graph(Tracing(rows, 2), without_checks, x, labels)

    traced = graph(5)
    assert note_scaling(traced, graph(10))
    plan = make_plan(Tracing(5, 2), traced, [Layout(0), Layout(0)], {})
    return {step.action for step in plan.all_steps()}


ROW_BY_ROW = {
    "arithmetic": lambda x, i: [x / 3, x**x, x.clamp(x.mT, x + 1), x // 2, x.digamma()],
    "pick": lambda x, i: x[torch.arange(len(x)), i],
    "pick by column": lambda x, i: x[torch.arange(len(x))[:, None], x[:, 0].long()],
    "put": lambda x, i: assigned(x, (torch.arange(len(x)), i), 1.0),
    "put under mask": lambda x, i: [assigned(x, x > 0, 0.0), assigned(x, i > 0, 0.0)],
    "put in slice": lambda x, i: assigned(x, (slice(None), slice(0, 4, 2)), x[:, :2] + 1),
    "gather": lambda x, i: [x.gather(1, x.long()), x.gather(2, x[:, :2].long())],
    "table": lambda x, i: [torch.eye(4)[i], F.one_hot(i, 4), torch.eye(4).index_select(0, i)],
    "scatter": lambda x, i: [x.scatter(1, x.long(), 1.0), x.scatter_add(2, x.long(), x)],
    "scatter_reduce": lambda x, i: [x.scatter_reduce(1, x.long(), x, r) for r in ("mean", "prod")],
    "index_add": lambda x, i: x.index_add(1, torch.arange(4), x).index_fill(2, torch.arange(2), 0),
    "order": lambda x, i: [x.sort(), x.topk(2, 1), x.median(1), x.max(2), x.cummax(1), x.mode()],
    "search": lambda x, i: [torch.bucketize(x, torch.arange(n)) for n in (3, 100)],
    "search in rows": lambda x, i: torch.searchsorted(x, x),
    "statistics": lambda x, i: [x.std((1, 2)), x.norm(dim=1), x.logsumexp(1), x.prod(1)],
    "windows": lambda x, i: [x.unfold(1, 2, 1), x.as_strided((len(x), 3, 6), (16, 5, 1))],
    "diagonals": lambda x, i: [x.diagonal(0, 1, 2), x.diag_embed(), x.tril(), x.roll(1, 2)],
    "repeats": lambda x, i: [x.repeat(1, 2, 1), x.repeat(2, 1, 1), x.repeat_interleave(2, 0)],
    "products": lambda x, i: [x @ x, torch.einsum("bij,bkj->bik", x, x), torch.cdist(x, x)],
    "solvers": lambda x, i: [x.inverse(), x.det(), torch.linalg.solve(x, x), x.slogdet()],
    "factorizations": lambda x, i: [torch.linalg.svd(x), torch.linalg.eigh(x), torch.linalg.qr(x)],
    "decomposed": lambda x, i: [F.glu(x), F.softshrink(x), x.addcmul(x, x), x.nan_to_num()],
    "grid": lambda x, i: F.affine_grid(x[:, :2, :3], [len(x), 1, 3, 3], False),
    "padding": lambda x, i: [F.pad(x, (1, 1), m) for m in ("constant", "reflect", "replicate")],
    "losses": lambda x, i: [
        F.smooth_l1_loss(x, x.mT, reduction="none"),
        F.kl_div(x, x.mT, reduction="none"),
        F.cosine_embedding_loss(x[:, 0], x[:, 1], i, reduction="none"),
        F.multi_margin_loss(x[:, 0], i, reduction="none"),
        F.multilabel_margin_loss(x[:, 0], x[:, 1].long(), reduction="none"),
    ],
    "spectra": lambda x, i: torch.fft.irfft2(torch.fft.rfft2(x)),
    "spectrogram": lambda x, i: torch.istft(
        torch.stft(x.flatten(1), 8, window=torch.ones(8), return_complex=True),
        8,
        None,
        8,
        torch.ones(8),
    ),
}


@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_rows_stay_apart(name):
    assert actions(ROW_BY_ROW[name]) == {Action.LOCAL}


def test_means_over_the_batch_gather_nothing():
    found = actions(lambda x, i: [x.mean(), x.mean() / 3, x.sum() / len(x), x - x.mean(0)])
    assert found == {Action.LOCAL, Action.PARTIAL, Action.ALL_REDUCE}


@pytest.mark.parametrize(
    "mixing",
    [
        lambda x, i: x.roll(1, 0),
        lambda x, i: x.flip(0),
        lambda x, i: x[i],
        lambda x, i: x.cumsum(0),
        lambda x, i: x.masked_scatter(x > 0, x),
        lambda x, i: x.as_strided((len(x), 4), (8, 1)),
    ],
)
def test_mixing_rows_gathers_them(mixing):
    assert Action.ALL_GATHER in actions(mixing)
