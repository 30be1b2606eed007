import copy

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from torch.utils.data import DataLoader, TensorDataset
from twins import arrays_of, assert_close, assert_same_state, cross_entropy, rows, torch_loss, twins

from jaxsync import MultiDeviceStepError, MultiDevicesTrainStep, Progress

pytestmark = pytest.mark.usefixtures("x64")


def loader(size, batch_size):
    return DataLoader(TensorDataset(*map(torch.tensor, rows(size))), batch_size=batch_size)


def joined(batches):
    return [np.concatenate(arrays) for arrays in zip(*batches, strict=True)]


@pytest.mark.parametrize(
    "reduce", [lambda losses: losses, lambda losses: losses.mean()], ids=["rows", "mean"]
)
def test_an_epoch_of_unequal_loaders_equals_pytorch(backend, reduce, compilations):
    def loss_fn(model, batch):
        return reduce(cross_entropy(model, batch)), {"label": batch[1]}

    net, model = twins(backend)
    loaders = [loader(2, 2), loader(9, 3), loader(0, 1), loader(3, 2)]
    step, iterators, seen = (
        MultiDevicesTrainStep(loss_fn, [4, 2, 0, 1]),
        list(map(iter, loaders)),
        0,
    )
    for number in range(3):
        outputs, progress = step.step(iterators, model)
        drawn = {
            i: list(each)[number]
            for i, each in zip([4, 2, 0, 1], loaders, strict=True)
            if number < len(each)
        }
        x, y = map(torch.tensor, joined(drawn.values()))
        losses = torch.nn.functional.cross_entropy(net(x), y, reduction="none")
        net.zero_grad()
        losses.mean().backward()

        assert [(o.device_id, o.items) for o in outputs] == [
            (i, len(b[1])) for i, b in drawn.items()
        ]
        sizes = [output.items for output in outputs]
        for output, own, labels in zip(outputs, losses.split(sizes), y.split(sizes), strict=True):
            assert_close(output.loss, (losses if reduce(own).ndim == 0 else own).mean())
            assert_close(output.metrics["label"], labels.double().mean())
        grads = jax.tree.map(lambda *parts: sum(parts), *(output.grads for output in outputs))
        assert jax.tree.structure(grads) == jax.tree.structure(nnx.state(model, nnx.Param))
        for name, parameter in net.named_parameters():
            assert_close(arrays_of(grads)[name], parameter.grad)
        assert_same_state(model, net)
        assert progress == Progress(seen := seen + len(y), 14)
    assert step.step(iterators, model) == ([], Progress(14, 14))
    assert step.step(list(map(iter, loaders)), model)[1] == Progress(7, 14)
    assert len(compilations) == 1


def test_a_torch_model_is_followed_and_its_buffers_updated():
    net, _ = twins("torch")
    net.register_load_state_dict_post_hook(lambda *_: 1 / 0)  # following it is no loading
    reference, step = copy.deepcopy(net), MultiDevicesTrainStep(cross_entropy, [0, 1])
    for _ in range(2):
        outputs, _ = step.step([iter([rows(2)]), iter([rows(3)])], net)
        expected = torch_loss(reference, joined([rows(2), rows(3)]))
        assert_close(sum(output.loss * output.items for output in outputs) / 5, expected)
        torch.testing.assert_close(net.state_dict(), reference.state_dict())
        for each in (net, reference):
            each.w1.data += 1


class Flaky:
    def __init__(self):
        self.outcomes = [OSError("bad disk"), rows(2), StopIteration()]

    def __next__(self):
        if isinstance(outcome := self.outcomes.pop(0), Exception):
            raise outcome
        return outcome


@pytest.mark.parametrize("replace", [False, True])
def test_a_failing_loader_loses_no_batch(backend, replace):
    net, model = twins(backend)
    step, iterators = MultiDevicesTrainStep(cross_entropy, [0, 3]), [iter([rows(3)]), Flaky()]
    with pytest.raises(MultiDeviceStepError, match=r"device 3.*bad disk") as caught:
        step.step(iterators, model)
    assert caught.value.device_id == 3 and isinstance(caught.value.__cause__, OSError)
    assert_same_state(model, net)
    if replace:
        iterators[1] = iter([rows(2)])
    outputs, progress = step.step(iterators, model)
    assert ([output.items for output in outputs], progress) == ([3, 2], Progress(5, None))


def test_bad_input_is_named():
    _, model = twins("flax")
    step = MultiDevicesTrainStep(cross_entropy, [0, 1])
    with pytest.raises(ValueError, match="1 loaders for 2 devices"):
        step.step([iter([rows(2)])], model)
    with pytest.raises(TypeError, match=r"dataloaders\[1\]` is a list.*iter\(loader\)"):
        step.step([iter([]), [rows(2)]], model)
    with pytest.raises(ValueError, match=r"`batch\[0\]` is float64\[2, 4\].*float64\[2, 5\]"):
        step.step([iter([rows(2)]), iter([(np.ones((2, 5)), rows(2)[1])])], model)


def test_the_shares_add_up_beside_an_idle_device_when_rows_mix(backend):
    def loss_fn(model, batch):
        return (model(batch[0][::-1][:4]).cumsum(0) ** 2).mean()

    net, model = twins(backend)
    loaders = [iter([]), iter([rows(2)]), iter([rows(3)])]
    outputs, _ = MultiDevicesTrainStep(loss_fn, range(3)).step(loaders, model)
    x = torch.tensor(joined([rows(2), rows(3)])[0])
    (net(x.flip(0)[:4]).cumsum(0) ** 2).mean().backward()
    grads = arrays_of(jax.tree.map(lambda *parts: sum(parts), *(o.grads for o in outputs)))
    for name, parameter in net.named_parameters():
        assert_close(grads[name], parameter.grad)
