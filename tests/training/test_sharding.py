"""The optimizer's state, divided among the devices."""

import gc
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from recipes import assert_same_optimizer, assert_same_weights, torch_step
from twins import arrays_of, assert_close, cross_entropy, rows

from jaxsync import NonFiniteWarning, Trainer

pytestmark = pytest.mark.usefixtures("x64")


class Net(nnx.Module):
    def __init__(self, shape=(131, 130)):
        rng = np.random.default_rng(0)
        self.w = nnx.Param(jnp.array(rng.normal(size=shape)))
        self.bias = nnx.Param(jnp.array(rng.normal(size=4)))


def loss_fn(model, x):
    weights = jnp.cos(model.w[...].reshape(-1)[: model.w.size // 4 * 4].reshape(4, -1))
    return jnp.tanh((x + model.bias) @ weights).mean(1)


def plain_run(model, transformation, batches):
    graphdef, params = nnx.split(model)

    @jax.jit
    def step(params, state, x):
        grads = jax.grad(lambda params: loss_fn(nnx.merge(graphdef, params), x).mean())(params)
        updates, state = transformation.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = transformation.init(params)
    for x in batches:
        params, state = step(params, state, x)
    return params, state


def assert_equals_plain_run(trainer, model, transformation, batches):
    params, state = plain_run(model, transformation, batches)
    jax.tree.map(assert_close, arrays_of(trainer.model), arrays_of(params))
    jax.tree.map(assert_close, trainer.optimizer_state, state)


ACROSS = {
    "clipped lamb": optax.chain(optax.clip_by_global_norm(1e-3), optax.lamb(0.1)),
    "muon": optax.contrib.muon(0.1),
    "flat and accumulated": optax.MultiSteps(
        optax.flatten(optax.adam(0.1)), 2, accumulator_dtype=float
    ),
}


@pytest.mark.parametrize("name", ACROSS)
def test_updates_that_look_across_a_leaf_or_the_tree_stay_exact(name, compilations):
    batches = [rows(7, seed)[0] for seed in range(4)]
    trainer = Trainer(Net(), ACROSS[name], loss_fn, devices=range(3))
    for x in batches:
        trainer.step(x)
    assert_equals_plain_run(trainer, Net(), ACROSS[name], batches)
    assert len(compilations) == 1


@settings(max_examples=3)
@given(
    st.sampled_from([(16387,), (3, 3, 31, 61), (2, 8200), (129, 129)]),
    st.lists(st.integers(1, 8), min_size=2, max_size=2),
)
def test_a_checkpoint_resumes_on_any_number_of_devices(tmp_path_factory, shape, counts):
    directory, batches = tmp_path_factory.mktemp("run"), [rows(5, seed)[0] for seed in range(2)]
    for count, x in zip(counts, batches, strict=True):
        trainer = Trainer(Net(shape), optax.adam(0.1), loss_fn, devices=range(count))
        if x is not batches[0]:
            trainer.restore(directory)
        trainer.step(x)
        trainer.save(directory)
    assert_equals_plain_run(trainer, Net(shape), optax.adam(0.1), batches)


def bytes_by_device():
    gc.collect()
    shards = (shard.data for array in jax.live_arrays() for shard in array.addressable_shards)
    buffers = {data.unsafe_buffer_pointer(): data for data in shards if data.size}
    held = Counter()
    for data in buffers.values():
        held[data.device.id] += data.nbytes
    return held


@pytest.mark.parametrize(("is_sharded", "copies"), [(True, 1 + 2 / 3), (False, 3)])
def test_each_device_holds_the_weights_and_its_part_of_the_state(backend, is_sharded, copies):
    model = torch.nn.Linear(256, 256, bias=False).double()
    optimizer = torch.optim.Adam(model.parameters())
    if backend == "flax":
        model = nnx.Linear(256, 256, use_bias=False, param_dtype=float, rngs=nnx.Rngs(0))
        optimizer = optax.adam(0.1)
    before = bytes_by_device()
    options = {"devices": range(3), "shard_optimizer": is_sharded}
    trainer = Trainer(model, optimizer, lambda model, x: model(x), **options)
    trainer.step(np.ones((3, 256))).loss.block_until_ready()
    held = bytes_by_device() - before
    assert_close([held[device] / (8 * 256**2) for device in range(3)], [copies] * 3, 0.01)


def test_phases_unused_and_unfrozen_layers_and_a_skipped_step_equal_pytorch():
    def build():
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(4, 4100), torch.nn.Linear(4100, 4)).double()
        net[1].unused = torch.nn.Parameter(torch.ones(20_000).double())
        net[0].weight.requires_grad_(False)
        return net, {str(i): torch.optim.AdamW(net[i].parameters(), 1e-3) for i in (0, 1)}

    (net, optimizers), (reference, theirs) = build(), build()
    losses = dict.fromkeys(optimizers, cross_entropy)
    trainer = Trainer(net, optimizers, losses, devices=range(3), clip_grad_norm=1e9, ema=0.0)
    for step in range(3):
        trainer.step(rows(5, step))
        for optimizer in theirs.values():
            torch_step(reference, optimizer, rows(5, step))
        for each in (net, reference):
            each.requires_grad_(True)
    with pytest.warns(NonFiniteWarning):
        trainer.fit([(rows(5)[0] * np.nan, rows(5)[1])], progress=False)
    assert_same_weights(trainer.model, reference)
    assert_same_weights(trainer.ema_model, reference)
    for name, optimizer in theirs.items():
        assert_same_optimizer(trainer.optimizer_state[name], optimizer)


def test_a_transformation_may_call_a_collective():
    averaged = optax.stateless(lambda grads, _: jax.lax.pmean(grads, "batch"))
    trainer = Trainer(Net(), optax.chain(averaged, optax.adam(0.1)), loss_fn, devices=[0, 1])
    trainer.step(rows(5)[0])
    params, _ = plain_run(Net(), optax.adam(0.1), [rows(5)[0]])
    jax.tree.map(assert_close, arrays_of(trainer.model), arrays_of(params))


def test_the_model_is_read_and_edited_without_the_host():
    trainer = Trainer(Net(), optax.adam(0.1), loss_fn, devices=[2, 1], ema=0.5)
    trainer.step(rows(4)[0])
    with (
        jax.transfer_guard_host_to_device("disallow_explicit"),
        jax.transfer_guard_device_to_host("disallow_explicit"),
    ):
        held = trainer.model.w[...]
        trainer.model.w[...] = edited = held + held
        assert not (trainer.model.w[...].committed or trainer.ema_model.w[...].committed)
    trainer.step(rows(4)[0])
    assert_close(edited, 2 * held)
    assert_close(trainer.model.w[...], edited, 0.11)
