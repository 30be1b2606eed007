"""Activations, norms, attention, embeddings and recurrent layers."""

import jax
import numpy as np
import pytest
import torch
from bridge.nn_harness import (
    assert_matches_torch,
    constant,
    randint,
    randn,
    randomized,
    run_converted,
)
from flax import nnx
from torch import nn
from torch.nn import functional as F

import torch_bridge

pytestmark = pytest.mark.usefixtures("x64")

ACTIVATIONS = {
    **{
        name: getattr(F, name)
        for name in (
            *("relu", "relu6", "hardtanh", "hardswish", "leaky_relu", "elu", "selu", "celu"),
            *("gelu", "silu", "mish", "softplus", "logsigmoid", "hardshrink", "softshrink"),
            *("rrelu", "glu", "hardsigmoid"),
        )
    },
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "sharp softplus": lambda x: F.softplus(x, 3, 2),
    "threshold": lambda x: F.threshold(x, 0.5, -2),
    "prelu": lambda x: F.prelu(x, x[0, 1:2]),
    "softmax": lambda x: F.softmax(x, 1),
    "log_softmax": lambda x: F.log_softmax(x, 1),
}
KINKS = [-800, -6, -3, -1, -0.5, -0.3, 0, 0.2, 0.5, 1, 3, 6, 25, 800]


def test_activations_at_their_kinks():
    inputs = {name: torch.tensor([KINKS], dtype=torch.float64) for name in ACTIVATIONS}
    assert_matches_torch(lambda xs: {name: f(xs[name]) for name, f in ACTIVATIONS.items()}, inputs)


NORMS = {
    "layer": lambda: nn.LayerNorm((3, 5)),
    "group": lambda: nn.GroupNorm(2, 4),
    "rms": lambda: nn.RMSNorm(5),
    "instance": lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    "instance in eval": lambda: nn.InstanceNorm2d(4, track_running_stats=True).eval(),
    "weight": lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 2, 2), dim=1),
    "whole weight": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(5, 2), dim=None),
}


@pytest.mark.parametrize("name", NORMS)
def test_norm(name):
    assert_matches_torch(randomized(NORMS[name]()), randn(2, 4, 3, 5))


def test_layer_norm_is_accurate_with_a_large_mean():
    x = (randn(4, 256) + 1e4).float()
    actual = run_converted(lambda x: F.layer_norm(x, (256,)), x)
    np.testing.assert_allclose(actual, F.layer_norm(x.double(), (256,)), atol=2e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_accumulates_in_float32(dtype):
    def layers(x):  # the squares and sums here overflow float16
        return (
            F.layer_norm(x, (512,)),
            F.group_norm(x, 1),
            F.avg_pool1d(x, 512),
            F.softmax(x, -1),
            F.l1_loss(x, -x),
            F.scaled_dot_product_attention(x, x, x),
        )

    x = constant((randn(1, 2, 512) * 300 + 300).to(dtype))
    assert_matches_torch(layers, x, tolerance=torch.finfo(dtype).eps)


def test_attention():
    mask = randint(2, 2, 1, 3, 5).bool()
    mask[0, 0, 1] = False  # a query that may see nothing

    def attend(query, key, value, mask, bias):
        sdpa = F.scaled_dot_product_attention
        return {
            "masked": sdpa(query, key, value, mask),
            "biased": sdpa(query, key, value, bias.masked_fill(~mask, -torch.inf), scale=0.3),
            "causal and grouped": sdpa(
                query, key[:, :2], value[:, :2], is_causal=True, enable_gqa=True
            ),
        }

    inputs = randn(2, 4, 3, 6), randn(2, 4, 5, 6), randn(2, 4, 5, 2), mask, randn(3, 5)
    assert_matches_torch(attend, *inputs)


@pytest.mark.parametrize(
    "options", [{"padding_idx": 2}, {"scale_grad_by_freq": True}, {"max_norm": 0.9}], ids=str
)
def test_embedding(options):
    assert_matches_torch(randomized(nn.Embedding(9, 4, **options)), randint(6, 3, 5))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(mode):
    def bags(table, indices, offsets, weights):
        def bag(indices, offsets=None, **options):
            scales = weights.view(indices.shape) if mode == "sum" else None
            return F.embedding_bag(
                indices, table, offsets, mode=mode, per_sample_weights=scales, **options
            )

        return (
            bag(indices, padding_idx=1),
            bag(indices.flatten(), offsets[:-1], padding_idx=1),
            bag(indices.flatten(), offsets, include_last_offset=True),
        )

    indices = torch.tensor([[0, 3, 3], [1, 1, 1], [4, 1, 2]])
    assert_matches_torch(bags, randn(5, 4), indices, torch.tensor([0, 3, 3, 6, 9]), randn(9))


RECURRENT = {
    "rnn": lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False),
    "gru": lambda: nn.GRU(3, 4, 2, batch_first=True, dropout=0.5).eval(),
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2),
    "lstm without biases": lambda: nn.LSTM(3, 4, bias=False, proj_size=2),
}


@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent(name):
    assert_matches_torch(randomized(RECURRENT[name]()), randn(5, 2, 3))


def test_recurrent_cell_with_a_state():
    assert_matches_torch(randomized(nn.LSTMCell(3, 4)), randn(2, 3), (randn(2, 4), -randn(2, 4)))


def test_a_recurrent_program_does_not_grow_with_time():
    model = torch_bridge.convert(nn.GRU(3, 4))

    def program(steps):
        x = np.zeros((steps, 2, 3), np.float32)
        return jax.jit(lambda model, x: model(x)).lower(model, x).as_text().splitlines()

    assert len(program(40)) == len(program(4))


def test_packed_sequences_are_refused_with_a_way_out():
    with pytest.raises(torch_bridge.CaptureError, match="on the padded batch"):
        run_converted(nn.utils.rnn.pack_padded_sequence, randn(3, 2, 1), torch.tensor([3, 2]))


def test_recurrent_layer_under_shard_map():
    layer, x = randomized(nn.LSTM(3, 4, batch_first=True)), randn(4, 5, 3)
    graph, state = nnx.split(torch_bridge.convert(layer))
    rows = jax.P("batch")
    sharded = jax.shard_map(
        lambda state, x: nnx.merge(graph, state)(x)[0],
        mesh=jax.sharding.Mesh(jax.devices()[:2], "batch"),
        in_specs=(jax.P(), rows),
        out_specs=rows,
    )
    np.testing.assert_allclose(jax.jit(sharded)(state, x.numpy()), layer(x)[0].detach(), atol=1e-10)
