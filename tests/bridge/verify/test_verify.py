"""`verify` passes what is right, and points at what is not."""

import copy

import jax
import pytest
import torch
from bridge.bridge_support import Lambda, randn
from torch import nn

from torch_bridge import CaptureError, register_op, verify

X = randn(6, 3, dtype=torch.float32)


def doubling_op(name):
    op = torch.library.custom_op(
        f"verify::{name}", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(torch.empty_like)
    op.register_autograd(lambda ctx, gradient: gradient * 2)
    return op


def test_a_right_conversion_passes_and_changes_nothing():
    def forward(self, x, *, scale):
        hidden = self.body(x)
        noise = torch.randn_like(hidden) * torch.empty(len(x), 1).bernoulli_(0.7)
        return {"y": hidden * scale + noise, "best": hidden.argmax(1)}

    body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(True), nn.Dropout())
    net = Lambda(forward, body=body)
    before, generator = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    report = verify(net, X.numpy(), scale=2)
    assert report.ok, report
    assert (len(report.outputs), len(report.gradients), len(report.buffers)) == (2, 5, 3)
    assert "agrees with PyTorch" in str(report)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize(
    ("name", "lowering", "outputs_agree"),
    [
        ("value", lambda x: x * 2.002, False),
        ("gradient", lambda x: x + jax.lax.stop_gradient(x), True),
        ("nan", lambda x: x * float("nan"), False),
    ],
)
def test_the_first_wrong_layer_is_named(name, lowering, outputs_agree):
    op = doubling_op(name)
    register_op(f"verify.{name}")(lowering)
    wrong = nn.Sequential(nn.Tanh(), Lambda(lambda _, x: op(x)))
    report = verify(nn.Sequential(nn.Linear(3, 3), wrong, copy.deepcopy(wrong)), X)
    assert not report.ok
    assert report.outputs[0].ok == outputs_agree
    assert "The first layer that differs is `1.1` (Lambda)." in str(report)


def test_a_module_that_cannot_run_gives_a_report_too():
    report = verify(Lambda(lambda _, x: x * x.sum().item()), X)
    assert not report
    assert isinstance(report.error, CaptureError)
    assert "test_verify.py" in str(report)
    assert not torch.overrides.has_torch_function((X,)), "a mode was left switched on"


def test_an_array_that_rounding_decides_is_not_counted_as_agreeing():
    class Cancelling(nn.Module):
        def forward(self, x):
            return x + 1e8 - 1e8

    report = verify(Cancelling(), torch.full((3,), 0.5))
    assert report.outputs[0].is_undecided
    assert "Not judged: 1, such as `output`" in repr(report)
