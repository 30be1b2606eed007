import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
from flax import nnx
from small_run import Net, batches, new_trainer, squared_error
from twins import (
    arrays_of,
    assert_close,
    assert_same_state,
    cross_entropy,
    rows,
    sgd,
    torch_loss,
    torch_steps,
    twins,
)

import jaxsync
import torch_bridge
from jaxsync import Trainer, Weighted
from jaxsync._core import Tracing
from jaxsync._partition import Layout, Share, make_plan, replay, trace_graph


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("weighted", [False, True])
def test_uneven_micro_batches_add_up_exactly(backend, weighted):
    def loss_fn(model, batch):
        losses = cross_entropy(model, batch)
        return Weighted(losses, batch[1] > 0) if weighted else losses

    def reference(net, batch):
        x, labels = map(torch.tensor, batch)
        logits = torch.cat([net(part) for part in x.split([4, 4, 3])])
        return F.cross_entropy(logits, labels, ignore_index=0 if weighted else -100)

    net, model = twins(backend)
    trainer = Trainer(model, sgd(), loss_fn, devices=range(3), micro_batches=3)
    data = [rows(11), rows(11, 1)]
    assert_close([trainer.step(batch).loss for batch in data], torch_steps(net, data, reference))
    assert_same_state(trainer.model, net)


@pytest.mark.usefixtures("x64")
def test_schedules_and_clipping_equal_pytorchs(backend):
    net, model = twins(backend)
    ours = optax.chain(optax.clip_by_global_norm(0.1), optax.adam(lambda step: 0.1 / (1 + step)))
    trainer = Trainer(model, ours, cross_entropy, devices=range(3))
    theirs = torch.optim.Adam(net.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(theirs, lambda step: 1 / (1 + step))
    for batch in (rows(7, seed) for seed in range(3)):
        trainer.step(batch)
        theirs.zero_grad()
        torch_loss(net, batch).backward()
        norm = torch.nn.utils.get_total_norm([p.grad for p in net.parameters()])
        assert norm > 0.1
        for parameter in net.parameters():  # torch's own clipping adds 1e-6 to the norm
            parameter.grad *= 0.1 / norm
        theirs.step()
        schedule.step()
    assert_same_state(trainer.model, net)


@pytest.mark.usefixtures("x64")
def test_frozen_paths_and_batch_norms_stay_also_after_train(backend):
    net, model = twins(backend)
    options = {"devices": [0, 1], "freeze": "*1", "freeze_batch_norm": True}
    trainer = Trainer(model, sgd(), cross_entropy, **options)
    trainer.model.train()
    trainer.step(rows(5))
    net.bn.eval().requires_grad_(False)
    net.w1.requires_grad_(False)
    torch_steps(net, [rows(5)])
    assert_same_state(trainer.model, net)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freeze": ["head"]}, r"'head', which matches nothing.*\['bn', 'w1', 'w2'\]"),
        ({"compute_dtype": jnp.float16}, "loss scaling"),
        ({"micro_batches": 0}, "`micro_batches` must be at least 1, but is 0"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        Trainer(twins("flax")[1], sgd(), cross_entropy, **options)


@pytest.mark.usefixtures("x64")
def test_rematerialization_changes_no_result(backend):
    net, model = twins(backend)
    trainer = Trainer(model, sgd(), cross_entropy, devices=range(3), remat=True)
    trainer.step(rows(7))
    torch_steps(net, [rows(7)])
    assert_same_state(trainer.model, net)


def test_rematerialization_saves_memory():
    def layers(w, x):
        return functools.reduce(lambda x, _: jnp.tanh(x @ w), range(100), x).sum()

    args, tracing = (jnp.ones((8, 8)), jnp.ones((4096, 8))), Tracing(4096, 1)
    plan = make_plan(tracing, trace_graph(tracing, layers, *args), [None, Layout(0)], {})
    share = Share(jnp.array([[4096]]), jnp.array([[0]]), jnp.array(4096), (), 4096, False)

    def bytes_needed(remat):
        gradient = jax.grad(lambda w, x: replay(plan, [w, x], share, remat)[0])
        on_one = jax.jit(jax.vmap(gradient, None, axis_name="batch", axis_size=1))
        return on_one.lower(*args).compile().memory_analysis().temp_size_in_bytes

    assert bytes_needed(True) < 0.5 * bytes_needed(False)


def test_rematerialization_repeats_the_same_dropout():
    trainers = [
        Trainer(Net(dropout=0.5), sgd(), squared_error, devices=[0, 1], remat=remat)
        for remat in (False, True)
    ]
    for trainer in trainers:
        trainer.step(batches(7)[0])
    jax.tree.map(
        functools.partial(assert_close, tolerance=1e-6), *(arrays_of(t.model) for t in trainers)
    )


def test_bfloat16_computes_narrow_and_stores_wide(backend):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 3))
    model = torch_bridge.convert(net)
    if backend == "flax":
        first, last = (nnx.Linear(*sizes, rngs=nnx.Rngs(0)) for sizes in [(4, 8), (8, 3)])
        model = nnx.Sequential(first, jaxsync.SynchronizedBatchNorm1d(8), last)
        torch_bridge.load_state_dict(model, net.state_dict())
    dtypes = set()

    def loss_fn(model, batch):
        logits = model(batch[0])
        dtypes.add(logits.dtype)
        return optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), batch[1])

    x, labels = rows(9)
    batch = x.astype(np.float32), labels
    trainer = Trainer(model, sgd(), loss_fn, devices=[0, 1], compute_dtype=jnp.bfloat16)
    trainer.step(batch)
    torch_steps(net, [batch], torch.autocast("cpu", torch.bfloat16)(torch_loss))
    assert dtypes == {jnp.dtype("bfloat16")}
    assert {array.dtype.name for array in arrays_of(trainer.model).values()} == {"float32", "int32"}
    for key, tensor in torch_bridge.state_dict(trainer.model).items():
        assert_close(tensor.numpy(), net.state_dict()[key], 2**-8)


def test_callbacks_see_every_step_and_epoch_and_can_stop():
    trainer, steps, epochs = new_trainer([0]), [], []

    def on_epoch(_, figures):
        epochs.append(figures["val_loss"])
        return len(epochs) == 2

    data = batches(4, 4)
    history = trainer.fit(
        data, 5, val_loader=data, on_step=lambda _, r: steps.append(r.step), on_epoch=on_epoch
    )
    assert (steps, epochs) == ([1, 2, 3, 4], history["val_loss"])
    trainer.fit(data, 5, on_step=lambda _, result: result.loss > 0)
    assert trainer.steps == 5


@pytest.mark.usefixtures("x64")
def test_a_model_large_enough_to_keep_its_workspace_equals_pytorch():
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 2**17), torch.nn.BatchNorm1d(2**17), torch.nn.Linear(2**17, 3)
    net = torch.nn.Sequential(*layers).double()
    trainer = Trainer(net, sgd(), cross_entropy, devices=[0, 1])
    data = [rows(9), rows(5), rows(12)]
    for batch in data:
        trainer.step(batch)
        assert all(trainer._store.arrays.workspace)
    torch_steps(net, data)
    for key, tensor in torch_bridge.state_dict(trainer.model).items():
        assert_close(tensor.numpy(), net.state_dict()[key], 1e-7)


def test_a_kept_reference_to_the_model_follows_fit():
    trainer, seen = new_trainer([0]), []
    model = trainer.model
    trainer.fit(batches(4), on_epoch=lambda *_: seen.append(np.array(model.w2[...])))
    assert np.array_equal(seen[0], trainer.model.w2[...])
    trainer.fit(batches(4, 4), on_step=lambda *_: True)
    kept = np.array(model.w2[...])
    assert np.array_equal(kept, trainer.model.w2[...]) and not np.array_equal(kept, seen[0])


def test_a_kept_reference_to_the_model_follows_each_step():
    def weights(model_of):
        trainer, seen = new_trainer([0]), []
        kept = trainer.model

        def halve(*_):
            model = model_of(trainer, kept)
            model.w2[...] *= 0.5
            seen.append(np.array(model.w2[...]))

        for batch in batches(4, 4):
            halve(trainer.step(batch))
        trainer.fit(batches(4, 4), on_step=halve)
        return seen

    np.testing.assert_array_equal(weights(lambda _, kept: kept), weights(lambda t, _: t.model))


def test_metrics_keep_their_order():
    trainer = Trainer(Net(), sgd(), lambda m, x: (m(x), {"z": x, "a": x}), devices=[0])
    assert list(trainer.fit(batches(4))) == ["loss", "z", "a"]


def test_labels_given_to_predict_are_pointed_out():
    with pytest.raises(TypeError, match="all 2 parts of a batch"):
        new_trainer([0]).predict([rows(4)])
