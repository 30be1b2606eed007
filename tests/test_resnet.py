"""The main job, on a whole ResNet-18, and a sample of the conformance sweep."""

import copy
import functools

import numpy as np
import optax
import pytest
import torch
import torchvision
from twins import cross_entropy, torch_loss

import jaxsync
import torch_bridge
from conformance.case import randomize
from conformance.check import check
from conformance.worker import find_case


@functools.cache
def three_steps_in_pytorch():
    torch.manual_seed(0)
    net = torchvision.models.resnet18(num_classes=10)
    randomize(net)
    rng = np.random.default_rng(0)
    batches = [(rng.normal(size=(10, 3, 40, 40)), rng.integers(10, size=10)) for _ in range(3)]
    trained = copy.deepcopy(net.double())
    optimizer = torch.optim.SGD(trained.parameters(), 0.01, momentum=0.9)
    for batch in batches:
        optimizer.zero_grad()
        torch_loss(trained, batch).backward()
        optimizer.step()
    return net, batches, trained.state_dict()


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("devices", [1, 3, 4])
def test_three_steps_equal_pytorch(devices):
    net, batches, expected = three_steps_in_pytorch()
    trainer = jaxsync.Trainer(net, optax.sgd(0.01, 0.9), cross_entropy, devices=range(devices))
    trainer.fit(batches)
    state = torch_bridge.state_dict(trainer.model)
    assert list(state) == list(expected)
    assert max(float((state[key] - expected[key]).abs().max()) for key in state) < 1e-7


@pytest.mark.parametrize(
    "key", ["named/DCGAN", "named/Conformer", "named/BERT", "torchvision/squeezenet"]
)
@pytest.mark.sweep
def test_conformance_sample(key):
    record = check(find_case(key), "convert")
    assert record["status"] == "pass", record["reason"]
    assert record["repeated"] < 0.1  # DCGAN's spectral norms have no rows


@pytest.mark.sweep
def test_conformance_sample_through_the_wrapper():
    record = check(find_case("named/BERT"), "wrapper")
    assert record["status"] == "pass", record["reason"]
    assert not record["fallback"]
