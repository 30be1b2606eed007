import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset
from twins import (
    arrays_of,
    assert_close,
    assert_identical,
    assert_same_state,
    cross_entropy,
    rows,
    sgd,
    torch_loss,
    torch_steps,
    twins,
)

import jaxsync
from jaxsync import Trainer, Weighted

pytestmark = pytest.mark.usefixtures("x64")


def with_accuracy(model, batch):
    logits = model(batch[0])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch[1])
    return losses, {"accuracy": logits.argmax(-1) == batch[1]}


@pytest.mark.parametrize(
    ("devices", "sizes"), [(1, [8, 8, 2]), (4, [8, 8, 2]), (4, [9, 3]), (8, [5, 8])]
)
def test_steps_equal_pytorch_with_one_compilation(backend, compilations, devices, sizes):
    net, model = twins(backend)
    trainer = Trainer(model, sgd(), cross_entropy, devices=range(devices))
    batches = [rows(size, seed) for seed, size in enumerate(sizes)]
    assert_close([trainer.step(batch).loss for batch in batches], torch_steps(net, batches))
    assert_same_state(trainer.model, net)
    assert len(compilations) == 1


@settings(max_examples=5)
@given(st.integers(1, 8), st.lists(st.integers(2, 20), min_size=1, max_size=2))
def test_any_batch_size_on_any_number_of_devices(devices, sizes):
    net, model = twins("flax")
    trainer = Trainer(model, sgd(), cross_entropy, devices=range(devices))
    batches = [rows(size) for size in sizes]
    assert_close([trainer.step(batch).loss for batch in batches], torch_steps(net, batches))
    assert_same_state(trainer.model, net)


def test_one_row_in_all_is_an_error_that_loses_nothing(backend):
    net, _ = twins(backend)
    trainer = Trainer(net if backend == "torch" else _, sgd(), cross_entropy, devices=[0, 1])
    trainer.step(rows(4))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        trainer.step(rows(1))
    torch_steps(net, [rows(4)])
    assert_same_state(trainer.model, net)


def test_fit_evaluate_and_predict_from_a_dataloader(backend, capsys):
    net, model = twins(backend)
    x, y = rows(18)
    loader = DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), batch_size=8)
    trainer = Trainer(model, sgd(), with_accuracy, devices=range(3))
    history = trainer.fit(loader, epochs=2, val_loader=loader)

    losses = torch_steps(net, [(x[i : i + 8], y[i : i + 8]) for i in (0, 8, 16)] * 2)
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert_close(history["loss"], np.reshape(losses, (2, 3)) @ [8, 8, 2] / 18)
    assert_same_state(trainer.model, net)
    assert trainer.model.bn.training
    logits = net.eval()(torch.tensor(x)).detach().numpy()
    expected = {"loss": torch_loss(net, (x, y)).item(), "accuracy": (logits.argmax(1) == y).mean()}
    assert trainer.evaluate(loader) == pytest.approx(expected, abs=1e-10)
    assert history["val_loss"][1] == pytest.approx(expected["loss"], abs=1e-10)
    assert_close(trainer.predict([x[:8], x[8:17], x[17:]]), logits)
    assert_close(trainer.predict([{"x": x[:5], "scale": 2.0}]), 2 * logits[:5])
    assert re.fullmatch(r"(epoch [12]/2: loss .*val_accuracy [\d.]+\n){2}", capsys.readouterr().err)


@pytest.mark.parametrize("reduce", [jaxsync.batch_mean, Weighted])
def test_targets_are_weighted_across_devices(reduce):
    def loss_fn(model, batch):
        x, y = batch
        return reduce(cross_entropy(model, (x, y)), y >= 0)  # NaN where the label is ignored

    net, model = twins("flax")
    batches = [(rows(6)[0], np.array([1, -100, -100, 0, 2, 1])), (rows(3)[0], np.array([1, 0, 2]))]
    trainer = Trainer(model, sgd(), loss_fn, devices=[0, 1])
    history = trainer.fit(batches, progress=False)
    weights = [4, 3] if reduce is Weighted else [6, 3]
    assert_close(history["loss"], [np.average(torch_steps(net, batches), weights=weights)])
    assert_same_state(trainer.model, net)


def test_batch_mask_shows_the_real_rows():
    def loss_fn(model, batch):
        mask = jaxsync.batch_mask()
        total = jax.lax.psum(jnp.where(mask, batch[:, 0], 0).sum(), "batch")
        return model(batch), {"total": total, "nested": {"rows": mask.sum()}}

    trainer = Trainer(nnx.Linear(4, 1, rngs=nnx.Rngs(0)), sgd(), loss_fn, devices=range(4))
    x = rows(9)[0]
    assert trainer.step(x).metrics == pytest.approx({"total": x[:, 0].sum(), "nested/rows": 9})
    with pytest.raises(RuntimeError, match="outside a parallel call"):
        jaxsync.batch_mask()


def test_dropout_differs_by_step_and_device_and_repeats_from_the_seed(backend):
    def masks(seed):
        def loss_fn(model, batch):
            code = model(batch["x"]) @ np.random.default_rng(0).normal(size=64)
            return code, {f"device {i}": Weighted(code, batch["row"] == i) for i in range(2)}

        model = nnx.Dropout(0.5, rngs=nnx.Rngs(0)) if backend == "flax" else torch.nn.Dropout(0.5)
        trainer = Trainer(model, sgd(), loss_fn, devices=[0, 1], seed=seed)
        batch = {"x": np.ones((2, 64)), "row": np.arange(2)}
        return [float(code) for _ in range(2) for code in trainer.step(batch).metrics.values()]

    first = masks(0)
    assert len({*first, *masks(1)}) == 8
    assert masks(0) == first


def test_unread_strings_compile_nothing_and_read_ones_count(compilations):
    def loss_fn(model, batch):
        return model(batch["x"]) * {"single": 1, "double": 2}[batch["task"]]

    trainer = Trainer(nnx.Linear(4, 1, rngs=nnx.Rngs(0)), optax.sgd(0.0), loss_fn, devices=[0, 1])

    def step(size, task):
        names = [f"{size}-{i}.png" for i in range(size)]
        batch = {
            "x": np.ones((size, 4)),
            "names": names,
            "array": np.array(names),
            "shard": names[0],
        }
        return trainer.step({**batch, "task": task}).loss

    single = step(4, "single")
    assert_close(step(3, "single"), single)
    assert len(compilations) == 1
    assert_close(step(4, "double"), 2 * single)


@pytest.mark.filterwarnings("ignore:The whole model is in eval mode")
def test_the_model_is_live_and_edits_apply(backend):
    net, model = twins(backend)
    before = nnx.clone(model)
    trainer = Trainer(model, optax.sgd(0.1), cross_entropy, devices=[0, 1])
    live, held = trainer.model, trainer.model.w1[...]
    trainer.step(rows(5))
    # Through a reference from before the step, whose other arrays are out of date.
    live.bn.eval()
    live.w2[...] = jnp.ones((5, 3))
    trainer.step(rows(4))

    torch_steps(net, [rows(5)])
    net.bn.eval()
    torch.nn.init.ones_(net.w2)
    torch_steps(net, [rows(4)])
    trainer.evaluate([rows(3)])
    assert trainer.model is live and not live.bn.training
    assert_same_state(live, net)
    assert_identical(model, before)
    assert_close(held, before.w1[...])


def test_a_replaced_layer_trains_and_the_others_keep_their_momentum():
    model = nnx.Dict(a=nnx.Linear(4, 1, rngs=nnx.Rngs(0)), b=nnx.Linear(4, 1, rngs=nnx.Rngs(0)))

    def loss_fn(model, x):
        return model["a"](x)[:, 0] + model["b"](x).sum(1)

    trainer = Trainer(model, sgd(), loss_fn, devices=[0, 1])
    trainer.step(rows(3)[0])
    trainer.model["b"] = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    trainer.step(rows(3)[0])
    assert_close(trainer.model["a"].bias[...], [-0.29], 1e-6)
    assert_close(trainer.model["b"].bias[...], [-0.1, -0.1], 1e-6)


def test_a_frozen_layer_stays_frozen_under_weight_decay():
    net, _ = twins("torch")
    net.bn.requires_grad_(False).eval()
    trainer = Trainer(net, optax.adamw(0.1, weight_decay=0.5), cross_entropy, devices=[0, 1])
    trainer.fit([rows(5)], epochs=2, val_loader=[rows(3)], progress=False)
    after = arrays_of(trainer.model)
    for key, value in net.state_dict().items():
        assert np.array_equal(after[key], value) == key.startswith("bn.")


def test_unsynchronized_statistics_are_the_first_devices_on_all():
    layer = jaxsync.SyncBatchNorm(4, axis_name=None, momentum=0.0)
    trainer = Trainer(layer, optax.sgd(0.0), lambda model, x: model(x), devices=[0, 1])
    x = rows(5)[0]
    trainer.step(x)
    assert_close(trainer.model.mean[...], x[:3].mean(0), 1e-6)
    assert_close(trainer.predict([x]), (x - x[:3].mean(0)) / np.sqrt(x[:3].var(0) + 1e-5), 1e-5)


def test_a_model_in_eval_mode_warns_once(backend):
    trainer = Trainer(twins(backend)[1], sgd(), cross_entropy, devices=[0])
    trainer.model.eval()
    with pytest.warns(UserWarning, match="eval mode") as caught:
        trainer.fit([rows(2)] * 2, progress=False)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_loader_may_reuse_its_buffer():
    def loader():
        buffer = np.empty((4, 4)), np.empty(4, int)
        for seed in range(6):
            buffer[0][:], buffer[1][:] = rows(4, seed)
            yield buffer

    net, model = twins("flax")
    trainer = Trainer(model, sgd(), cross_entropy, devices=[0, 1])
    trainer.fit(loader(), progress=False)
    torch_steps(net, [rows(4, seed) for seed in range(6)])
    assert_same_state(trainer.model, net)


def test_jax_arrays_on_any_device_are_accepted():
    net, model = twins("flax")
    trainer = Trainer(model, sgd(), cross_entropy, devices=[3, 1])
    for size in (4, 3):
        trainer.step(jax.device_put(rows(size), jax.devices()[5]))
    torch_steps(net, [rows(4), rows(3)])
    assert_same_state(trainer.model, net)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda t: t.step({"x": np.ones((4, 4)), "y": np.ones(3)}),
            ValueError,
            "`batch['y']` has 3 rows",
        ),
        (
            lambda t: t.step({"name": "a"}),
            ValueError,
            "no array to split among the devices, only batch['name']",
        ),
        (lambda t: t.step(rows(0)), ValueError, "`batch[0]` has zero rows"),
        (lambda t: t.fit(iter([rows(2)]), epochs=2), ValueError, "is an iterator"),
        (lambda t: t.fit([]), ValueError, "no batches"),
        (lambda t: t.fit(np.ones((4, 4))), TypeError, "pass `[batch]`"),
        (lambda t: t.fit([rows(2)], epochs=-1), ValueError, "`epochs` must be at least 0"),
        (lambda t: t.evaluate([]), ValueError, "no batches"),
        (
            lambda t: Trainer(t.model, sgd(), cross_entropy, devices=[0, 99]),
            ValueError,
            "device 99",
        ),
        (
            lambda t: Trainer(t.model, sgd(), cross_entropy, devices=[0, 0]),
            ValueError,
            "none twice",
        ),
        (lambda t: Trainer(t.model, sgd(), cross_entropy, devices=2), TypeError, "range(n)"),
        (lambda t: Trainer(t.model, optax.sgd, cross_entropy), TypeError, "Optax transformation"),
        (lambda t: Trainer({}, sgd(), cross_entropy), TypeError, "but is a dict"),
        (
            lambda t: Trainer(t.model, sgd(), lambda m, b: None).step(rows(2)),
            TypeError,
            "NoneType as 'loss'",
        ),
        (
            lambda t: Trainer(t.model, sgd(), lambda m, b: b).step(rows(2)),
            TypeError,
            "dict of metrics",
        ),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, error, message):
    net, model = twins("flax")
    trainer = Trainer(model, sgd(), cross_entropy, devices=[0, 1])
    with pytest.raises(error, match=re.escape(message)):
        call(trainer)
    assert_same_state(trainer.model, net)


def test_an_integer_that_would_wrap_is_refused():
    with jax.enable_x64(False), pytest.raises(OverflowError, match=r"batch\[1\].*4294967296"):
        Trainer(twins("flax")[1], sgd(), cross_entropy).step((np.ones((1, 4)), np.array([2**32])))
