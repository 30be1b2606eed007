"""What a batch and a result may hold beside arrays with rows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torchvision.ops import StochasticDepth
from twins import assert_close, cross_entropy, rows, sgd, twins
from wrappers.test_data_parallel import module_of

import jaxsync
from jaxsync import DataParallel, Shared, Summed, Trainer

pytestmark = pytest.mark.usefixtures("x64")


def test_shared_values_arrive_whole_and_new_ones_compile_nothing(backend, compilations):
    def loss_fn(model, batch):
        x, labels, extra = batch
        return cross_entropy(model, (x, labels)) * extra["weights"][labels] * extra["factor"]

    net, model = twins(backend)
    trainer = Trainer(model, optax.sgd(0.0), loss_fn, devices=range(4))
    for size, factor in [(6, 0.5), (3, 0.25)]:
        (x, labels), weights = map(torch.tensor, rows(size)), torch.rand(3).double()
        losses = torch.nn.functional.cross_entropy(net(x), labels, weights, reduction="none")
        result = trainer.step((x, labels, Shared({"weights": weights, "factor": factor})))
        assert_close(result.loss, losses.mean() * factor)
    assert len(compilations) == 1


def test_a_flat_list_of_boxes_picks_rows_of_the_whole_batch(backend):
    x, owners = rows(5)[0], np.array([4, 0, 0, 3, 2, 4, 1])
    parallel = DataParallel(module_of(lambda x, owners: x[owners] * 2, backend), range(3))
    assert_close(parallel(x, Shared(owners)), x[owners] * 2)
    with pytest.raises(ValueError, match=r"`args\[1\]` has 7 rows.*jaxsync.Shared"):
        parallel(x, owners)


def test_summed_metrics_keep_their_axes_over_rows_devices_and_batches(backend):
    def loss_fn(model, batch):
        truth, found = (
            jax.nn.one_hot(a, 3, dtype=int) for a in (batch[1], model(batch[0]).argmax(1))
        )
        metrics = {"by row": truth[:, :, None] * found[:, None] > 0, "reduced": truth.T @ found}
        return cross_entropy(model, batch), {name: Summed(x) for name, x in metrics.items()}

    net, model = twins(backend)
    x, labels = rows(12)
    expected = np.zeros((3, 3), int)
    np.add.at(expected, (labels, net.eval()(torch.tensor(x)).argmax(1).numpy()), 1)
    loader = [(x[part], labels[part]) for part in np.split(np.arange(12), [8, 11])]
    figures = Trainer(model, sgd(), loss_fn, devices=range(4)).evaluate(loader)
    for name in ("by row", "reduced"):
        np.testing.assert_array_equal(figures[name], expected, strict=True)


def predicted(function, backend, loader):
    return Trainer(module_of(function, backend), sgd(), cross_entropy, devices=range(4)).predict(
        loader
    )


def test_predict_keeps_every_row_and_every_name(backend):
    parts = [abs(rows(size)[0]) for size in (5, 7, 1, 2)]
    names = [[f"{len(x)}-{i}.png" for i in range(len(x))] for x in parts]
    scaled, found, means, flipped = predicted(
        lambda x, names: (x / x.max(), names, x.mean(0), x.T[None]),
        backend,
        list(zip(parts, names, strict=True)),
    )
    assert_close(scaled, np.concatenate([x / x.max() for x in parts]))
    assert found == [name for part in names for name in part]
    assert_close(means, np.concatenate([x.mean(0) for x in parts]))
    assert_close(flipped, np.concatenate(parts).T[None])


def test_predict_lists_the_rows_of_batches_with_different_lengths(backend):
    parts = [
        np.random.default_rng(0).normal(size=(size, length, 2)) for size, length in [(3, 4), (2, 6)]
    ]
    frames, totals = predicted(lambda x: (x.swapaxes(0, 1), x.sum(1)), backend, parts)
    jax.tree.map(assert_close, frames, [row for part in parts for row in part])
    assert_close(totals, np.concatenate([part.sum(1) for part in parts]))


def test_a_loss_that_reads_names_gets_those_of_its_rows():
    def loss_fn(model, batch):
        return batch["x"] * jnp.array([len(name) for name in batch["names"]])

    batches = [{"x": np.array([1.0, 2]), "names": ["a", "bbb"]}, {"x": np.ones(1), "names": ["cc"]}]
    loaders = [iter(batches[:1]), iter([]), iter(batches[1:])]
    outputs, _ = jaxsync.MultiDevicesTrainStep(loss_fn, range(3)).step(loaders, nnx.Dict())
    assert [float(output.loss) for output in outputs] == [3.5, 2]


def test_scatter_gives_each_device_its_names():
    inputs, _ = DataParallel(nnx.Dict(), [0, 1]).scatter(
        (np.ones(3), list("abc"), ["p"]), {}, [0, 1]
    )
    assert [args[1:] for args in inputs] == [(["a", "b"], ["p"]), (["c"], ["p"])]


def test_a_draw_without_rows_is_one_for_all_devices():
    parallel = DataParallel(StochasticDepth(0.75, "batch"), range(4))
    kept = {tuple(parallel(np.ones(8)).tolist()) for _ in range(24)}
    assert kept == {(0,) * 8, (4,) * 8}


def test_dropout_draws_what_the_bare_module_does(backend):
    model = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    model = model if backend == "flax" else jaxsync.convert_model(torch.nn.Dropout(0.5))
    parallel, x = DataParallel(nnx.clone(model), range(3)), np.ones((7, 32))
    for _ in range(2):
        assert_close(parallel(x), expected := model(x))
        assert len(np.unique(expected, axis=0)) == 7
