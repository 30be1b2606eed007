"""With JAX's 64-bit types off, torch code still computes in int64 where torch does."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
from bridge.bridge_support import Lambda, assert_close, assert_same_state
from bridge.op_harness import assert_like_torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import jaxsync
from torch_bridge import convert, function

IDS = torch.tensor([[70000, 69999], [-50001, 2**31 - 1], [3, 65537], [46341, 46341], [1, 99991]])
PRIMES = torch.tensor([2654435761, 2**61 - 1])


def written(x):
    y = x.clone()
    y[:, 0] *= x[:, 1]
    y[1] = 2**40 + 1
    return y


#: Each goes beyond 32 bits.
LARGE = {
    "product": lambda x: x[:, 0] * x[:, 1],
    "increment": lambda x: x + 1,
    "scalar": lambda x: x * 2654435761 - 2**35,
    "constant": lambda x: (x * PRIMES) ^ x,
    "power": lambda x: x**3 + 2 ** (x % 60),
    "shift": lambda x: (x << 29) >> 3,
    "quotient": lambda x: x * x // 7,
    "sum": lambda x: x.sum(0) + x.abs().cumsum(0) + x.prod(1, keepdim=True),
    "matmul": lambda x: x @ x.T,
    "from float": lambda x: ((x % 4096).float() * 2**30).long(),
    "filled": lambda x: torch.full_like(x, 2**40) + x.masked_fill(x > 3, -(2**33)),
    "range": lambda x: x + torch.arange(0, 2**32 + 1, 2**32),
    "moved": lambda x: torch.cat([x * x, x]).T.reshape(-1).flip(0)[torch.tensor([19, 9, 12])],
    "chosen": lambda x: torch.where(x * x > 2**32, x * x, x).clamp(max=2**45).amax(0),
    "ordered": lambda x: sum((x * x).sort(0)) + sum((x * x).max(0)) + (x * x).argmin(),
    "ranked": lambda x: sum(
        sum(pick((-x * x).abs().T)).flatten()
        for pick in (lambda y: y.topk(1), lambda y: y.kthvalue(2), lambda y: y.mode())
    ),
    "pooled": lambda x: sum(F.max_pool2d((x * x)[None], 2, return_indices=True)),
    "selected": lambda x: (x * x)[x > 46340].min() + (x * x)[x > 0].sum(),
    "written": written,
    "scattered": lambda x: (x * 0).index_add(0, x[:, 1] % 2, x * 2**20),
    "bits": lambda x: (x * x).view(torch.int32).long(),
}


def test_every_kind_of_operator():
    functions = {name: lambda x, f=f: f(x) % 1000003 for name, f in LARGE.items()}
    functions |= {"to float": lambda x: (x * x) / 2**31 + (x * x).float().log()}
    functions |= {"to int32": lambda x: (x * x).int(), "compared": lambda x: x * x == 4900000000}
    assert_like_torch(functions, IDS)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_they_are_lowered_for_accelerators_without_losing_bits(platform):
    model = convert(Lambda(lambda _, x: [f(x) % 1000003 for f in LARGE.values()]))
    text = jax.export.export(jax.jit(lambda x: model(x)), platforms=[platform])(jnp.asarray(IDS))
    assert "xi64>" in text.mlir_module()  # JAX warns wherever it would cut them


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, hashes):
        ctx.save_for_backward(hashes)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0] % 5)[:, None], None


class Hashed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(1009, 2)
        self.register_buffer("primes", PRIMES.clone())

    def forward(self, ids, salt):
        hashes = checkpoint(lambda x: x[:, 0] * x[:, 1] + salt, ids, use_reentrant=False)
        mixed = (ids * self.primes).sum(1) + hashes.sum() + hashes.max() + hashes.roll(1)
        rows = self.table(hashes % 1009) + self.table.weight[mixed % 1009]
        return Scaled.apply(rows, hashes) * (hashes / 2**40).tanh()[:, None]


@settings(max_examples=2)
@given(st.integers(2, 4), st.integers(1, 2))
def test_a_hashed_table_trains_as_in_torch(devices, micro_batches):
    net, options = Hashed(), {"salt": 0}

    def loss_fn(model, ids):
        return model(ids, options["salt"]).square().mean()

    trainer = jaxsync.Trainer(
        net, optax.sgd(0.1), function(loss_fn), devices=range(devices), micro_batches=micro_batches
    )
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for step, ids in enumerate([IDS, IDS, IDS[:3]]):
        options["salt"] = (step + 1) * 2**41 + 1
        optimizer.zero_grad()
        (loss := loss_fn(net, ids)).backward()
        optimizer.step()
        assert_close(trainer.step(ids).loss, loss, tolerance=1e-5)
    assert_same_state(trainer.model, net, 1e-5)


def test_what_cannot_leave_in_32_bits_raises():
    with pytest.raises(OverflowError, match=r"(?s)4900000000.*jax_enable_x64"):
        function(lambda x: x * x)(IDS[:1])
    with pytest.raises(OverflowError, match=r"args\[0\]"):
        convert(nn.Identity())(PRIMES)

    model = convert(Lambda(lambda self, x: self.seen.add_(2**30) * 0, {"seen": torch.tensor(1)}))
    model(IDS)
    with pytest.raises(OverflowError, match="2147483649"):
        model(IDS)
    assert model.seen[...] == 2**30 + 1


def test_a_model_without_integer_arithmetic_has_no_int64():
    layers = nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.MaxPool1d(2, return_indices=True)
    model = convert(nn.Sequential(*layers))
    text = str(jax.make_jaxpr(lambda model, x: model(x))(model, np.ones((2, 2, 4), np.float32)))
    assert "i64" not in text
