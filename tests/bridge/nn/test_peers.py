"""Devices with batches of their own, against torch with each batch norm on all their values."""

import copy

import pytest
import torch
from bridge.bridge_support import Lambda, randn, randomized
from bridge.nn.pooled import Residual, side_by_side
from bridge.nn.wrapper_support import assert_alike, in_jax, weighted_sum
from bridge.record.test_thread_based import BiasCorrected, on_several_devices, two_layers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch_bridge.nn import DataParallel

IMAGES = randn(2, 2, 3, 4), 2 + randn(1, 2, 5, 2, seed=1)


class Scattered(DataParallel):
    def scatter(self, inputs, kwargs, device_ids):
        return [(batch,) for batch in inputs[0]], [kwargs] * len(inputs[0])

    def gather(self, outputs, output_device):
        return outputs


def assert_like_pooled(net, batches=IMAGES, loss=lambda outputs, inputs: weighted_sum(outputs)):
    model, seen = Scattered(copy.deepcopy(randomized(net)), range(min(len(batches), 8))), []
    for one in (model, net):
        inputs = [x.clone().requires_grad_() for x in batches]
        by_peer = {i: (x,) for i, x in enumerate(inputs)}
        outputs = one(inputs) if one is model else list(side_by_side(net, by_peer).values())
        loss(outputs, inputs).backward()
        seen.append([outputs, [x.grad for x in (*inputs, *one.parameters())], list(one.buffers())])
    assert_alike(*seen)
    return model


def test_different_image_sizes_run_in_jax_each_on_its_device():
    model = assert_like_pooled(Residual())
    assert "All of Residual ran in JAX, on 2 devices" in model.explain()
    assert sorted(x.transfers.devices[0].id for x in model._router.last_use) == [0, 1]


@pytest.mark.sweep
def test_more_peers_than_merge_in_one_round():
    batches = [i + randn(1 + i % 2, 2, seed=i) for i in range(9)]
    assert in_jax(assert_like_pooled(nn.BatchNorm1d(2), batches)) == ["(top)"]


def penalty_of_the_first(outputs, inputs):
    slopes = torch.autograd.grad(outputs[0].sin().sum(), inputs, create_graph=True)
    return slopes[1].square().sum() + weighted_sum(outputs[0])


def test_one_devices_loss_reaches_the_others_to_any_order():
    assert in_jax(assert_like_pooled(nn.BatchNorm2d(2), loss=penalty_of_the_first)) == ["(top)"]


def test_if_one_device_needs_torch_all_take_that_way(falls_back):
    falls_back("depends on the values", "another rank or device")

    def forward(self, x):
        return self.norm(x + 0 * x.sum().item() if len(x) == 1 else x)

    assert in_jax(assert_like_pooled(Lambda(forward, norm=nn.BatchNorm2d(2)))) == ["norm"]


class InTorch(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x + 0 * x.sum().item())


def test_layers_in_torch_with_any_shapes(falls_back):
    falls_back("depends on the values")

    @given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 3)), min_size=1, max_size=3))
    def check(sizes):
        batches = [1e3 + randn(n, 2, m, seed=i) for i, (n, m) in enumerate([(2, 1), *sizes])]
        assert_like_pooled(InTorch(2, momentum=None), batches)

    check()


def test_an_edited_copy_of_the_layer_counts_the_values_of_all():
    parts = [randn(2, 3, 3), randn(1, 3, 4, seed=1)]
    theirs = on_several_devices(two_layers(BiasCorrected, False))
    model = Scattered(two_layers(BiasCorrected, False), [0, 1])
    with pytest.warns(UserWarning, match="multi-device branch"):
        outputs = model(parts)

    def in_one_row(tensors):
        return torch.cat([x.transpose(0, 1).flatten(1) for x in tensors], 1)[None]

    assert_alike(in_one_row(outputs), theirs(in_one_row(parts)))
    assert_alike(list(model.buffers()), list(theirs.buffers()))
    assert in_jax(model) == ["(top)"]


def test_a_recomputed_batch_norm_never_gets_one_devices_statistics(falls_back):
    falls_back("checkpoint")
    net = Lambda(
        lambda self, x: checkpoint(self.norm, x, use_reentrant=True), norm=nn.BatchNorm2d(2)
    )
    outputs = Scattered(randomized(net), [0, 1])([x.clone().requires_grad_() for x in IMAGES])
    with pytest.raises(RuntimeError, match="without the other devices"):
        weighted_sum(outputs).backward()
