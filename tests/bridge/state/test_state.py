"""Tied weights, buffers, hooks and attributes carry their state as in torch."""

import pytest
import torch
from bridge.bridge_support import (
    Lambda,
    assert_close,
    assert_trains_like_torch,
    randn,
    randomized,
)
from torch import nn
from torch.nn.utils import parametrizations

import jaxsync
import torch_bridge

pytestmark = pytest.mark.usefixtures("x64")


def test_tied_weights_are_one_variable_with_the_summed_gradient():
    ids = torch.tensor([[1, 2, 2], [0, 4, 1]])
    net = Lambda(
        lambda self, x: self.head(self.embed(ids) + self.shift + x),
        embed=nn.Embedding(5, 4),
        head=nn.Linear(4, 5, bias=False),
    )
    net.head.weight = net.embed.weight
    net.register_buffer("shift", randn(4), persistent=False)
    model = assert_trains_like_torch(randomized(net), randn(2, 3, 4))
    assert model.head.weight is model.embed.weight
    assert list(torch_bridge.state_dict(model)) == ["embed.weight", "head.weight"]


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
@pytest.mark.parametrize(
    "norm",
    [
        nn.utils.spectral_norm,
        nn.utils.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.weight_norm,
    ],
)
def test_weight_reparametrizations_carry_their_state(norm):
    net, twin = (randomized(nn.Sequential(norm(nn.Linear(4, 3)), nn.ReLU(True))) for _ in "ab")
    model = assert_trains_like_torch(net, randn(5, 4), steps=2, reference=twin)
    assert_close(model.eval()(randn(2, 4)), twin.eval()(randn(2, 4)))
    net.load_state_dict(torch_bridge.state_dict(model))


def test_buffers_changed_in_place_or_assigned():
    def forward(self, x):
        self.calls += 1
        self.total = self.total + x.detach().sum(0)
        self.recent[self.calls % 2] = x[0, 0].detach()
        return x * self.calls + self.total + self.recent.sum()

    buffers = {"calls": torch.tensor(0), "total": randn(4), "recent": randn(2)}
    model = assert_trains_like_torch(Lambda(forward, buffers), randn(5, 4), steps=3)
    assert model.calls[...] == 3


def test_forward_hooks_run():
    net = randomized(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)))
    net[0].register_forward_pre_hook(lambda module, args: (args[0] * 2,))
    net[1].register_forward_hook(lambda module, args, y: y + module.bias**2)
    assert_trains_like_torch(net, randn(5, 4))


def test_closures_refer_to_the_converted_layers():
    def build():
        layer = nn.BatchNorm1d(4)
        return randomized(Lambda(lambda self, x: layer(x), layer=layer))

    net = build()
    assert_trains_like_torch(net, randn(5, 4), reference=build())
    assert net.layer.num_batches_tracked == 0


def test_a_cache_of_derived_tensors_never_goes_stale():
    def forward(self, x):
        if self.length != len(x):
            self.length, self.table = len(x), torch.arange(len(x))[:, None] * self.gain
        return x + self.table

    net = Lambda(forward, length=0, table=None, gain=nn.Parameter(randn(4)))
    model = torch_bridge.convert(net)
    for rows in (3, 3, 5, 3):
        model.gain[...] += 1
        expected = randn(rows, 4) + torch.arange(rows)[:, None] * torch.tensor(
            model.gain[...].tolist(), dtype=torch.float64
        )
        assert_close(model(randn(rows, 4)), expected)


def test_plain_values_assigned_in_forward_reach_the_module():
    def forward(self, x):
        self.width = x.size(1)
        return x / self.width

    model = torch_bridge.convert(Lambda(forward))
    assert_close(model(randn(2, 4)), randn(2, 4) / 4)
    assert model.width == 4
    jaxsync.DataParallel(model, device_ids=[0, 1])(randn(3, 5))
    assert model.width == 5
