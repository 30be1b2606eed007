"""Attention in half precision runs in cuDNN's fused kernel, on each GPU's own rows."""

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
import torch.nn.functional as F
from flax import nnx
from gpu.stand_in.counters import IS_STAND_IN, counting
from gpu.support import GPUS, assert_alike, assert_in_jax, needs_counters
from torch import nn

import jaxsync
import torch_bridge
from torch_bridge.nn import DataParallel
from torch_bridge.ops import attention

ROWS, HEADS, WIDTH = 4 * GPUS, 2, 64


class Attention(nn.Module):
    def __init__(self, length, dropout, masking):
        super().__init__()
        self.project = nn.Linear(8, 3 * HEADS * WIDTH)
        self.bias = nn.Parameter(torch.randn(HEADS, length, length)) if masking == "bias" else None
        self.dropout, self.masking = dropout, masking

    def forward(self, x):
        q, k, v = self.project(x).unflatten(-1, (3, HEADS, WIDTH)).permute(2, 0, 3, 1, 4)
        mask = (x[..., 0] > -1)[:, None, None] if self.masking == "padding" else self.bias
        result = F.scaled_dot_product_attention(
            q, k, v, mask, self.dropout, self.masking == "causal"
        )
        return result.float().square().mean((1, 2, 3))


@pytest.fixture
def programs(monkeypatch):
    """The optimized text of each program that is compiled ahead of time."""
    texts, compile = [], jax.stages.Lowered.compile

    def noted(lowered, *args, **kwargs):
        texts.append((compiled := compile(lowered, *args, **kwargs)).as_text())
        return compiled

    monkeypatch.setattr(jax.stages.Lowered, "compile", noted)
    return texts


def assert_fused_on_own_rows(text, passes):
    kernels = [line for line in text.splitlines() if 'custom_call_target="__cudnn$fmha' in line]
    assert {"backward" if "Backward" in line else "forward" for line in kernels} >= set(passes)
    assert all(f"16[{ROWS // GPUS}," in line.partition("custom-call(")[0] for line in kernels)
    assert "all-gather" not in text


CASES = [(64, 0.0, "causal"), (63, 0.0, "bias"), (63, 0.1, "padding"), (512, 0.1, "none")]


@pytest.mark.parametrize(("length", "dropout", "masking"), CASES)
def test_in_the_wrapper(programs, length, dropout, masking):
    model = DataParallel(Attention(length, dropout, masking).cuda())
    with torch.autocast("cuda"):
        losses = model(torch.randn(ROWS, length, 8).cuda())
    assert_fused_on_own_rows(programs[0], ["forward"])
    losses.sum().backward()
    assert_fused_on_own_rows(programs[-1], ["backward"])
    assert_in_jax(model)
    assert all(p.grad is not None for p in model.parameters())


@pytest.mark.parametrize(("length", "dropout", "masking"), CASES[1:3])
def test_in_the_trainer(programs, length, dropout, masking):
    net = Attention(length, dropout, masking)
    trainer = jaxsync.Trainer(
        net, optax.sgd(0.1), lambda m, x: m(x), compute_dtype=jnp.bfloat16, shard_optimizer=False
    )
    trainer.step(torch.randn(ROWS, length, 8).cuda())
    assert_fused_on_own_rows(programs[-1], ["forward", "backward"])


@needs_counters
def test_no_dropout_mask_crosses_between_gpus():
    model, x = DataParallel(Attention(512, 0.1, "none").cuda()), torch.ones(ROWS, 512, 8).cuda()
    with counting() as counts, torch.autocast("cuda"):
        model(x)
    assert counts["peer_bytes"] < 512 * 512


@pytest.mark.parametrize(("length", "dropout", "masking"), CASES)
def test_the_kernel_gives_what_the_portable_form_gives(monkeypatch, length, dropout, masking):
    net, x, results = Attention(length, dropout, masking), torch.randn(ROWS, length, 8).numpy(), []
    for has_kernel in (True, False):
        monkeypatch.setattr(attention, "has_fused_kernel", lambda answer=has_kernel: answer)
        with torch_bridge.autocast(jnp.bfloat16), torch.cuda.device(0):
            of_input = nnx.value_and_grad(lambda model, x: model(x).sum(), argnums=1)
            found = of_input(torch_bridge.convert(net), jnp.asarray(x))
            results.append([torch.tensor(each.tolist()) for each in found])
    scale = 0 if IS_STAND_IN else results[1][1].abs().max().item()
    assert_alike(*results, rtol=0.03, atol=0.03 * scale)
