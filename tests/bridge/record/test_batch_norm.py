"""Batch norm in a converted model, on several devices, equals PyTorch's on the whole batch."""

import copy
import threading

import optax
import pytest
import torch
from bridge.bridge_support import (
    Lambda,
    assert_close,
    assert_same_state,
    assert_trains_like_torch,
    in_own_pmap,
    randn,
    randomized,
)
from timm.layers import BatchNormAct2d, StdConv2d
from torch import nn
from torch.nn import functional as F

import jaxsync
from torch_bridge import convert, state_dict

pytestmark = pytest.mark.usefixtures("x64")


def on_three_devices(model):
    return jaxsync.DataParallel(model, device_ids=[0, 1, 2])


def twice(self, x):
    return self.norm(self.norm(x).sin())


def by_operator(self, x):
    norm = self.norm
    statistics = norm.running_mean, norm.running_var
    return torch.batch_norm(x, norm.weight, norm.bias, *statistics, self.training, 0.3, 1e-3, False)


LAYERS = {
    "cumulative": lambda: nn.BatchNorm2d(2, momentum=None),
    "untracked": lambda: nn.BatchNorm2d(2, track_running_stats=False),
    "not affine": lambda: nn.BatchNorm2d(2, affine=False),
    "with activation": lambda: BatchNormAct2d(2, momentum=None),
    "torch's synchronized": lambda: nn.SyncBatchNorm(2),
    "called twice": lambda: Lambda(twice, norm=nn.BatchNorm2d(2, momentum=None)),
    "operator": lambda: Lambda(by_operator, norm=nn.BatchNorm2d(2)),
    "of a kernel": lambda: StdConv2d(2, 2, 3),
    "per instance": lambda: nn.InstanceNorm2d(2, affine=True, track_running_stats=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_two_steps_on_a_padded_batch_then_eval(name):
    net, x = randomized(LAYERS[name]()), randn(5, 2, 3, 3)
    twin = copy.deepcopy(net)
    model = assert_trains_like_torch(net, x, steps=2, wrap=on_three_devices, reference=twin)
    assert_close(model.eval()(x), twin.eval()(x))


def test_one_row_on_each_device_works_and_one_in_all_raises():
    net = randomized(nn.Sequential(nn.BatchNorm1d(3)))
    model = convert(net)
    with pytest.raises(ValueError, match="more than 1 value per channel when training `0`"):
        model(randn(1, 3))
    assert_close(in_own_pmap(model, randn(2, 3)), net(randn(2, 3)))
    assert_same_state(model, net)


def test_axis_names():
    net, x = randomized(nn.BatchNorm1d(3)), randn(6, 3)
    assert_close(in_own_pmap(convert(net, axis_name="data"), x, axis_name="data"), net(x))
    assert_close(in_own_pmap(convert(net, axis_name=None), x), torch.cat([net(x[:3]), net(x[3:])]))
    model = convert(net)
    model(x[:3])  # a program compiled outside any map must not be reused inside one
    with pytest.raises(ValueError, match="binds only 'data'"):
        in_own_pmap(model, x, axis_name="data")


def test_a_frozen_layer_stays_frozen_under_weight_decay_and_after_evaluate():
    net = randomized(nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3), nn.BatchNorm1d(3)))
    net[0].eval().requires_grad_(False)
    optimizer = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1))
    trainer = jaxsync.Trainer(net, optimizer, lambda model, x: model(x)[:, 0] ** 3, devices=[0, 1])
    reference = torch.optim.SGD(net.parameters(), lr=0.1, weight_decay=0.1)
    for seed in range(2):
        x = randn(5, 3, seed=seed)
        trainer.step(x)
        trainer.evaluate([x])
        reference.zero_grad()
        (net(x)[:, 0] ** 3).mean().backward()
        reference.step()
    assert_same_state(trainer.model, net)


class Master:
    def __init__(self, callback):
        self.callback, self.lock = callback, threading.Lock()

    def run_master(self, message):
        raise AssertionError("The pipes were entered.")


class ThreadedBatchNorm2d(nn.modules.batchnorm._BatchNorm):
    """Has the outline of the layer that segmentation repositories carry their own copies of."""

    def __init__(self, features):
        super().__init__(features)
        self._sync_master = Master(self._data_parallel_master)
        self._is_parallel, self._parallel_id, self._slave_pipe = False, None, None
        self.register_buffer("_running_iter", torch.ones(1))

    def forward(self, x):
        if self._is_parallel and self.training:
            return self._sync_master.run_master(x)
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, self.training, self.momentum)

    def __data_parallel_replicate__(self, ctx, copy_id):
        raise AssertionError("The hook was called.")

    def _data_parallel_master(self, messages):
        raise AssertionError("The pipes were entered.")


def test_a_thread_based_layer_trains_as_synchronized_batch_norm():
    def build():
        return randomized(nn.Sequential(nn.Conv2d(2, 3, 1), ThreadedBatchNorm2d(3)))

    net = build()
    net[1]._is_parallel = True
    with pytest.raises(TypeError, match="lock"):
        copy.deepcopy(net)
    model = assert_trains_like_torch(
        net,
        randn(5, 2, 3, 3),
        steps=2,
        wrap=lambda model: jaxsync.DataParallelWithCallback(model, device_ids=[0, 1]),
        reference=build(),
    )
    net.load_state_dict(state_dict(copy.deepcopy(model)), strict=True)
    assert net[1]._is_parallel
