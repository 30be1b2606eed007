"""Weights cross between PyTorch and Flax models written by hand. Outputs are the judge."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import jaxsync
from torch_bridge import CheckpointError, convert, load_state_dict, state_dict


def randomized(module):
    torch.manual_seed(0)
    for tensor in module.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5 if tensor.is_floating_point() else 0)
    return module.eval()


def abstract(kind, *args, **kwargs):
    """A layer with no values yet, which saves compiling its initializer."""
    return nnx.eval_shape(lambda: kind(*args, **kwargs, rngs=nnx.Rngs(0)))


def check_both_ways(reference, model, shape, channels_first=False, **options):
    expected_state = randomized(reference).state_dict()
    assert load_state_dict(model, expected_state, **options) == ([], [])
    model.eval()
    x = torch.randn(shape)
    expected = reference(x)
    if channels_first:
        x, expected = x.movedim(1, -1), expected.movedim(1, -1)
    output = jax.jit(lambda model, x: model(x))(model, x.numpy())
    np.testing.assert_allclose(output, expected.detach(), rtol=1e-5, atol=1e-5)
    exported = state_dict(model, **options)
    torch.testing.assert_close(exported, expected_state, rtol=0, atol=0)
    assert all(tensor.is_contiguous() for tensor in exported.values())


@pytest.mark.parametrize(
    ("reference", "kind", "args", "kwargs", "shape"),
    [
        (nn.Linear(4, 4), nnx.Linear, (4, 4), {}, (2, 4)),
        (nn.Linear(4, 3, bias=False), nnx.Linear, (4, 3), {"use_bias": False}, (2, 4)),
        (nn.Conv1d(3, 3, 3, padding=1), nnx.Conv, (3, 3, 3), {}, (2, 3, 5)),
        (
            nn.Conv2d(4, 6, 3, 2, 1, groups=2),
            nnx.Conv,
            (4, 6, (3, 3), 2),
            {"padding": 1, "feature_group_count": 2},
            (2, 4, 6, 6),
        ),
        (nn.Conv3d(2, 2, 2), nnx.Conv, (2, 2, (2, 2, 2)), {"padding": 0}, (1, 2, 3, 4, 5)),
        (nn.BatchNorm2d(4), nnx.BatchNorm, (4,), {}, (2, 4, 3, 3)),
        (nn.BatchNorm1d(4), jaxsync.SyncBatchNorm, (4,), {}, (2, 4)),
        (nn.LayerNorm(4), nnx.LayerNorm, (4,), {"epsilon": 1e-5}, (2, 4)),
        (nn.RMSNorm(4, 1e-6), nnx.RMSNorm, (4,), {}, (2, 4)),
        (nn.GroupNorm(2, 4, 1e-6), nnx.GroupNorm, (4, 2), {}, (2, 4, 5)),
        (nn.InstanceNorm1d(4, 1e-6, affine=True), nnx.InstanceNorm, (4,), {}, (2, 4, 9)),
    ],
    ids=lambda value: value.__name__ if isinstance(value, type) else "",
)
def test_layers(reference, kind, args, kwargs, shape):
    check_both_ways(reference, abstract(kind, *args, **kwargs), shape, channels_first=True)


@settings(max_examples=10)
@given(st.lists(st.integers(2, 4), min_size=1, max_size=3), st.integers(2, 3), st.booleans())
def test_transposed_convolutions(kernel, features, transpose_kernel):
    rank = len(kernel)
    reference = getattr(nn, f"ConvTranspose{rank}d")(2, features, kernel, stride=2, padding=1)
    padding = [(size - 1 - 1,) * 2 for size in kernel]
    model = abstract(
        nnx.ConvTranspose,
        2,
        features,
        kernel,
        2,
        padding=padding,
        transpose_kernel=transpose_kernel,
    )
    # With a kernel larger than the input, jaxlib 0.10.2 can abort on `lax.conv_transpose`.
    check_both_ways(reference, model, (1, 2, *[5] * rank), channels_first=True)


def test_torch_style_batch_norm_keeps_its_counter():
    model = jaxsync.SynchronizedBatchNorm1d(4)
    check_both_ways(nn.BatchNorm1d(4), model, (2, 4))
    load_state_dict(model, {"num_batches_tracked": torch.tensor(7)}, strict=False)
    torch.testing.assert_close(state_dict(model)["num_batches_tracked"], torch.tensor(7))


def test_a_counter_alone_is_no_match_for_flax_batch_norm():
    with pytest.raises(CheckpointError, match="no key that matches"):
        load_state_dict(abstract(nnx.BatchNorm, 2), {"num_batches_tracked": torch.tensor(7)}, False)


class TorchTower(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Dropout(), nn.BatchNorm1d(4))
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        self.heads = nn.ModuleDict({"a": nn.Linear(4, 2)})
        self.scale = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return self.heads["a"](self.layers[1](self.layers[0](self.stem(x)))) * self.scale


class Tower(nnx.Module):
    def __init__(self, rngs):
        dropout, norm = nnx.Dropout(0.5, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.stem = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.relu, dropout, norm)
        self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs) for _ in range(2)])
        self.heads = nnx.data({"a": nnx.Linear(4, 2, rngs=rngs)})
        self.scale = nnx.Param(jnp.ones(2))

    def __call__(self, x):
        return self.heads["a"](self.layers[1](self.layers[0](self.stem(x)))) * self.scale


def test_containers_give_torchs_paths():
    check_both_ways(TorchTower(), Tower(nnx.Rngs(0)), (5, 3))


def test_a_converted_module_inside_a_flax_parent():
    reference = nn.Sequential(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), nn.Linear(3, 3))
    model = nnx.Sequential(convert(reference[0]), abstract(nnx.Linear, 3, 3))
    check_both_ways(reference, model, (2, 3))


def test_a_wrapper_inside_a_flax_parent_adds_nothing_to_the_path():
    model = nnx.Sequential(jaxsync.DataParallel(nnx.Linear(3, 4, rngs=nnx.Rngs(0))))
    assert set(state_dict(model)) == {"0.weight", "0.bias"}


def test_a_shared_embedding_has_both_keys():
    embed, reference = abstract(nnx.Embed, 4, 4), randomized(nn.Embedding(4, 4))
    model = nnx.Dict(encoder=embed, decoder=embed)
    load_state_dict(model, {"decoder.weight": reference.weight})
    np.testing.assert_array_equal(embed(jnp.array([2])), reference(torch.tensor([2])).detach())
    exported = state_dict(model)
    assert exported["encoder.weight"] is exported["decoder.weight"]
    assert torch.equal(exported["encoder.weight"], reference.weight)


def two_layers():
    return nnx.Dict(fc=abstract(nnx.Linear, 3, 3), fc2=abstract(nnx.Linear, 3, 3))


@pytest.mark.parametrize(
    ("rename", "first", "second"),
    [
        ({"fc": "features.0"}, "features.0.", "fc2."),
        ({"fc.": "fc2.", "fc2.": "fc."}, "fc2.", "fc."),
        ({"": "net", "fc2": "head"}, "net.fc.", "head."),
        ({"fc": ""}, "", "fc2."),
        ({"fc.weight": "a.weight", "fc.bias": "a.bias"}, "a.", "fc2."),
        (lambda key: key.replace("fc", "dense"), "dense.", "dense2."),
    ],
)
def test_one_rename_serves_both_ways(rename, first, second):
    model, a, b = two_layers(), nn.Linear(3, 3), nn.Linear(3, 3)
    weights = a.state_dict(prefix=first) | b.state_dict(prefix=second)
    load_state_dict(model, {f"module.{key}": x for key, x in weights.items()}, rename=rename)
    np.testing.assert_array_equal(model.fc.kernel[...], a.weight.detach().T)
    np.testing.assert_array_equal(model.fc2.kernel[...], b.weight.detach().T)
    torch.testing.assert_close(state_dict(model, rename=rename), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("rename", "error", "message"),
    [
        ({"features.0": "fc"}, ValueError, "'features.0', which the model does not have"),
        ({"fc": "fc2"}, ValueError, "Two variables get the key 'fc2"),
        ({"fc": None}, TypeError, "strings to strings"),
        (lambda key: None, TypeError, "gave None for 'fc"),
        ("fc", TypeError, "a mapping or a function"),
    ],
)
def test_bad_renames(rename, error, message):
    with pytest.raises(error, match=message):
        state_dict(two_layers(), rename=rename)


def test_a_kernel_already_in_flax_layout_is_refused():
    with pytest.raises(CheckpointError, match=r"'weight' has shape \(3, 4\).*needs \(4, 3\)"):
        load_state_dict(abstract(nnx.Linear, 3, 4), {"weight": torch.ones(3, 4)}, strict=False)


def test_stacked_layers_are_refused():
    stack = nnx.vmap(lambda key: nnx.Linear(2, 2, rngs=nnx.Rngs(key)))
    model = nnx.eval_shape(lambda: stack(jax.random.split(jax.random.key(0))))
    with pytest.raises(ValueError, match=r"stack of layers.*nnx\.List"):
        state_dict(model)


def test_the_documented_fix_for_flatten_order():
    reference = randomized(nn.Sequential(nn.Conv2d(2, 3, 1), nn.Flatten(), nn.Linear(12, 2)))

    def flatten(x):
        return x.transpose(0, 3, 1, 2).reshape(len(x), -1)

    model = nnx.Sequential(abstract(nnx.Conv, 2, 3, (1, 1)), flatten, abstract(nnx.Linear, 12, 2))
    check_both_ways(reference, model, (2, 2, 2, 2), channels_first=True)
