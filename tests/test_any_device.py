"""Exactness on whatever devices there are. `make gpu` runs this with JAX and torch on the GPUs."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jaxsync
import torch_bridge
from torch_bridge.nn import DataParallel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4}


@pytest.fixture(params=TOLERANCES, ids=str)
def dtype(request):
    with (
        jax.enable_x64(request.param == torch.float64),
        jax.default_matmul_precision("highest"),
    ):
        yield request.param


def net_and_batches(dtype):
    """On the CPU, where torch is the reference. The last batch is short."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 48, 3), nn.BatchNorm2d(48), nn.SiLU(), nn.Conv2d(48, 48, 3, 2)
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(192, 5)).to(dtype)
    return net, [(torch.randn(n, 3, 7, 7, dtype=dtype), torch.arange(n) % 5) for n in (11, 11, 9)]


def on_device(batches):
    return [(x.to(DEVICE), labels.to(DEVICE)) for x, labels in batches]


def loss_of(model, batch):
    """Rows meet in batch norm and in the loss."""
    logits = model(batch[0])
    return F.cross_entropy(logits, batch[1]) + (logits @ logits.T).logsumexp(1).mean()


def sgd(net):
    return torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)


def trained(model, batches):
    optimizer = sgd(model)
    for batch in batches:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    return model


def assert_same(state, net, dtype):
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(
        state, net.state_dict(), rtol=tolerance, atol=tolerance, check_device=False
    )


def test_the_trainer_equals_pytorch_across_a_checkpoint(dtype, tmp_path):
    net, batches = net_and_batches(dtype)
    first, *others = on_device(batches)
    loss_fn = torch_bridge.function(loss_of)
    copies = (copy.deepcopy(net) for _ in range(2))
    trainer, resumed = (jaxsync.Trainer(own, sgd(own), loss_fn) for own in copies)
    trainer.step(first)
    trainer.save(tmp_path)
    resumed.restore(tmp_path)
    for batch in others:
        resumed.step(batch)
    assert_same(torch_bridge.state_dict(resumed.model), trained(net, batches), dtype)


def test_the_wrapper_equals_pytorch(dtype):
    net, batches = net_and_batches(dtype)
    model = trained(DataParallel(copy.deepcopy(net).to(DEVICE)), on_device(batches))
    assert "ran in torch" not in str(model.explain())
    assert_same(model.module.state_dict(), trained(net, batches), dtype)


def test_verify_accepts_a_right_conversion_at_the_default_precision():
    net, batches = net_and_batches(torch.float32)
    report = torch_bridge.verify(net, batches[0][0])
    assert report.ok, report


def test_attention_in_bfloat16_is_near_float64():
    """These shapes are among those that cuDNN takes."""
    torch.manual_seed(0)
    q, k, v, cotangent = torch.randn(4, 2, 4, 128, 64).bfloat16().double()
    wanted, pull_back = torch.func.vjp(attention, q, k, v)
    q, k, v, narrow = (jnp.asarray(x.numpy(), jnp.bfloat16) for x in (q, k, v, cotangent))
    found, ours = jax.vjp(torch_bridge.function(attention), q, k, v)
    for a, b in zip((found, *ours(narrow)), (wanted, *pull_back(cotangent)), strict=True):
        assert abs(np.asarray(a, float) - b.numpy()).max() < 0.02 * b.abs().max()


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)
