"""Torch's optimizers and schedulers under a trainer, against the same ones in PyTorch."""

import copy
import itertools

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
from torch import nn, optim
from torch.optim import lr_scheduler
from twins import assert_close, cross_entropy, rows, torch_loss, twins

import torch_bridge
from jaxsync import CheckpointError, Trainer

pytestmark = pytest.mark.usefixtures("x64")

DATA = [rows(size, seed) for seed, size in enumerate([7, 5, 7, 3, 7, 6])]


def new_net():
    return twins("torch")[0]


def pair(make_optimizer, make_net=new_net, loss_fn=cross_entropy, **options):
    """A trainer with its own module and optimizer, and the same two for PyTorch."""
    net, other = make_net(), make_net()
    optimizer = make_optimizer(net)
    trainer = Trainer(net, optimizer, loss_fn, **{"devices": range(3), **options})
    return trainer, net, optimizer, other, make_optimizer(other)


def adam(net):
    return optim.Adam(net.parameters(), 0.05, weight_decay=0.01)


def both_step(trainer, net, optimizer, batches=DATA[:2], loss_fn=torch_loss):
    for batch in batches:
        assert_close(trainer.step(batch).loss, torch_step(net, optimizer, batch, loss_fn), 1e-9)
    assert_same_weights(trainer.model, net)
    assert_same_optimizer(trainer.optimizer_state, optimizer)


class Wide(nn.Module):
    """A real and a complex parameter for each of many groups."""

    def __init__(self, groups):
        super().__init__()
        torch.manual_seed(0)
        self.real = nn.ParameterList(torch.randn(4).double() for _ in range(groups))
        self.complex = nn.ParameterList(torch.randn(4, dtype=torch.cdouble) for _ in range(groups))

    def forward(self, x):
        waves = (x * torch.stack(list(self.complex))[:, None]).sum(2).abs()
        return (torch.sin(x @ torch.stack(list(self.real), 1)) + waves.T).mean(1)


SHARED = [{}, {"maximize": True, "weight_decay": 0.1, "lr": torch.tensor(0.03, dtype=torch.double)}]
OPTIONS = {
    optim.SGD: [{}, {"momentum": 0.9, "dampening": 0.3}, {"momentum": 0.8, "nesterov": True}],
    optim.Adam: [{"betas": (0.0, 0.5), "eps": 0.1}, {"amsgrad": True, "betas": (0.8, 0.6)}],
    optim.AdamW: [{}, {"amsgrad": True}],
    optim.RMSprop: [{}, {"momentum": 0.7}, {"centered": True, "alpha": 0.8, "eps": 0.01}],
    optim.Adagrad: [{}, {"lr_decay": 0.2, "eps": 0.1}],
}


@pytest.mark.parametrize("kind", OPTIONS)
def test_every_option_equals_pytorch_over_many_steps(kind, compilations):
    options = [{**own, **shared} for own in OPTIONS[kind] for shared in SHARED]

    def make_optimizer(net):
        parameters = zip(net.real, net.complex, options, strict=True)
        groups = [{"params": [a, b], **copy.deepcopy(own)} for a, b, own in parameters]
        extra = {"initial_accumulator_value": 0.3} if kind is optim.Adagrad else {}
        return kind(groups, lr=0.01, **extra)

    trainer, _, _, net, optimizer = pair(
        make_optimizer, lambda: Wide(len(options)), lambda model, batch: model(batch[0])
    )
    both_step(trainer, net, optimizer, DATA * 7, lambda net, b: net(torch.tensor(b[0])).mean())
    assert len(compilations) == 1


@settings(max_examples=3)
@given(st.sampled_from(list(OPTIONS)), st.integers(1, 8), st.randoms(use_true_random=True))
def test_numbers_may_change_before_any_step(kind, devices, random):
    trainer, _, ours, net, theirs = pair(
        lambda net: kind([{"params": [net.w1]}, {"params": net.bn.parameters()}], 0.01),
        devices=range(devices),
    )
    for batch in DATA * 2:
        for one, other in zip(ours.param_groups, theirs.param_groups, strict=True):
            numbers = ["lr", "weight_decay", "eps", "alpha", "lr_decay", "dampening"]
            new = {name: random.uniform(0.001, 0.2) for name in numbers if name in one}
            new |= {"betas": (random.random(), random.random())} if "betas" in one else {}
            new |= {"momentum": random.choice([0, 0.5, 0.9])} if kind is optim.SGD else {}
            one.update(new)
            other.update(new)
        trainer.step(batch)
        torch_step(net, theirs, batch)
    assert_same_weights(trainer.model, net)


def test_float32_keeps_its_digits_where_beta_is_near_one():
    def make_net():
        net = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(net.weight)
        return net

    with jax.enable_x64(False):
        trainer = pair(
            lambda net: optim.Adam(net.parameters(), 1.0, (0.9, 0.99999)),
            make_net,
            lambda m, x: m(x),
        )[0]
        trainer.step(np.ones((3, 1), np.float32))
        assert_close(trainer.model.weight[...], [[-1.0]], 1e-6)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        names = "first second never detached compared metric zero rounded frozen outside"
        for name in names.split():
            setattr(self, name, nn.Linear(4, 3, bias=False).double())
        self.tied = nn.Linear(4, 3, bias=False)
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)

    def forward(self, x, task):
        y = self.first(x) + self.tied(x).tanh() if task == "first" else self.second(x)
        y = y + self.detached(x).detach() + (self.compared(x) > 0) + self.frozen(x)
        return y + 0 * self.zero(x) + self.rounded(x).round() + self.outside(x), self.metric(x)


@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW])
def test_unused_parameters_are_skipped_and_each_counts_its_own_steps(kind):
    def loss_fn(model, batch):
        y, metric = model(*batch)
        return y**2, {"metric": metric}

    def make_optimizer(net):
        chosen = [p for name, p in net.named_parameters() if not name.startswith("outside")]
        extra = {"momentum": 0.9, "dampening": 0.5} if kind is optim.SGD else {}
        return kind(chosen, 0.01, weight_decay=0.5, **extra)

    trainer, _, _, net, optimizer = pair(make_optimizer, Branches, loss_fn)
    tasks = ["first", "first", "second", "first", "second"]
    batches = [(x, task) for (x, _), task in zip(DATA, tasks, strict=False)]
    both_step(
        trainer, net, optimizer, batches, lambda n, b: n(torch.tensor(b[0]), b[1])[0].pow(2).mean()
    )
    assert len(trainer.optimizer_state["state"]) == 4


SCHEDULERS = {
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=20),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2, mode="triangular2"),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0, factor=0.7),
    "sequence": lambda o: lr_scheduler.SequentialLR(
        o,
        [
            lr_scheduler.LambdaLR(o, lambda step: (step + 1) / 2),
            lr_scheduler.MultiStepLR(o, [3]),
            lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
        ],
        [2, 7],
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_is_stepped_and_saved(name, tmp_path, compilations):
    def new_trainer(devices):
        optimizer = adam(net := new_net())
        scheduler = SCHEDULERS[name](optimizer)
        return Trainer(net, optimizer, cross_entropy, scheduler=scheduler, devices=devices)

    trainer = new_trainer([0, 1])
    for batch in DATA[:4]:
        trainer.step(batch)
    trainer.save(tmp_path)
    trainer = new_trainer([0, 1, 2])
    trainer.restore(tmp_path)
    for batch in DATA[4:] + DATA:
        trainer.step(batch)

    optimizer = adam(net := new_net())
    scheduler = SCHEDULERS[name](optimizer)
    for batch in DATA * 2:
        loss = torch_step(net, optimizer, batch)
        scheduler.step(loss) if name == "plateau" else scheduler.step()
    assert_same_weights(trainer.model, net)
    assert_same_optimizer(trainer.optimizer_state, optimizer)
    assert len(compilations) == 2


def test_two_schedulers_of_one_class_are_told_apart_by_their_settings(tmp_path):
    def build(*sizes):
        optimizer = adam(net := new_net())
        schedulers = [lr_scheduler.StepLR(optimizer, size) for size in sizes]
        optimizer.step()
        return Trainer(net, optimizer, cross_entropy, devices=[0]), schedulers

    for sizes in ((2, 3), (2, 2)):
        trainer, schedulers = build(*sizes)
        schedulers[1].step()
        trainer.save(folder := tmp_path / str(sizes[1]))
    trainer, schedulers = build(3, 2)
    trainer.restore(tmp_path / "3")
    assert [scheduler.last_epoch for scheduler in schedulers] == [1, 0]
    with pytest.raises(CheckpointError, match="several StepLRs with the same settings"):
        trainer.restore(folder)


def test_a_recipe_in_callbacks_equals_pytorch_across_a_resume(tmp_path):
    def build():
        net = new_net()
        net.w1.requires_grad_(False)
        optimizer = optim.AdamW([net.w2], 0.05)
        steps = lr_scheduler.StepLR(optimizer, 3, 0.5)

        def end_epoch(epoch):
            steps.step()
            if epoch == 1:
                optimizer.add_param_group({"params": net.w1.requires_grad_(), "lr": 0.01})
            net.w2.requires_grad_(epoch != 2)

        return net, optimizer, end_epoch

    def fit(epochs):
        net, optimizer, end_epoch = build()
        trainer = Trainer(net, optimizer, cross_entropy, devices=[0, 1], clip_grad_norm=0.1)
        options = {"checkpoints": tmp_path, "progress": False}
        trainer.fit(DATA[:2], epochs, on_epoch=lambda t, _: end_epoch(t.epochs), **options)
        return trainer

    fit(2)
    trainer = fit(4)
    net, optimizer, end_epoch = build()
    for epoch in range(1, 5):
        for batch in DATA[:2]:
            net.zero_grad()
            torch_loss(net, batch).backward()
            assert nn.utils.clip_grad_norm_([net.w1, net.w2], 0.1) > 0.1
            optimizer.step()
        end_epoch(epoch)
    assert_same_weights(trainer.model, net)
    torch.testing.assert_close(trainer.optimizer_state["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad])
def test_a_run_moves_from_pytorch_and_back_and_here_again(kind):
    def build():
        net, extra = new_net(), {"momentum": 0.9, "dampening": 0.5} if kind is optim.SGD else {}
        return net, kind(net.parameters(), 0.05, **extra)

    (net, optimizer), reference = build(), build()
    for batch in DATA[:2]:
        torch_step(net, optimizer, batch)
        torch_step(*reference, batch)
    trainer = Trainer(torch_bridge.convert(net), optimizer, cross_entropy, devices=[0, 1])
    both_step(trainer, *reference)
    assert_same_optimizer(optimizer.state_dict(), reference[1])

    elsewhere = build()
    elsewhere[0].load_state_dict(net.state_dict())
    elsewhere[1].load_state_dict(trainer.optimizer_state)
    for loop, batch in itertools.product([(net, optimizer), elsewhere, reference], DATA[:2]):
        torch_step(*loop, batch)
    assert_same_optimizer(optimizer.state_dict(), reference[1])
    assert_same_optimizer(elsewhere[1].state_dict(), reference[1])

    both_step(trainer, *reference)
    both_step(Trainer(trainer.model, optimizer, cross_entropy, devices=[0, 1]), *reference)


def test_a_new_layer_trains_once_it_is_in_a_group():
    def make_net():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3)).double()

    trainer, _, ours, net, theirs = pair(adam, make_net)
    both_step(trainer, net, theirs)
    net[1] = nn.Linear(5, 3).double()
    trainer.model[1] = head = copy.deepcopy(net[1])
    ours.add_param_group({"params": head.parameters()})
    theirs.add_param_group({"params": net[1].parameters()})
    for batch in DATA[:2]:
        trainer.step(batch)
        torch_step(net, theirs, batch)
    assert_same_weights(trainer.model, net)


class Custom(optim.Adam):
    pass


def hooked(net):
    optimizer = adam(net)
    optimizer.register_step_pre_hook(lambda *_: None)
    return {"optimizer": optimizer}


def scheduled(make):
    return lambda net: {"optimizer": (optimizer := adam(net)), "scheduler": make(optimizer)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda net: {"optimizer": optim.LBFGS(net.parameters())}, r"cannot run torch.*LBFGS"),
        (lambda net: {"optimizer": Custom(net.parameters())}, r"cannot run .*Custom"),
        (
            lambda net: {"optimizer": adam(new_net())},
            r"Parameter 0 .*\(4, 5\), is not in the model",
        ),
        (lambda net: {"model": nnx.Linear(4, 3, rngs=nnx.Rngs(0))}, "is not in the model"),
        (hooked, "step hook"),
        (lambda net: {"scheduler": lr_scheduler.StepLR(adam(net), 1)}, "StepLR is not"),
        (lambda net: {"optimizer": optax.sgd(1), "scheduler": jnp.cos}, r"optax.adam\(schedule\)"),
        (scheduled(lambda o: lr_scheduler.ReduceLROnPlateau(o, "max")), "mode is 'max'"),
        (lambda net: {"clip_grad_norm": -1}, "between 0 and inf, but is -1"),
        (lambda net: {"ema": 1.5}, "between 0 and 1, but is 1.5"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(arguments, message):
    net = new_net()
    with pytest.raises((TypeError, ValueError), match=message):
        Trainer(
            **{"model": net, "optimizer": adam(net), "loss_fn": cross_entropy, **arguments(net)}
        )


def test_a_bad_change_to_the_optimizer_loses_nothing(tmp_path):
    trainer, _, ours, net, theirs = pair(adam)
    both_step(trainer, net, theirs)
    ours.add_param_group({"params": nn.Parameter(torch.zeros(2))})
    with pytest.raises(ValueError, match=r"group 1, of shape \(2,\), is not in the model"):
        trainer.step(DATA[0])
    ours.param_groups.pop()
    ours.param_groups[0]["lr"] = float("nan")
    with pytest.raises(ValueError, match="'lr': nan"):
        trainer.step(DATA[0])
    ours.param_groups[0]["lr"] = 0.05
    pair(lambda net: optim.SGD(net.parameters()))[0].save(tmp_path)
    with pytest.raises(CheckpointError, match="its optimizer is SGD, and this one is Adam"):
        trainer.restore(tmp_path)
    both_step(trainer, net, theirs)
