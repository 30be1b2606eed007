"""`torch_bridge.function` computes what the torch function does."""

import copy
import pickle

import jax
import numpy as np
import optax
import pytest
import torch
from bridge.bridge_support import Lambda, assert_close, assert_same_state, randn, randomized
from flax import nnx
from torch import nn
from torch.nn import functional as F

import jaxsync
from torch_bridge import CaptureError, convert, function
from torch_bridge._capture import Trial

pytestmark = pytest.mark.usefixtures("x64")
LABELS = torch.tensor([0, 2, -1, 1, 2, -1, 0])


def new_net():
    return randomized(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3)))


def assert_same_gradients(loss_fn, net, *args):
    model = convert(net)
    loss, gradients = nnx.jit(nnx.value_and_grad(function(loss_fn)))(
        model, *(arg.numpy() for arg in args)
    )
    expected = loss_fn(net, *args)
    expected.backward()
    assert_close(loss, expected)
    for path, gradient in nnx.to_flat_state(gradients):
        wanted = net.get_parameter(".".join(path)).grad
        assert_close(gradient[...], np.zeros(gradient.shape) if wanted is None else wanted)
    assert_same_state(model, net)


@pytest.mark.parametrize("devices", [1, 3])
def test_a_recipe_trains_as_in_torch(devices):
    net, teacher = new_net(), randomized(nn.utils.spectral_norm(nn.Linear(3, 3))).eval()
    criterion = nn.CrossEntropyLoss(randn(3).abs(), label_smoothing=0.1)

    def loss_fn(model, batch):
        assert isinstance(model, nn.Sequential) and isinstance(batch["x"], torch.Tensor)
        logits, known = model(batch["x"]), batch["y"] >= 0
        loss = criterion(logits[known], batch["y"][known]) + F.mse_loss(logits, teacher(batch["x"]))
        loss += 0.01 * sum(p.square().sum() for p in model.parameters())
        return loss, {"accuracy": (logits.argmax(1) == batch["y"])[known].double().mean()}

    trainer = jaxsync.Trainer(net, optax.sgd(0.1), function(loss_fn), devices=range(devices))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for rows in (7, 5):
        batch = {"x": randn(rows, 3, seed=rows), "y": LABELS[:rows]}
        result = trainer.step(batch)
        assert type(teacher.weight) is torch.Tensor
        optimizer.zero_grad()
        loss, metrics = loss_fn(net, batch)
        loss.backward()
        optimizer.step()
        assert_close(result.loss, loss)
        assert_close(result.metrics["accuracy"], metrics["accuracy"])
    assert_same_state(trainer.model, net)


def test_a_part_that_is_frozen_for_a_while_gets_no_gradient_from_there():
    def loss_fn(model, x):
        model[1:].requires_grad_(False)
        first = model(x).sin().sum()
        model.requires_grad_(True)
        return first + model(2 * x).cos().sum()

    assert_same_gradients(loss_fn, new_net(), randn(5, 3))


def test_a_loss_module_takes_arrays_and_compiles_once(monkeypatch):
    monkeypatch.setattr("torch_bridge._module.call._compiled", graphs := {})
    x, y, weight = randn(4, 3), torch.tensor([0, 1, 2, 1]), torch.ones(3).double()
    criterion = nn.CrossEntropyLoss(weight)
    converted = pickle.loads(pickle.dumps(function(criterion)))
    for _ in range(2):
        assert_close(converted(x.numpy(), y.numpy()), criterion(x, y))
    assert len(graphs) == 1
    converted = function(criterion)
    for _ in range(2):
        weight[0] += 1
        assert_close(converted(x, target=y), criterion(x, y))


def test_several_models_given_or_closed_over():
    nets, x = [new_net(), nn.Linear(3, 3).double(), nn.Linear(3, 1).double()], randn(5, 3)
    models = list(map(convert, nets))
    inner = function(lambda a, b, x: b(a(x)) + a[0](x)[:, :3])

    def loss(models):
        outer = function(lambda pair, x: models[2](inner(*pair, x)).sum())
        return outer([jaxsync.DataParallel(models[0]), models[1]], x)

    value, gradients = nnx.value_and_grad(loss)(models)
    expected = nets[2](inner.__wrapped__(*nets[:2], x)).sum()
    expected.backward()
    assert_close(value, expected)
    assert_close(gradients[2]["weight"][...], nets[2].weight.grad)
    assert_same_state(models[0], nets[0])


def test_noise_is_new_at_each_call():
    model, x = convert(nn.Linear(3, 3)), np.zeros((2, 3), np.float32)
    noisy = function(lambda model, x: model(x) + torch.randn_like(x))
    assert not np.array_equal(noisy(model, x), noisy(model, x))
    step, rngs = nnx.jit(lambda model, rngs: noisy(model, x, rngs=rngs)), nnx.Rngs(0)
    assert not np.array_equal(step(model, rngs), step(model, rngs))
    with pytest.raises(CaptureError, match=r"rngs=nnx\.Rngs"):
        jax.jit(lambda x: noisy(model, x))(x)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda net: net, r"`0\.weight` is read from the torch module.*deepcopy"),
        (copy.deepcopy, "closed over.*eval mode"),
        (lambda _: lambda x: x * x.sum().item(), r"`loss_fn` \(.*test_function.py.*depends on"),
    ],
)
def test_what_would_be_lost_is_refused(make, message):
    net = new_net()
    other = make(net)

    def loss_fn(model, x):
        return (model(x) - other(x)).sum()

    with pytest.raises(CaptureError, match=message):
        function(loss_fn)(convert(net), randn(4, 3))


def test_bad_arguments():
    layer = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match="but got 3"):
        function(3)
    with pytest.raises(TypeError, match=r"`args\[0\]` is a Linear, a Flax module"):
        function(lambda model: model)(layer)


def test_under_a_trainer_noise_comes_from_its_seed():
    def losses(devices, seed):
        loss_fn = function(lambda model, x: model(torch.randn(len(x), 3).double()).mean(1))
        trainer = jaxsync.Trainer(new_net(), optax.sgd(0.0), loss_fn, devices=devices, seed=seed)
        return [float(trainer.step(np.zeros(5)).loss) for _ in range(2)]

    first, second = losses([0], 0)
    assert first != second != losses([0], 1)[1]
    assert_close(losses([0, 1, 2], 0), [first, second])


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda model, batch: F.mse_loss(model(batch[0]), batch[0]),
        lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
        lambda model, batch: torch.cat([model(batch[0])]).sum().item(),
        lambda model, batch: model(batch[0].float().double()).pow(2).mean(dim=1),
        lambda model, batch: model(batch[0]).view(batch[0].size(0), -1).sum(1),
        lambda model, batch: sum(p.pow(2).sum() for p in model.parameters()),
        nn.CrossEntropyLoss(),
    ],
)
def test_a_torch_loss_without_it_is_shown_the_fix(loss_fn):
    with pytest.raises(TypeError, match=r"torch_bridge\.function\(loss_fn\)"):
        jaxsync.Trainer(new_net(), optax.sgd(0.1), loss_fn).step((randn(2, 3), LABELS[:2]))


def test_a_fault_in_a_jax_loss_is_left_as_it_is():
    with pytest.raises(AttributeError, match="maen"):
        jaxsync.Trainer(new_net(), optax.sgd(0.1), lambda net, x: net(x).maen()).step(randn(2, 3))


@pytest.mark.parametrize("wrap", [function, lambda loss_fn: loss_fn], ids=["function", "convert"])
def test_names_in_a_batch_are_traced_again_only_if_they_are_read(wrap, monkeypatch):
    traces, run = [], Trial.run
    monkeypatch.setattr(Trial, "run", lambda *args: traces.append(1) or run(*args))
    net = Lambda(
        lambda self, x, names, read: self.fc(x)[:, 0] * 0 + (len(names[0]) if read else 0),
        fc=nn.Linear(3, 1).double(),
    )
    loss_fn = wrap(lambda model, batch: model(*batch))
    trainer, x = jaxsync.Trainer(net, optax.sgd(0.0), loss_fn, devices=[0]), randn(2, 3)
    trainer.step((x, ["a", "b"], False))
    first = len(traces)
    trainer.step((x, ["cc", "d"], False))
    assert len(traces) == first
    assert [trainer.step((x, [name, "b"], True)).loss for name in ("a", "ccc")] == [1, 3]
