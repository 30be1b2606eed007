"""Nobody believes that a run was parallel when it was not: `strict`, and the run's summary."""

import copy
import re

import pytest
import torch
from bridge.bridge_support import Lambda, randn, randomized
from bridge.nn.wrapper_support import block, in_jax
from torch import nn

import jaxsync
from torch_bridge import CaptureError
from torch_bridge.nn import DataParallel, explain

X = randn(7, 3)


def looking(**parts):
    return Lambda(lambda self, x: self.run(self, x) * x.sum().item(), **parts)


IN_TORCH = {
    "a parameter": lambda: looking(gain=nn.Parameter(torch.ones(3)), run=lambda s, x: s.gain * x),
    "a list": lambda: looking(
        gains=nn.ParameterList([torch.ones(3)]), run=lambda s, x: s.gains[0] * x
    ),
    "a layer that is never called": lambda: nn.Sequential(
        looking(layer=nn.Linear(3, 3), run=lambda s, x: x @ s.layer.weight)
    ),
}


@pytest.mark.parametrize("build", IN_TORCH.values(), ids=IN_TORCH)
def test_strict_raises_for_weights_in_torch(build):
    model = copy.deepcopy(DataParallel(randomized(build()), [0, 1], strict=True))
    with pytest.raises(CaptureError, match=r"`strict` forbids.*test_strict.py.*depends on the"):
        model(X)


def test_strict_names_the_part_and_leaves_the_buffers():
    net = randomized(nn.Sequential(block(), IN_TORCH["a parameter"]()))
    with pytest.raises(CaptureError, match="`1` has weights"), torch.no_grad():
        DataParallel(net, [0, 1], strict=True)(X)
    assert net[0][1].num_batches_tracked == 0


def test_strict_allows_glue_and_leaves_bad_input_to_torch(falls_back):
    falls_back("depends on the values")
    net = randomized(looking(layer=block(), run=lambda self, x: self.layer(x)))
    model = DataParallel(net, [0, 1], strict=True)
    with torch.no_grad():
        model(X)
    assert in_jax(model) == ["layer"] and "1 call partly in torch" in explain(net)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(randn(7, 4))


@torch.no_grad()
def test_padded_lengths_all_run_in_jax(compiled):
    model = DataParallel(randomized(nn.Embedding(5, 1)), [0, 1], strict=True)
    for length in torch.linspace(4, 200, 30).int()[torch.arange(30) * 7 % 30].tolist():
        model(jaxsync.deep_pad(torch.ones(2, length, dtype=torch.long), axis=1))
    totals = re.search(r"run: 30 calls in JAX; (\d) compilations, (.*) s", model.explain())
    assert int(totals[1]) == len(compiled) == 6


@torch.no_grad()
def test_changing_lengths_are_told_what_to_add(caplog, falls_back):
    falls_back("keep changing")
    model = DataParallel(randomized(nn.Embedding(4, 1)), [0])
    for length in range(1, 7):
        model(torch.ones(1, length, dtype=torch.long))
    assert "jaxsync.deep_pad(batch" in caplog.text
    assert "4 calls in JAX, 2 calls in torch; 4 compilations" in model.explain()


@torch.no_grad()
def test_a_number_that_changes_keeps_the_weights_in_jax(falls_back):
    falls_back("keep changing")
    net = randomized(Lambda(lambda self, batch: self.layer(batch["x"]), layer=nn.Linear(3, 1)))
    model = DataParallel(net, [0, 1], strict=True)
    for step in range(6):
        model({"x": X, "step": step})
    assert in_jax(model) == ["layer"]


def test_explain_without_a_wrapper():
    assert "has not run in JAX" in explain(block())
    with pytest.raises(TypeError, match="got a str"):
        explain("model")
