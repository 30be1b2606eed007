"""Layers run on the user's mesh, and parallel calls work where one is set."""

import copy
import math
import re

import jax
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from torch import nn
from twins import assert_close, assert_same_state, cross_entropy, rows, sgd, torch_steps, twins

import jaxsync
import torch_bridge
import torch_bridge.nn
from jaxsync import DataParallel, MultiDevicesTrainStep, Trainer

pytestmark = pytest.mark.usefixtures("x64")

KINDS = pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
IMAGES = np.random.default_rng(0).normal(size=(4, 4, 8, 6))


def mesh_of(kind=AxisType.Explicit):
    return jax.make_mesh((2, 2), ("batch", "other"), (kind,) * 2, devices=jax.devices()[:4])


def outputs_and_gradients(model, x):
    def loss(model):
        y = model(x)
        return jaxsync.batch_mean(y**3), y

    return nnx.grad(loss, has_aux=True)(model)


@pytest.mark.parametrize(
    ("kind", "spec", "is_mapped"),
    [
        (AxisType.Explicit, P("batch"), False),
        (AxisType.Explicit, P("batch", None, "other"), False),
        (AxisType.Auto, P("batch", "other"), False),
        (AxisType.Explicit, P("batch"), True),
    ],
    ids=["rows", "height", "features", "shard_map"],
)
def test_a_converted_model_keeps_its_inputs_sharding_and_gathers_nothing(kind, spec, is_mapped):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, groups=2), nn.BatchNorm2d(4), nn.ReLU())
    net.double()

    def step(state, x):
        model = nnx.merge(graphdef, state, copy=True)
        return *outputs_and_gradients(model, x), nnx.state(model)

    with jax.set_mesh(mesh_of(kind)):
        graphdef, state = nnx.split(model := torch_bridge.convert(net))
        if is_mapped:
            step = jax.shard_map(step, in_specs=(P(), spec), out_specs=(P(), spec, P()))
        compiled = jax.jit(step).lower(state, x := jax.device_put(IMAGES, spec)).compile()
        gradients, y, state = compiled(state, x)
        nnx.update(model, state)
    (expected := net(torch.tensor(IMAGES))).pow(3).mean().backward()
    assert_close(y, expected)
    assert_same_state(model, net)
    nnx.update(model, gradients)
    for name, weight in net.named_parameters():
        assert_close(torch_bridge.state_dict(model)[name], weight.grad)
    assert y.sharding.is_equivalent_to(x.sharding, 4)
    # With the features sharded, so are the weights' gradients, which the caller gets whole.
    gathered = re.findall(r"\[([\d,]*)\]\S* all-gather", compiled.as_text())
    assert all(math.prod(map(int, shape.split(","))) <= net[0].weight.numel() for shape in gathered)
    assert not gathered or spec == P("batch", "other")


def test_a_converted_model_looks_up_sharded_tokens_outside_jit():
    net, tokens = nn.Sequential(nn.Embedding(5, 2), nn.Flatten()), np.arange(8).reshape(4, 2) % 5
    with jax.set_mesh(mesh_of()):
        model = torch_bridge.convert(net)
        y = model(jax.device_put(tokens, P("batch")))
        with pytest.raises(IndexError, match="5"):
            model(jax.device_put(tokens + 1, P("batch")))
    assert_close(y, net(torch.tensor(tokens)))
    assert y.sharding.spec == P("batch", None)


@KINDS
def test_a_trainer_steps_out_of_the_mesh_and_its_callbacks_stay_inside(kind, backend, tmp_path):
    seen, batch = [], rows(4)

    def loader():
        yield jax.device_put(tuple(map(np.asarray, batch)), P("batch"))

    with jax.set_mesh(mesh_of(kind)):
        net, model = twins(backend)
        trainer = Trainer(model, sgd(), cross_entropy, devices=[0, 1, 2])
        seen.append(trainer.step(next(loader())).loss * 1)
        trainer.fit(loader(), on_step=lambda _, x: seen.append(x.loss * 1), checkpoints=tmp_path)
        trainer.restore(tmp_path)
        trained = trainer.model
    assert_close(seen, torch_steps(net, [batch] * 2))
    assert_same_state(trained, net)


@pytest.mark.parametrize("is_set", [True, False])
def test_the_wrappers_take_a_sharded_batch(is_set):
    x, mesh = IMAGES.reshape(-1, 2), mesh_of()
    model = nnx.Sequential(
        nnx.Linear(2, 2, param_dtype=float, rngs=nnx.Rngs(0)), jaxsync.SyncBatchNorm(2)
    )
    gradients, expected = outputs_and_gradients(nnx.clone(model), x)
    with jax.set_mesh(mesh if is_set else None):
        wrapper = DataParallel(model, [0, 1, 2])
        sharded = jax.device_put(x, NamedSharding(mesh, P("batch")))
        assert_close(wrapper(sharded) * 1, expected)
        step = MultiDevicesTrainStep(lambda model, x: model(x) ** 3, [0, 1])
        (only,), _ = step.step([iter([sharded]), iter([])], model)
        jax.tree.map(assert_close, only.grads, gradients)


@KINDS
def test_under_jit_on_a_mesh_the_wrapper_leaves_the_work_to_the_mesh(kind):
    x, layer = IMAGES.reshape(-1, 2), jaxsync.SyncBatchNorm(2)
    _, expected = outputs_and_gradients(nnx.clone(layer), x)
    with jax.set_mesh(mesh_of(kind)):
        x = jax.device_put(x, P("batch"))
        _, y = nnx.jit(outputs_and_gradients)(DataParallel(layer), x)
    assert_close(y, expected)
    assert y.sharding.is_equivalent_to(x.sharding, 2)


def test_the_torch_wrapper_ignores_the_mesh():
    reference = copy.deepcopy(net := nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).double())
    wrapper, x = torch_bridge.nn.DataParallel(net, strict=True), torch.tensor(IMAGES).view(-1, 2)
    with jax.set_mesh(mesh_of()):
        wrapper(x).pow(3).mean().backward()
    reference(x).pow(3).mean().backward()
    assert_close(net[0].weight.grad, reference[0].weight.grad)


def test_sharded_weights_are_said_to_be_copied():
    model, x = nnx.Linear(2, 2, param_dtype=float, rngs=nnx.Rngs(0)), IMAGES[0, 0, :, :2]
    expected, sharding = model(x), NamedSharding(mesh_of(), P("other"))
    model.kernel.set_value(jax.device_put(model.kernel[...], sharding))
    with pytest.warns(UserWarning, match="`kernel` is sharded, but each device will get a whole"):
        trainer = Trainer(model, optax.sgd(0.1), lambda model, x: model(x), devices=[0, 1])
    assert_close(trainer.step(x).loss, expected.mean())
    with pytest.warns(UserWarning, match=r"`module\.kernel` is sharded"):
        assert_close(DataParallel(model, [0, 1])(x), expected)
