"""What Winograd's form costs in digits, and that it is taken only where they may be lost."""

import functools

import jax
import numpy as np
import pytest
import torch

import jaxsync
import torch_bridge
from jaxsync._conv import cpu


@pytest.fixture
def uses(monkeypatch):
    """The passes that were lowered to Winograd's form."""
    passes, form = [], cpu.winograd
    monkeypatch.setattr(cpu, "winograd", lambda p: passes.append(p.unknown) or form(p))
    return passes


def errors(convolve, conv, dtype):
    """Of the output and both gradients, against torch in float64, over the largest value."""
    x = torch.randn(3, 64, 16, 15, dtype=torch.float64).relu().requires_grad_()
    y = torch.nn.functional.conv2d(
        x, w := conv.weight.double(), None, 1, conv.padding, conv.dilation
    )
    cotangent = torch.randn_like(y)
    wanted = [t.detach().numpy() for t in (y, *torch.autograd.grad(y, (x, w), cotangent))]

    @jax.jit
    def passes(x, w, cotangent):
        y, pull_back = jax.vjp(convolve, x, w)
        return y, *pull_back(cotangent)

    found = passes(*(t.detach().numpy().astype(dtype) for t in (x, w, cotangent)))
    return [abs(a - b).max() / abs(b).max() for a, b in zip(found, wanted, strict=True)]


def layer(dilation=1):
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(64, 64, 3, padding=dilation, dilation=dilation, bias=False)
    options = {"window_strides": (1, 1), "padding": "SAME", "rhs_dilation": conv.dilation}
    return functools.partial(jaxsync.conv_general_dilated, **options), conv


@pytest.mark.parametrize("dilation", [1, 2])
def test_float32_keeps_five_digits(dilation, uses):
    assert max(errors(*layer(dilation), np.float32)) < 1e-5
    assert sorted(uses) == ["w", "x", "y"]


def test_float64_stays_exact(uses, x64):
    assert max(errors(*layer(), np.float64)) < 1e-14
    assert not uses


def test_the_highest_precision_is_obeyed(uses):
    convolve, conv = layer()
    assert max(errors(functools.partial(convolve, precision="highest"), conv, np.float32)) < 2e-6
    with jax.default_matmul_precision("highest"):
        assert max(errors(convolve, conv, np.float32)) < 2e-6
    assert not uses


def test_a_converted_model_follows_the_precision_from_call_to_call(uses):
    model, x = torch_bridge.convert(layer()[1]), torch.randn(3, 64, 16, 16)
    fast = model(x)
    assert uses == ["y"]
    with jax.default_matmul_precision("highest"):
        exact = model(x)
    assert uses == ["y"]
    assert 0 < abs(fast - exact).max() < 1e-5 * abs(exact).max()


def test_second_derivatives(uses):
    convolve, conv = layer()
    x, w = torch.randn(3, 64, 16, 16).numpy(), conv.weight.detach().numpy()

    def penalty(w, **options):
        slope = jax.grad(lambda x: jax.nn.tanh(convolve(x, w, **options)).sum())(x)
        return (slope**2).sum()

    exact = jax.jit(jax.grad(functools.partial(penalty, precision="highest")))(w)
    assert abs(jax.jit(jax.grad(penalty))(w) - exact).max() < 1e-5 * abs(exact).max()
    assert set(uses) == {"w", "x", "y"}
