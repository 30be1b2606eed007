"""A torch loss that runs at every step runs its model again only where that could matter."""

import collections
import copy
import itertools
import sys

import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
from bridge.bridge_support import assert_close, assert_same_state, randn
from torch import nn

from jaxsync import Trainer
from jaxsync.extend import Watch
from torch_bridge import convert, function
from torch_bridge._module import functions
from torch_bridge._module.repeated import RepeatedCalls

X, LABELS = randn(5, 2, 3, dtype=torch.float32), torch.tensor([0, 1, 2, 1, 0])
OPTIONS = {"gain": 1.0}


class Net(nn.Module):
    def __init__(self, p=0.0):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, 1, 1, bias=False), nn.BatchNorm1d(1)
        self.table, self.p = nn.Embedding(3, 3), p

    def forward(self, x, labels):
        x = F.dropout(self.norm(self.conv(x)).tanh(), self.p).flatten(1)
        return {"logits": x * OPTIONS["gain"] + self.table(labels) * torch.tensor([1, 2, 3])}


def mixup(rng, penalty=False):
    def loss_fn(model, batch):
        (x, y), share = batch, rng.beta(2, 2)
        x = (share * x + (1 - share) * x.flip(0)).requires_grad_(penalty)
        loss = F.cross_entropy(model(x, y)["logits"], y)
        if penalty:
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        return loss

    return loss_fn


@pytest.fixture
def runs():
    """Counts the runs of functions by name, in a way that they cannot see."""
    counts, before = collections.Counter(), sys.gettrace()
    sys.settrace(lambda frame, *_: counts.update([frame.f_code.co_qualname]))
    yield counts
    sys.settrace(before)


def test_the_model_is_captured_and_traced_only_until_it_is_kept(runs, compilations, monkeypatch):
    net, work = Net(), []
    reference, loss_fn = copy.deepcopy(net), mixup(np.random.default_rng(0), penalty=True)
    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    again = function(mixup(np.random.default_rng(0), penalty=True))
    trainer = Trainer(net, optax.sgd(0.1), again, devices=[0, 1])
    for step in range(7):
        monkeypatch.setitem(OPTIONS, "gain", 2.0 if step == 6 else 1.0)
        optimizer.zero_grad()
        (expected := loss_fn(reference, (X, LABELS))).backward()
        optimizer.step()
        runs.clear()
        assert_close(trainer.step((X, LABELS)).loss, expected, tolerance=1e-4)
        work.append((runs["Net.forward"], len(compilations)))
    assert work[3] == work[5] == (0, 2) and work[6][0] == 1
    assert_same_state(trainer.model, reference, 1e-4)


@pytest.mark.sweep
def test_draws_and_checks_are_those_of_a_model_that_runs(runs, monkeypatch):
    def losses():
        loss_fn = function(mixup(np.random.default_rng(0)))
        trainer = Trainer(copy.deepcopy(model), optax.sgd(0.1), loss_fn, devices=[0, 1])
        found = [runs.clear() or float(trainer.step((X, LABELS)).loss) for _ in range(6)]
        work = bool(runs["Net.forward"]), bool(runs["convolution"])  # in torch, and in JAX
        with pytest.raises(IndexError, match="no row of a table"):
            for labels in (LABELS + 1, *[LABELS] * 4):  # the trainer reports it some steps later
                trainer.step((X, labels))
        return found, work

    model = convert(Net(0.5))
    kept, work = losses()
    monkeypatch.setattr(RepeatedCalls, "__call__", lambda _, original, *args: original(*args))
    assert work == (False, False) and losses() == (kept, (True, True))


def in_eval_mode(model, x):
    model.eval()
    y = model(x)
    model.train()
    return y


def with_a_hook(model, x):
    seen = []
    with model[0].register_forward_hook(lambda _, args, y: seen.append(y)):
        return model(x) + seen[0]


def with_a_global_hook(model, x):
    with nn.modules.module.register_module_forward_hook(lambda _, args, y: y + 1):
        return model(x)


def frozen(model, x):
    y = model.requires_grad_(False)(x)
    model.requires_grad_()
    return y + model(x)


def with_other_weights(model, x):
    return torch.func.functional_call(model, {"0.weight": model[0].weight * 2}, x)


CHANGES = [
    *(in_eval_mode, with_a_hook, with_a_global_hook, frozen, with_other_weights),
    lambda model, x: torch.no_grad()(model)(x) * model[0].weight.sum(),
    lambda model, x: torch.autocast("cpu")(model)(x).float(),
    lambda model, x: model(model(x).mul_(2)) + model(x),
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_kept_call_is_not_taken_for_another(change, runs, monkeypatch):
    """Compares graphs, so that nothing is compiled."""

    def graphs(model):
        calls = itertools.chain([lambda model, x: model(x)] * 3, [change] * 3)
        loss_fn, found = function(lambda model, x: call(model, x * 2)), []
        for call in calls:  # noqa: B007
            with Watch({}):
                found.append(loss_fn(model, X[:, 0]).lowered.signature(sites=False))
        return found

    monkeypatch.setattr(functions, "replay", lambda captured, *_: captured)
    model = convert(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
    kept = graphs(model)
    assert runs["RepeatedCalls._repeat"] and kept[2] != kept[3]
    monkeypatch.setattr(RepeatedCalls, "__call__", lambda _, original, *args: original(*args))
    assert kept == graphs(model)
