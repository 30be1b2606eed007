"""What an accelerator would run, read from programs that are lowered for one."""

import contextlib
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from bridge.bridge_support import Lambda, assert_close, assert_trains_like_torch, randn, randomized
from bridge.op_harness import assert_like_torch
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import jaxsync
from torch_bridge import autocast, convert, state_dict, verify
from torch_bridge._base import jax_dtype
from torch_bridge.ops import attention

each_platform = pytest.mark.parametrize("platform", ["cuda", "tpu"])
sdpa = F.scaled_dot_product_attention


def lowered(function, *args, platform="cuda"):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def loss_of(net):
    graphdef, params, rest = nnx.split(convert(net), nnx.Param, ...)

    def loss(params, x):
        return nnx.merge(graphdef, params, rest, copy=True)(x).astype(np.float32).sum()

    return loss, params


def residuals(net, x):
    loss, params = loss_of(net)
    return jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(loss, *args)[1], params, x))


def encoder(dropout):
    return nn.TransformerEncoderLayer(16, 2, 8, dropout, batch_first=True)


@each_platform
@pytest.mark.parametrize(
    ("net", "shape"),
    [
        (nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)), (2, 4)),
        (nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3)), (2, 3, 6, 6)),
        (Lambda(lambda _, x: torch.einsum("bij,bkj->bik", x, x).baddbmm(x, x.mT)), (2, 3, 4)),
        (Lambda(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(4, 4)), (2, 3, 4)),
        (encoder(0.0), (2, 6, 16)),
        (encoder(0.1), (2, 6, 16)),
    ],
)
def test_both_passes_multiply_in_bfloat16(platform, net, shape):
    loss, params = loss_of(net)
    with autocast(jnp.bfloat16, policy="cuda"):
        text = lowered(jax.grad(loss, (0, 1)), params, jnp.ones(shape), platform=platform)
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).* : \((.*)\) ->", text)
    assert len(products) >= 4
    assert [operands for operands in products if "f32" in operands] == []


AUTOCAST_CASES = [
    *(torch.exp, torch.sum, torch.relu, torch.tanh, torch.rsqrt, torch.mean, F.gelu, F.softplus),
    *(F.normalize, torch.linalg.norm, torch.square),
    lambda x: x.softmax(1),
    lambda x: x.softmax(1, dtype=torch.bfloat16),
    lambda x: x.cumsum(1) ** 2,
    lambda x: x.float() @ x.mT,
    lambda x: F.layer_norm(x, [4]),
    lambda x: F.group_norm(x, 1),
    lambda x: F.mse_loss(x, x),
    lambda x: F.cross_entropy(x, x.argmax(1)),
    lambda x: F.interpolate(x[None], scale_factor=2),
    lambda x: torch.addcmul(x, x.float(), x),
    lambda x: torch.atan2(x, x),
    lambda x: torch.tensordot(x, x),
    lambda x: torch.inner(x.float(), x.float()),
    lambda x: F.conv1d(x.float(), x[..., None]),
]


def test_cudas_policy_is_torchs():
    def forward(self, x):
        return [case(x) for case in AUTOCAST_CASES]

    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    try:
        with FakeTensorMode():
            expected = forward(None, torch.empty(4, 4, dtype=torch.bfloat16, device="cuda"))
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", torch.float16)
    with autocast(jnp.bfloat16, policy="cuda"):
        found = jax.eval_shape(convert(Lambda(forward)), jnp.ones((4, 4), jnp.bfloat16))
    assert [x.dtype for x in found] == [jax_dtype(x.dtype) for x in expected]


def test_the_policy_follows_the_platform(monkeypatch):
    model, x = convert(nn.Softmax(0)), jnp.ones(2, jnp.bfloat16)
    with autocast(jnp.bfloat16):
        assert model(x).dtype == jnp.bfloat16
        monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
        assert model(x).dtype == jnp.float32


class Square(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(ctx, x):
        return x @ x


@pytest.mark.parametrize("policy", ["cpu", "cuda"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_float32_guards_hold_for_either_device_type(policy, device):
    def forward(self, x):
        is_on = torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if is_on else contextlib.nullcontext():
            guarded = x @ x
        with torch.autocast(device, torch.bfloat16):
            asked = x @ x
        return guarded, Square.apply(x @ x), asked, x @ x

    with autocast(jnp.bfloat16, policy=policy):
        found = convert(Lambda(forward))(jnp.ones((2, 2)))
    assert [x.dtype for x in found] == [jnp.float32, jnp.float32, jnp.bfloat16, jnp.bfloat16]
    assert not torch.is_autocast_enabled("cpu") and not torch.is_autocast_enabled("cuda")


@each_platform
def test_distances_are_taken_in_full_precision(platform):
    loss, params = loss_of(Lambda(lambda _, x: torch.cdist(x, x + 1)))
    text = lowered(jax.grad(loss, 1), params, jnp.ones((30, 4)), platform=platform)
    assert text.count("dot_general") == text.count("[HIGHEST, HIGHEST]") > 0


@pytest.fixture
def torch_precision():
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = True


def precisions(model, shape, platform):
    graphdef, state = nnx.split(model)
    gradient = jax.grad(lambda x: (nnx.merge(graphdef, state, copy=True)(x) ** 2).sum())
    lines = lowered(gradient, jnp.ones(shape), platform=platform).splitlines()
    products = [line for line in lines if re.search(r"stablehlo\.(dot_general|convolution)", line)]
    return {(re.findall(r"HIGH\w*", line) or ["DEFAULT"])[0] for line in products}


@each_platform
def test_products_follow_torchs_precision_settings(torch_precision, platform):
    dense = convert(encoder(0.0))
    for setting, precision in [("highest", "HIGHEST"), ("high", "HIGH"), ("medium", "DEFAULT")]:
        torch.set_float32_matmul_precision(setting)
        assert precisions(dense, (2, 6, 16), platform) == {precision}
    with jax.default_matmul_precision("highest"):
        assert precisions(dense, (2, 6, 16), platform) == {"HIGHEST"}


@each_platform
@pytest.mark.parametrize(
    "net", [nn.Conv1d(3, 2, 2), Lambda(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(4, 4))]
)
def test_convolutions_and_recurrent_layers_follow_cudnns(torch_precision, platform, net):
    model = convert(net)
    assert precisions(model, (2, 3, 4), platform) == {"HIGH"}
    torch.backends.cudnn.allow_tf32 = False
    assert precisions(model, (2, 3, 4), platform) == {"HIGHEST"}


def test_a_precision_that_forward_sets_holds_where_it_does(torch_precision):
    def forward(self, x):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = self.conv(x)
        return exact * self.conv(x)

    model = convert(Lambda(forward, conv=nn.Conv1d(3, 2, 2)))
    assert precisions(model, (2, 3, 4), "cuda") == {"HIGH", "HIGHEST"}


def test_a_trainer_follows_a_change_of_precision(torch_precision, compilations):
    trainer = jaxsync.Trainer(nn.Linear(2, 2), optax.sgd(0.1), lambda m, x: m(x), devices=[0])
    for setting, programs in [("highest", 1), ("high", 2), ("highest", 2)]:
        torch.set_float32_matmul_precision(setting)
        trainer.step(np.ones((2, 2), np.float32))
        assert len(compilations) == programs


def test_verify_multiplies_in_full_precision():
    seen = set()
    net = Lambda(lambda _, x: seen.add(jax.config.jax_default_matmul_precision) or x)
    assert verify(net, torch.ones(2)).ok and seen == {"highest"}


@each_platform
def test_a_convolution_keeps_the_precision_that_it_was_traced_under(platform):
    def loss(x, w):
        with jax.default_matmul_precision("highest"):
            return jaxsync.conv_general_dilated(x, w, (1,), "SAME").sum()

    args = jnp.ones((2, 3, 8)), jnp.ones((4, 3, 3))
    text = lowered(jax.value_and_grad(loss, (0, 1)), *args, platform=platform)
    assert text.count("precision HIGHEST") == 2 * text.count("stablehlo.convolution") == 6


@settings(max_examples=12)
@given(
    length=st.integers(1, 9),
    keys=st.integers(1, 9),
    batch=st.sampled_from([(), (2,), (2, 3)]),
    masking=st.sampled_from(["none", "causal", "bool", "bias", "padding"]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    is_long=st.booleans(),
)
def test_attention_equals_torchs(length, keys, batch, masking, dtype, is_long):
    q = randn(*batch, 4, length, 3, dtype=dtype)
    k, v = (randn(*batch, 2, keys, 3, seed=seed, dtype=dtype) for seed in (1, 2))
    bias = randn(*batch, 1, length, keys, seed=3, dtype=dtype)
    bias[..., 0, :] = -1  # a query that sees nothing

    def attend(q, k, v, bias):
        mask = {
            "bool": bias > 0,
            "bias": bias.masked_fill(bias < 0, -torch.inf),
            "padding": (bias[..., -1:, :] > 0) | (torch.arange(keys) == 0),
        }.get(masking)
        return sdpa(q, k, v, mask, is_causal=masking == "causal", enable_gqa=True)

    with pytest.MonkeyPatch.context() as patch, jax.enable_x64(dtype == torch.float64):
        patch.setattr(attention, "_LONG", 1 if is_long else 1000)
        patch.setattr(attention, "_BLOCK", 4)
        assert_like_torch(attend, q, k, v, bias)


@pytest.mark.parametrize("options", [{"is_causal": True}, {"dropout_p": 0.1}])
def test_long_attention_keeps_no_scores(options):
    x = jax.ShapeDtypeStruct((8, 16, 2048, 64), np.float32)
    kept = residuals(Lambda(lambda _, x: sdpa(x, x.sin(), x.cos(), **options)), x)
    assert max(array.size for array in kept) <= x.size


def test_blocks_of_queries_drop_what_the_whole_would(monkeypatch):
    net, x = Lambda(lambda _, x: sdpa(x, x, x, dropout_p=0.5)), randn(2, 2, 7, 3).float()
    whole = convert(net)(x)
    monkeypatch.setattr(attention, "_LONG", 1)
    monkeypatch.setattr(attention, "_BLOCK", 4)
    assert_close(convert(net)(x), whole, tolerance=1e-5)
    assert not np.allclose(whole, sdpa(x, x, x), atol=0.1)


def second_derivative(attend, x):
    return jax.grad(lambda x: (jax.grad(lambda x: (attend(x) ** 2).sum())(x) ** 2).sum())(x)


@pytest.mark.parametrize("route", ["blocks", "fused"])
def test_attention_has_second_derivatives(x64, monkeypatch, route):
    net = Lambda(lambda _, x: sdpa(x, x.sin(), x.cos(), x[..., :1].mT > -1))
    x = randn(1, 2, 6, 8).requires_grad_()
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        (first,) = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
    if route == "blocks":
        monkeypatch.setattr(attention, "_LONG", 1)
        monkeypatch.setattr(attention, "_BLOCK", 4)
    else:
        stand_in_for_cudnn(monkeypatch)
        monkeypatch.setattr(attention, "_suits_cudnn", lambda operands: True)
    found = jax.jit(second_derivative, static_argnums=0)(convert(net), x.detach().numpy())
    assert_close(found, torch.autograd.grad(first.square().sum(), x)[0])


def stand_in_for_cudnn(monkeypatch):
    """cuDNN's route with XLA's arithmetic, which can run here. tests/gpu has the real kernel."""
    real, calls = jax.nn.dot_product_attention, []

    def through_xla(*args, implementation, **options):
        calls.append(implementation)
        return real(*args, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", through_xla)
    monkeypatch.setattr(attention, "has_fused_kernel", lambda: True)
    return calls


@pytest.mark.parametrize(
    ("masking", "dropout", "is_long"),
    [("bias", 0.0, False), ("bias", 0.3, False), ("padding", 0.3, True), ("causal", 0.3, True)],
)
def test_the_fused_route_gives_the_portable_result_on_own_rows(
    monkeypatch, masking, dropout, is_long
):
    def forward(self, x):
        mask = {"bias": self.bias.weight, "padding": x[:, :1, None, :, 0] > -1}.get(masking)
        x = self.project(x)
        return sdpa(
            x, x.sin()[:, :1], x.cos()[:, :1], mask, dropout, masking == "causal", enable_gqa=True
        )

    def step(devices):
        trainer = jaxsync.Trainer(net, optax.sgd(1.0), lambda m, x: m(x) ** 2, devices=devices)
        return float(trainer.step(x).loss), state_dict(trainer.model)

    torch.manual_seed(0)
    net = Lambda(forward, project=nn.Linear(3, 8), bias=nn.Linear(7, 7, bias=False))
    x = randn(5, 2, 7, 3).float()
    expected = step([0])
    calls = stand_in_for_cudnn(monkeypatch)
    monkeypatch.setattr(attention, "_suits_cudnn", lambda operands: True)
    as_on_cuda = {"platform_dependent": lambda x, cuda, default: cuda(x)}
    monkeypatch.setattr(attention, "lax", types.SimpleNamespace(**vars(jax.lax) | as_on_cuda))
    monkeypatch.setattr(attention, "_LONG", 1 if is_long else 1000)
    monkeypatch.setattr(attention, "_BLOCK", 4)
    found = step([0, 1, 2])
    assert "cudnn" in calls and found[0] == pytest.approx(expected[0], rel=1e-5)
    torch.testing.assert_close(found[1], expected[1])
    assert jaxsync.extend.ParallelCall(lambda m, x: m(x)).repeated_share(convert(net), x) == 0
    whole = jaxsync.extend.ParallelCall(lambda m, x, y: x.sum() + m(y).sum())
    assert whole.repeated_share(convert(net), x[:4], x) == 1


@pytest.mark.parametrize(
    ("dtype", "width", "dropout", "is_fused"),
    [
        (jnp.bfloat16, 64, 0.0, True),
        (jnp.float16, 64, 0.1, True),
        (jnp.bfloat16, 60, 0.0, False),
        (jnp.float32, 64, 0.0, False),
    ],
)
def test_cudnn_is_chosen_where_it_applies(monkeypatch, dtype, width, dropout, is_fused):
    calls = stand_in_for_cudnn(monkeypatch)
    loss, params = loss_of(Lambda(lambda _, x: sdpa(x, x, x, None, dropout, True)))
    jax.eval_shape(loss, params, jnp.ones((2, 2, 6, width), dtype))
    assert ("cudnn" in calls) == is_fused


def stack_of_blocks(use_reentrant, width=8):
    def block():
        return nn.Sequential(
            *(layer for _ in range(4) for layer in (nn.Linear(width, width), nn.GELU()))
        )

    def forward(self, x):
        for block in self.blocks:
            x = (
                block(x)
                if use_reentrant is None
                else checkpoint(block, x, use_reentrant=use_reentrant)
            )
        return x

    torch.manual_seed(0)
    return Lambda(forward, blocks=nn.ModuleList(block() for _ in range(4)))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_keeps_only_its_inputs(x64, use_reentrant):
    net = randomized(stack_of_blocks(use_reentrant))
    assert_trains_like_torch(net, randn(5, 8), reference=randomized(stack_of_blocks(None)))
    x = jnp.ones((5, 8))
    assert sum(array.shape == x.shape for array in residuals(net, x)) == 4
    loss, params = loss_of(net)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        assert lowered(jax.grad(loss), params, x).count("optimization_barrier") == 4


def test_a_checkpoint_saves_memory_on_a_cpu():
    def memory(use_reentrant):
        loss, params = loss_of(stack_of_blocks(use_reentrant))
        program = jax.jit(jax.grad(loss)).lower(params, jnp.ones((4096, 8))).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert memory(False) < 0.6 * memory(None)
