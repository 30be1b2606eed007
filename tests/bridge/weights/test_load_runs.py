"""A trainer's checkpoints load without a trainer."""

import json
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest
import torch
from flax import nnx
from small_run import Net
from torch import nn
from twins import arrays_of

import jaxsync
from torch_bridge import CheckpointError, convert, load_state_dict, state_dict

FIXTURES = Path(__file__).parents[2] / "fixtures"


class Doubling(nn.Linear):
    """Its files of the first version held half the weight."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = state[prefix + "weight"] * 2
        super()._load_from_state_dict(state, prefix, metadata, *args)


def network():
    net = nn.Sequential(Doubling(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 3))
    net[3].weight = net[0].weight
    net.register_buffer("table", torch.ones(2), persistent=False)
    return net


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    trainer = jaxsync.Trainer(
        network(), optax.sgd(0.1), lambda m, x: m(x) ** 2, ema=0.5, devices=[0]
    )
    trainer.fit([torch.randn(4, 3)], 2, checkpoints=(directory := tmp_path_factory.mktemp("run")))
    return trainer, directory


@pytest.mark.parametrize("ema", [False, True])
@pytest.mark.parametrize("wrap", [lambda net: net, nn.DataParallel, convert])
def test_a_runs_weights_and_average_reach_a_model(run, wrap, ema):
    (trainer, directory), net = run, network()
    model = wrap(net)
    assert load_state_dict(model, directory, ema=ema) == ([], [])
    found = state_dict(model) if wrap is convert else net.state_dict()
    expected = state_dict(trainer.ema_model if ema else trainer.model)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_part_loads_from_one_checkpoint_and_a_misfit_changes_nothing(run):
    (trainer, directory), norm = run, nn.BatchNorm1d(3)
    with pytest.raises(CheckpointError, match="Unexpected keys"):
        load_state_dict(norm, directory, rename={"": "1"})
    assert norm.num_batches_tracked == 0
    load_state_dict(norm, directory / "checkpoint-000001", False, rename={"": "1"})
    assert (norm.num_batches_tracked, trainer.steps) == (1, 2)


def test_a_flax_model_loads_format_1():
    load_state_dict(model := Net(), FIXTURES / "format_1")
    saved = json.loads((FIXTURES / "format_1" / "expected.json").read_text())["saved"]
    assert all(array.tolist() == saved[name] for name, array in arrays_of(model).items())


def test_format_2_gives_no_average_of_a_unit_vector():
    net = nn.Sequential(nn.utils.spectral_norm(nn.Linear(1, 3)), nn.BatchNorm1d(3), nn.Linear(3, 1))
    biases = []
    for ema in (False, True):
        load_state_dict(net, FIXTURES / "format_2_runs" / "torch", ema=ema)
        biases.append(net[2].bias.item())
        assert np.isclose(net[0].weight_u.norm(), 1, rtol=1e-6, atol=0)
    assert biases[0] != biases[1]


def test_flax_layers_keep_their_layout(tmp_path):
    saved, model = (nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(seed))) for seed in (0, 1))
    jaxsync.Trainer(saved, optax.sgd(0.1), lambda m, x: m(x), devices=[0]).save(tmp_path)
    load_state_dict(model, tmp_path)
    np.testing.assert_array_equal(model.layers[0].kernel[...], saved.layers[0].kernel[...])


def test_a_missing_average_and_a_damaged_checkpoint_are_refused(tmp_path):
    with pytest.raises(CheckpointError, match="has no average"):
        load_state_dict(Net(), FIXTURES / "format_1", ema=True)
    with pytest.raises(ValueError, match="`ema=True` is for a checkpoint of"):
        load_state_dict(Net(), {}, ema=True)
    shutil.copytree(FIXTURES / "format_1", tmp_path, dirs_exist_ok=True)
    (tmp_path / "checkpoint-000001" / "manifest.json").write_text("")
    with pytest.raises(CheckpointError, match="damaged"):
        load_state_dict(Net(), tmp_path)
