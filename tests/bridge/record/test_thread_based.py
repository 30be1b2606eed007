"""Edited copies of the thread-based batch norm take the branch that they were trained with."""

import collections
import threading
import warnings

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
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel._functions import Broadcast, ReduceAddCoalesced

import jaxsync
from torch_bridge import convert, verify

pytestmark = pytest.mark.usefixtures("x64")
Sums = collections.namedtuple("Sums", "total squares count")


class Master:
    def __init__(self, callback):
        self.callback, self.lock = callback, threading.Lock()


class Original(nn.modules.batchnorm._BatchNorm):
    def __init__(self, features):
        super().__init__(features)
        self._sync_master = Master(self._data_parallel_master)
        self._is_parallel, self._parallel_id, self._slave_pipe = False, None, None

    def forward(self, x, gain=None):
        if not (self._is_parallel and self.training):
            statistics = self.running_mean, self.running_var
            y = F.batch_norm(x, *statistics, self.weight, self.bias, self.training, 0.1, self.eps)
            return y if gain is None else y + gain
        sums = Sums(x.sum(0).sum(-1), (x**2).sum(0).sum(-1), x.size(0) * x.size(2))
        mean, scale = self._sync_master.run_master(sums)
        y = (x - mean[:, None]) * (scale * self.weight)[:, None] + self.bias[:, None]
        return y if gain is None else y * gain

    def _data_parallel_master(self, messages):
        devices = [sums.total.get_device() for _, sums in messages]
        parts = [part for _, sums in messages for part in sums[:2]]
        total, squares = ReduceAddCoalesced.apply(devices[0], 2, *parts)
        moments = self.moments(total, squares, sum(sums.count for _, sums in messages))
        copies = Broadcast.apply(devices, *moments)
        return [(key, copies[2 * i : 2 * i + 2]) for i, (key, _) in enumerate(messages)]

    def moments(self, total, squares, count):
        assert count > 1
        mean = total / count
        spread = squares - total * mean
        self.track(mean.data, spread.data / (count - 1))
        return mean, (spread / count).clamp(self.eps) ** -0.5

    def track(self, mean, var):
        self.running_mean = 0.9 * self.running_mean + 0.1 * mean
        self.running_var = 0.9 * self.running_var + 0.1 * var


class BiasCorrected(Original):
    def __init__(self, features):
        super().__init__(features)
        self.register_buffer("total_weight", torch.ones(1))

    def track(self, mean, var):
        self.total_weight = 0.9 * self.total_weight + 1
        self.running_mean = self.running_mean + (mean - self.running_mean) / self.total_weight
        self.running_var = self.running_var + (var - self.running_var) / self.total_weight


def two_layers(kind, has_gain):
    def forward(self, x):
        return self.b(self.a(x).sin(), gain=x[..., :1] if has_gain else None)

    return randomized(Lambda(forward, a=kind(3), b=kind(3)))


def on_several_devices(net):
    """The whole batch, on the branch that several devices take."""
    for layer in (net.a, net.b):
        layer._is_parallel = True
        layer._sync_master.run_master = lambda sums, layer=layer: layer.moments(*sums)
    return net


@pytest.mark.parametrize(("kind", "has_gain"), [(BiasCorrected, False), (Original, True)])
def test_an_edited_layer_takes_its_multi_device_branch(kind, has_gain):
    reference, x = two_layers(kind, has_gain), randn(5, 3, 2)
    on_several_devices(reference)
    reference.a._is_parallel = kind is BiasCorrected
    with pytest.warns(UserWarning, match=f"{kind.__name__}.*multi-device branch is used") as told:
        model = assert_trains_like_torch(
            two_layers(kind, has_gain),
            x,
            steps=2,
            wrap=lambda model: jaxsync.DataParallelWithCallback(model, [0, 1]),
            reference=reference,
        )
        model.module(x[:3])
    assert sum("multi-device branch" in str(warning.message) for warning in told) == 1
    with warnings.catch_warnings(action="ignore"):
        assert verify(two_layers(kind, has_gain), x).ok


def test_the_original_is_plain_batch_norm():
    net, reference = two_layers(Original, False), two_layers(Original, False)
    assert_trains_like_torch(net, randn(5, 3, 2), reference=reference)


def test_a_branch_that_cannot_run_is_reported():
    class Unusual(Original):
        def moments(self, *sums):
            raise OSError("no pipe")

    with pytest.warns(UserWarning, match="cannot run here.*no pipe"):
        convert(Unusual(3).double())(randn(5, 3, 2))


def test_an_edited_layer_is_synchronized_in_a_pmap_of_ones_own():
    model, x = convert(two_layers(BiasCorrected, True)), randn(6, 3, 2)
    reference = on_several_devices(two_layers(BiasCorrected, True))
    with pytest.warns(UserWarning, match="multi-device branch"):
        assert_close(in_own_pmap(model, x, devices=3), reference(x))
    assert_same_state(model, reference)
