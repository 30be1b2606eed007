"""Random operators agree with torch in distribution: a two-sample Kolmogorov-Smirnov test."""

import jax
import numpy as np
import pytest
import torch
from bridge.nn_harness import Call, run_converted
from flax import nnx
from scipy import stats
from torch import nn
from torch.nn import functional as F

import torch_bridge

SAMPLERS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "dropout of everything": lambda x: F.dropout(x, 1.0),
    "alpha dropout": lambda x: F.alpha_dropout(x, 0.3, True).round(decimals=3),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "rand": lambda x: torch.rand(x.shape),
    "randn_like": torch.randn_like,
    "normal": lambda x: torch.normal(x, 3.0),
    "normal_": lambda x: x.clone().normal_(2, 0.5),
    "uniform_": lambda x: x.clone().uniform_(-2, 5),
    "bernoulli": lambda x: torch.bernoulli(x / 4),
    "bernoulli_": lambda x: x.clone().bernoulli_(0.8),
    "exponential_": lambda x: x.clone().exponential_(3),
    "geometric_": lambda x: x.clone().geometric_(0.3),
    "random_": lambda x: x.clone().random_(2, 6),
    "randint": lambda x: torch.randint(-3, 4, x.shape),
    "randint_like": lambda x: torch.randint_like(x, 5),
    "multinomial": lambda x: torch.multinomial(x[:4].cumsum(0), len(x), replacement=True),
    "gumbel softmax": lambda x: F.gumbel_softmax(x.view(-1, 2))[:, 0],
}


@pytest.fixture(scope="module")
def draws():
    return run_converted(lambda x: {name: f(x) for name, f in SAMPLERS.items()}, torch.ones(4000))


@pytest.mark.parametrize("name", SAMPLERS)
def test_distribution(draws, name):
    torch.manual_seed(0)
    expected = SAMPLERS[name](torch.ones(4000)).numpy()
    assert draws[name].shape == expected.shape
    ours, theirs = draws[name].round(4), expected.round(4)
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue > 1e-4


def test_sampling_without_replacement():
    def sample(weights):
        return torch.randperm(50), torch.multinomial(weights, 3)

    order, picks = run_converted(sample, torch.tensor([[1.0, 0, 5, 0, 2], [0, 1, 1, 1, 0]]))
    assert sorted(order) == list(range(50)) != order.tolist()
    assert np.sort(picks).tolist() == [[0, 2, 4], [1, 2, 3]]


def test_channel_dropout_drops_whole_channels():
    y = run_converted(lambda x: F.dropout2d(x, 0.5), torch.ones(4, 16, 3, 3))
    assert (y == y[:, :, :1, :1]).all()
    assert set(y.ravel()) == {0, 2}


def test_dropped_entries_are_independent_along_every_axis_and_in_rectangles():
    model = torch_bridge.convert(nn.Dropout(0.5))
    signs = np.asarray(model(torch.ones(512, 512))) - 1
    down, across = signs[1:] * signs[:-1], signs[:, 1:] * signs[:, :-1]
    for products in (signs, down, across, down[:, 1:] * down[:, :-1]):
        assert abs(products.mean()) < 4 / 512
        assert products.mean(0).std() == pytest.approx(512**-0.5, rel=0.15)
        assert products.mean(1).std() == pytest.approx(512**-0.5, rel=0.15)


def test_attention_drops_weights():
    def attend(x, values):
        return F.scaled_dot_product_attention(x, x, values, dropout_p=0.5)

    weights = run_converted(attend, torch.zeros(1, 16, 2), torch.eye(16)[None])
    assert set(weights.ravel()) == {0, 2 / 16}


def test_recurrent_dropout_acts_between_layers_only():
    model = torch_bridge.convert(nn.GRU(2, 8, num_layers=2, dropout=0.5))
    x = np.ones((3, 2, 2), np.float32)
    (output, first), (_, second) = model(x), model(x)
    np.testing.assert_array_equal(first[0], second[0])
    assert (first[1] != second[1]).any()
    assert (output != 0).all()


def test_integers_beyond_32_bits():
    model = torch_bridge.convert(Call(lambda x: torch.randint(-(2**40), 2**40, x.shape) / 2**40))
    draws = model(np.ones(4000, np.float32))
    assert -1 <= draws.min() < -0.99 < 0.99 < draws.max() <= 1
    assert abs(draws.mean()) < 0.05


def test_the_gradient_of_a_dirichlet_share(x64):
    alpha, beta = np.exp(np.random.default_rng(0).uniform(-2, 7, (2, 50)))
    share = stats.beta.ppf(np.linspace(0.1, 0.9, 50), alpha, beta)
    step, law = alpha * 1e-5, stats.beta
    moved = (law.cdf(share, alpha - step, beta) - law.cdf(share, alpha + step, beta)) / (2 * step)
    expected = moved / law.pdf(share, alpha, beta) / (1 - share)
    found = torch_bridge.function(torch._dirichlet_grad)(share, alpha, alpha + beta)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_dirichlet_sample_has_the_gradient_of_its_mean():
    def first_share(alpha):
        return torch.distributions.Dirichlet(alpha).rsample([4000])[:, 0].mean()

    alpha, sample = np.array([0.5, 2, 0.02], np.float32), torch_bridge.function(first_share)
    found = jax.jit(jax.grad(lambda alpha: sample(alpha, rngs=nnx.Rngs(0))))(alpha)
    expected = (np.eye(3)[0] - alpha[0] / alpha.sum()) / alpha.sum()
    np.testing.assert_allclose(found, expected, atol=0.025)
