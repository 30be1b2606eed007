"""A converted module saves and loads as its source does: hooks, versions and extra state."""

import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
import transformers
from bridge.bridge_support import assert_close, assert_same_state
from flax import nnx
from torch import nn

import jaxsync
from torch_bridge import CheckpointError, convert, load_state_dict, state_dict

X = torch.linspace(-1, 1, 8).reshape(4, 2)


class Versioned(nn.Linear):
    """Its first version stored twice the weight."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = state[prefix + "weight"] / 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Renamed(nn.Linear):
    """Its files hold the transposed weight, under another name."""

    def __init__(self, *sizes):
        super().__init__(*sizes, bias=False)
        self.register_state_dict_post_hook(save_kernel)
        self.register_load_state_dict_pre_hook(load_kernel)


def save_kernel(module, state, prefix, metadata):
    state[prefix + "kernel"] = state.pop(prefix + "weight").T.clone()


def load_kernel(module, state, prefix, *rest):
    for name in ("kernel", "old_kernel"):
        if prefix + name in state:
            state[prefix + "weight"] = state.pop(prefix + name).T


class Resized(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        state[prefix + "bias"] = F.interpolate(state[prefix + "bias"][None, None], 2)[0, 0]
        super()._load_from_state_dict(state, prefix, *rest)


class Stateful(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.options, self.shift = {"gain": torch.rand(()).item()}, torch.rand(2)
        self.register_load_state_dict_post_hook(triple_bias)

    def get_extra_state(self):
        return {"gain": self.options["gain"], "shift": self.shift}

    def set_extra_state(self, state):
        self.options["gain"], self.shift = state["gain"], state["shift"]

    def forward(self, x):
        return super().forward(x) * self.options["gain"] + self.shift


def triple_bias(module, keys):
    module.bias.data *= 3


def network():
    return nn.Sequential(*(kind(2, 2) for kind in (Versioned, Renamed, Resized, Stateful)))


def old_file():
    state = dict(network().state_dict())  # without versions
    state["1.old_kernel"], state["2.bias"] = state.pop("1.kernel"), torch.randn(6)
    return state


@pytest.mark.parametrize("saved", [lambda: network().state_dict(), old_file])
def test_hooks_versions_and_extra_state_take_effect(saved, tmp_path):
    net, state = network(), saved()
    models = [convert(net) for _ in range(4)]
    net.load_state_dict(state)
    torch.save({"epoch": 3, "model": state}, tmp_path / "file.pt")
    wrapped = nn.DataParallel(nn.Module()).state_dict()
    wrapped.update((f"module.{key}", value) for key, value in state.items())
    wrapped._metadata = {f"module.{k}": x for k, x in getattr(state, "_metadata", {}).items()}

    assert load_state_dict(models[0], tmp_path / "file.pt") == ([], [])
    assert load_state_dict(models[1], wrapped) == ([], [])
    assert load_state_dict(nnx.Sequential(models[2]), state, rename={"0": ""}) == ([], [])
    assert not any(models[3].load_state_dict(state))
    for model in models:
        assert_close(model(X), net(X), tolerance=1e-6)
        torch.testing.assert_close(state_dict(model), net.state_dict())


def test_our_own_export_loads():
    net, model = nn.Sequential(Renamed(2, 2)), convert(nn.Sequential(Renamed(2, 2)))
    load_state_dict(model, state_dict(convert(net), rename={"0": "a"}), rename={"0": "a"})
    assert_same_state(model, net, 0)
    load_state_dict(model, {"module.0.old_kernel": torch.eye(2)})
    assert_close(model(X), X)


class Growing(nn.Module):
    """As the observers of torch's quantization, whose buffers take their shape from the file."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(0))

    def _load_from_state_dict(self, state, prefix, *rest):
        self.scale.resize_(state[prefix + "scale"].shape)
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, x):
        return x * self.scale


def test_a_hook_may_resize_a_buffer():
    load_state_dict(model := convert(Growing()), {"scale": X[0]})
    assert_close(model(X), X * X[0])


def test_loading_through_a_reference_from_before_a_step_rewinds_and_compiles_nothing(compilations):
    net = nn.Linear(2, 2)
    trainer = jaxsync.Trainer(net, optax.sgd(0.1), lambda model, x: model(x), devices=[0])
    model, first = trainer.model, trainer.step(X).loss
    with torch.inference_mode():
        load_state_dict(model, net.state_dict())
    assert trainer.step(X).loss == first and len(compilations) == 1


def test_a_refused_file_leaves_extra_state_as_it_was(tmp_path):
    net, state = network(), network().state_dict()
    model = convert(net)
    with pytest.raises(CheckpointError, match=r"Missing keys: '3\.bias'"):
        load_state_dict(model, {key: x for key, x in state.items() if key != "3.bias"})
    state["3._extra_state"]["gain"] = np.float64(2)
    torch.save(state, tmp_path / "file.pt")
    with pytest.raises(CheckpointError, match=r"3\._extra_state.*weights_only=False"):
        load_state_dict(model, tmp_path / "file.pt")
    assert_close(model(X), net(X), tolerance=1e-6)


def test_a_counter_that_transformers_renames_and_a_frozen_norm_drops():
    backbone = transformers.ResNetConfig(embedding_size=2, hidden_sizes=[4], depths=[1])
    sizes = {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 2}
    net = transformers.DetrModel(transformers.DetrConfig(backbone_config=backbone, **sizes))
    state = {
        k.replace("backbone.", "backbone.conv_encoder.", 1): x for k, x in net.state_dict().items()
    }
    mean = next(key for key in state if key.endswith("running_mean"))
    state[mean.replace("running_mean", "num_batches_tracked")] = torch.tensor(0)
    assert load_state_dict(convert(net), state) == ([], [])
