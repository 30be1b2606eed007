"""Finding the weights in a checkpoint, matching their keys, and setting all of them or none."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import jaxsync
from torch_bridge import CheckpointError, convert, load_state_dict, state_dict


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))


def random_weights(net=None):
    state = (network() if net is None else net).state_dict()
    return {key: (9 * torch.rand(x.shape) + 1).to(x.dtype) for key, x in state.items()}


def prefixed(prefix, weights):
    return {prefix + key: x for key, x in weights.items()}


def without(weights, key):
    return {name: x for name, x in weights.items() if name != key}


def assert_holds(model, weights):
    torch.testing.assert_close(state_dict(model), weights, rtol=0, atol=0)


def check_loads(source, weights, net=None):
    model = convert(network() if net is None else net)
    assert load_state_dict(model, source) == ([], [])
    assert_holds(model, weights)


def check_refused(source, message, net=None, strict=False):
    net = network() if net is None else net
    model = convert(net)
    with pytest.raises(CheckpointError, match=message):
        load_state_dict(model, source, strict)
    assert_holds(model, net.state_dict())


prefixes = st.lists(st.sampled_from(["module.", "_orig_mod.", "model."]), max_size=3).map("".join)


@given(prefixes, st.lists(st.sampled_from(["state_dict", "model", "G", 0]), max_size=3))
def test_any_prefix_at_any_nesting(prefix, nesting):
    # The model's own keys look like prefixed ones, and differ only in that.
    net = nn.ModuleDict({"fc": nn.Linear(2, 2), "model": nn.ModuleDict({"fc": nn.Linear(2, 2)})})
    weights = random_weights(net)
    checkpoint = prefixed(prefix, weights)
    for key in nesting:
        checkpoint = {"epoch": torch.tensor(3), "history": [{"loss": 1.0}], key: checkpoint}
    check_loads(checkpoint, weights, net)


@given(st.lists(prefixes, min_size=7, max_size=7))
def test_each_key_with_a_prefix_of_its_own(own):
    weights = random_weights()
    check_loads({p + key: x for p, (key, x) in zip(own, weights.items(), strict=True)}, weights)


def test_wrappers_around_submodules_on_either_side():
    plain = nn.ModuleDict({"features": network()})
    wrapped = nn.ModuleDict({"features": nn.DataParallel(network())})
    weights = random_weights()
    plain_weights = prefixed("features.", weights)
    wrapped_weights = prefixed("features.module.", weights)
    check_loads(wrapped_weights, plain_weights, plain)
    check_loads(plain_weights, wrapped_weights, wrapped)


def test_older_spellings():
    def build():
        linear = nn.utils.parametrizations.weight_norm(nn.Linear(2, 3, bias=False))
        return nn.ModuleDict({"fc": linear, "LayerNorm": nn.LayerNorm(3)})

    weights = random_weights(build())
    old_keys = ["fc.weight_g", "fc.weight_v", "LayerNorm.gamma", "LayerNorm.beta"]
    check_loads(dict(zip(old_keys, weights.values(), strict=True)), weights, build())


def test_weights_in_a_list_or_among_numbers():
    weights = random_weights()
    check_loads({"states": [{"lr": 0.1}, weights]}, weights)
    check_loads({**weights, "epoch": 3}, weights)


@pytest.mark.parametrize("name", ["model_ema", "ema", "state_dict_ema", "modelEMA", "swa_model"])
def test_an_averaged_copy_is_second_choice(name):
    weights, averaged = random_weights(), random_weights()
    check_loads({name: averaged, "model": weights}, weights)
    check_loads({"schema": weights, name: prefixed("module.", averaged)}, weights)
    check_loads({name: averaged}, averaged)


def test_shapes_tell_two_networks_apart():
    weights = random_weights()
    other = random_weights(nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5)))
    check_loads({"discriminator": other, "generator": weights}, weights)


def test_equally_good_candidates():
    a, b = random_weights(), random_weights()
    check_refused({"student": a, "teacher": b}, r"ambiguous.*\['student'\] and \['teacher'\]")
    check_refused({"first": a, "second": a}, "ambiguous")
    both = prefixed("model.", a) | prefixed("module.", b)
    check_refused(both, "ambiguous.*'model.' and under 'module.'.*rename")
    load_state_dict(model := convert(network()), both, strict=False, rename={"": "module"})
    assert_holds(model, b)


def test_cycles_and_sharing_end_quickly():
    weights = random_weights()
    shared = []
    for _ in range(15):
        shared = [shared] * 20
    checkpoint = {"model": weights, "shared": shared}
    checkpoint["self"] = checkpoint
    check_loads(checkpoint, weights)
    for _ in range(5000):
        weights = {"inner": weights}
    check_refused(weights, "within 16 levels")


def test_old_batch_counters():
    weights, key = random_weights(), "1.num_batches_tracked"
    check_loads(without(weights, key), weights | {key: torch.tensor(0)})
    check_loads(weights | {key: weights[key][None]}, weights)


def test_a_frozen_batch_norm_has_no_use_for_a_counter():
    frozen, weights = nn.Module(), random_weights(nn.BatchNorm1d(2, affine=False))
    frozen.register_buffer("running_mean", torch.zeros(2))
    frozen.register_buffer("running_var", torch.ones(2))
    check_loads(weights, without(weights, "num_batches_tracked"), frozen)


def test_extra_state_is_not_dropped_silently():
    weights = random_weights() | {"0._extra_state": {"scale": 2}}
    check_refused(weights, "Unexpected keys: '0._extra_state'", strict=True)


def tied():
    net = nn.ModuleDict({"embed": nn.Embedding(5, 3), "head": nn.Linear(3, 5, bias=False)})
    net.head.weight = net.embed.weight
    return net


def test_tied_weights(tmp_path):
    net = tied()
    weights = net.state_dict()
    safetensors.torch.save_model(net, tmp_path / "tied.safetensors")
    sources = [weights, *(without(weights, key) for key in weights), tmp_path / "tied.safetensors"]
    for source in sources:
        check_loads(source, weights, tied())
    check_refused(random_weights(net), "ties 'embed.weight' to 'head.weight'", net)


def test_missing_and_unexpected_keys_are_torchs():
    net, weights = network(), without(random_weights(), "1.bias") | {"2.bias": torch.ones(1)}
    check_refused(weights, "(?s)Missing keys: '1.bias'.*Unexpected keys: '2.bias'", strict=True)
    check_refused(without(weights, "2.bias"), "Missing keys: '1.bias'", strict=True)
    check_refused(random_weights() | weights, "Unexpected keys: '2.bias'", strict=True)

    result = load_state_dict(model := convert(net), weights, strict=False)
    expected = net.load_state_dict(weights, strict=False)
    assert result._asdict() == expected._asdict()
    assert_holds(model, net.state_dict())


def test_no_matching_key_shows_the_rename_that_works():
    weights = random_weights()
    check_refused({}, "holds no state dict")
    check_refused({"other": torch.ones(1)}, "no key that matches.*'other'.*'0.weight'")
    check_refused(prefixed("net.", weights), r"rename=\{'': 'net'\}")
    check_refused(weights, r"rename=\{'body': ''\}", nn.ModuleDict({"body": network()}))
    load_state_dict(model := convert(network()), prefixed("net.", weights), rename={"": "net"})
    assert_holds(model, weights)


def test_a_new_head_is_kept_by_renaming_it():
    net, weights = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(9)), random_weights()
    check_refused(weights, r"'1.weight' has shape \(4,\), but the model needs \(9,\)", net)
    load_state_dict(model := convert(net), weights, strict=False, rename={"1": "new"})
    assert_holds(model, weights | net[1].state_dict(prefix="1."))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("1.num_batches_tracked", torch.tensor(2**32), "4294967296"),
        ("1.num_batches_tracked", torch.tensor(1.5), "1.5, which does not fit"),
        ("1.running_var", torch.full([4], 1e6), "does not fit in the model's float16"),
        ("1.running_var", torch.ones(4, dtype=torch.complex64), "complex64"),
        ("1.running_var", torch.ones(4, device="meta"), "meta device"),
        ("1.running_var", np.array(list("abcd")), "<U1"),
    ],
)
def test_a_last_value_that_cannot_be_held(key, value, message):
    check_refused(random_weights() | {key: value}, f"{key}.*{message}", network().half())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_models_round_as_torch_does(dtype):
    net, weights = network().to(dtype), random_weights()
    load_state_dict(model := convert(net), weights)
    net.load_state_dict(weights)
    assert_holds(model, net.state_dict())


def test_any_array_type_is_copied():
    weights = random_weights()
    check_loads({key: jnp.asarray(x.numpy()) for key, x in weights.items()}, weights)
    for source in (random_weights(), {key: x.numpy().copy() for key, x in weights.items()}):
        expected = {key: torch.as_tensor(x).clone() for key, x in source.items()}
        load_state_dict(model := convert(network()), source)
        for array in source.values():
            array[...] = 0
        assert_holds(model, expected)


def test_variables_keep_their_identity_and_device():
    model = convert(network())
    jaxsync.deep_to(model[0], "cpu:3")
    variable = model[0].weight
    load_state_dict(model, random_weights())
    assert model[0].weight is variable and isinstance(variable, nnx.Param)
    assert variable[...].devices() == {jax.devices()[3]}
    assert not model[1].weight[...].committed


def test_a_wrapper_computes_with_the_loaded_weights():
    net, x = network().eval(), torch.randn(4, 3)
    parallel = jaxsync.DataParallel(net, device_ids=[0, 1])
    parallel(x)
    net.load_state_dict(weights := random_weights())
    load_state_dict(parallel, prefixed("module.", weights))
    np.testing.assert_allclose(parallel(x), net(x).detach(), rtol=1e-5, atol=1e-5)


def test_arguments_of_the_wrong_type():
    with pytest.raises(TypeError, match=r"torch_bridge\.convert"):
        load_state_dict(network(), random_weights())
    with pytest.raises(TypeError, match=r"\.state_dict\(\)"):
        load_state_dict(convert(network()), network())


@pytest.mark.parametrize("kind", [jaxsync.CheckpointError, ValueError, RuntimeError])
def test_the_error_is_caught_as_jaxsyncs_and_as_torchs(kind):
    with pytest.raises(kind, match="no state dict"):
        load_state_dict(convert(nn.Linear(1, 1)), {})
