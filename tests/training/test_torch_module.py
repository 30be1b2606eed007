"""With a torch optimizer, the user's own module is trained, and edits to it apply."""

import copy
import gc
import io
import pickle

import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch import nn
from torch.nn.utils import prune
from torch.optim import swa_utils

import torch_bridge
from jaxsync import Trainer
from torch_bridge._module import twin

pytestmark = pytest.mark.usefixtures("x64")

_GENERATOR = torch.Generator().manual_seed(0)
X, Y = (torch.randn(5, size, generator=_GENERATOR).double() for size in (3, 2))


def loss_fn(model, batch):
    return ((model(batch[0]) - batch[1]) ** 2).mean()


def new_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.BatchNorm1d(4), nn.Linear(4, 2)).double()


class Run:
    """A module and its optimizer, stepped by a trainer or by PyTorch."""

    def __init__(self, in_jax, model=lambda net: net):
        self.net = new_net()
        self.optimizer = torch.optim.Adam(self.net.parameters(), 0.05)
        self.trainer = in_jax and Trainer(model(self.net), self.optimizer, loss_fn, devices=[0, 1])

    @property
    def model(self):
        return self.trainer.model if self.trainer else self.net

    def step(self, count=1):
        for _ in range(count):
            self.trainer.step((X, Y)) if self.trainer else self.torch_step()
        return self

    def torch_step(self):
        self.optimizer.zero_grad()
        loss_fn(self.net, (X, Y)).backward()
        self.optimizer.step()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


def assert_same(ours, theirs):
    assert_equal(ours.net.state_dict(), theirs.net.state_dict())
    assert_equal(torch_bridge.state_dict(ours.trainer.model), theirs.net.state_dict())
    states = (
        [run.optimizer.state.get(weight, {}) for weight in run.net.parameters()]
        for run in (ours, theirs)
    )
    assert_equal(*states)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated", "ignore:To copy construct")
def test_every_way_of_looking_finds_the_trained_weights():
    ours, theirs = Run(True), Run(False)
    looks = [
        lambda run, held: saved(run.net.state_dict()),
        lambda run, held: saved(run.net).state_dict(),
        lambda run, held: copy.deepcopy(run.net).state_dict(),
        lambda run, held: run.net(X).detach(),
        lambda run, held: nn.utils.parameters_to_vector(run.net.parameters()).detach(),
        lambda run, held: [buffer.tolist() for buffer in run.net.buffers()],
        lambda run, held: torch.tensor(run.net[0].weight),
        lambda run, held: nn.Parameter(run.net[3].bias).tolist(),
        lambda run, held: torch.jit.script(run.net)[3].weight.tolist(),
        lambda run, held: torch.stack([held, held]).detach(),
        lambda run, held: copy.deepcopy(held),
        lambda run, held: pickle.loads(pickle.dumps(held)),
        lambda run, held: run.optimizer.param_groups[0]["params"][1].tolist(),
        lambda run, held: run.optimizer.state[held]["exp_avg"],
        lambda run, held: copy.deepcopy(run.optimizer).state_dict()["state"],
        lambda run, held: torch_bridge.state_dict(torch_bridge.convert(run.net)),
    ]
    held = [run.net[0].weight for run in (ours, theirs)]
    for look in looks:
        seen = [look(run.step(), own) for run, own in zip((ours, theirs), held, strict=True)]
        assert_equal(*seen)
        assert type(seen[0]) is type(seen[1])
    assert_same(ours, theirs)


def test_weights_are_copied_only_when_they_are_looked_at(monkeypatch, compilations):
    copied, fill = [], twin.Twin._fill
    monkeypatch.setattr(twin.Twin, "_fill", lambda *args: copied.append(1) or fill(*args))
    run = Run(True)
    weight = run.net[0].weight
    copied.clear()
    for _ in range(3):
        run.step().optimizer.zero_grad()
        assert weight.requires_grad and weight.device.type == "cpu" and weight.numel() == 12
    assert not copied
    weight.sum(), run.net[0].weight.sum()
    assert len(copied) == 1
    run.net.state_dict(), run.optimizer.state_dict()
    run.step(3)
    assert len(copied) == len(run.net.state_dict()) and len(compilations) == 1


def test_a_deep_model_is_not_walked_before_each_step(monkeypatch):
    net = nn.Sequential(*(nn.Linear(1, 1) for _ in range(200)))
    trainer = Trainer(net, torch.optim.SGD(net.parameters()), loss_fn, devices=[0])
    monkeypatch.setattr(twin, "fingerprint", lambda *_: 1 / 0)
    assert trainer.optimizer_state["state"] == {}  # which looks for edits, as a step does


def test_a_view_that_the_user_holds_follows_the_training():
    ours, theirs = Run(True), Run(False)
    views = [(r.net.state_dict(), r.net[3].weight.data[0].numpy()) for r in (ours, theirs)]
    for run, (_, row) in zip((ours, theirs), views, strict=True):
        run.step(2)
        row[:2] = 0
        run.step()
    assert_equal(*views)


def swap_head(run, model):
    torch.manual_seed(1)
    model[3] = nn.Sequential(nn.Linear(4, 2), nn.Tanh()).double()
    run.optimizer.add_param_group({"params": run.net[3].parameters()})


def rewind(run):
    weights, state = saved(run.net.state_dict()), saved(run.optimizer.state_dict())
    run.step()
    run.net.load_state_dict(weights)
    run.optimizer.load_state_dict(state)


def hook_for_a_step(run, model):
    with model[0].register_forward_hook(lambda layer, args, y: y * 2):
        run.step()


def average(run):
    averaged = swa_utils.AveragedModel(run.net)
    for _ in range(2):
        averaged.update_parameters(run.step().net)
    run.net.load_state_dict(averaged.module.state_dict())
    swa_utils.update_bn([X, X + 1], run.model)


EDITS = {
    "through data": lambda run: run.net[0].weight.data.clamp_(-0.1, 0.1),
    "new data": lambda run: setattr(run.net[3].bias, "data", torch.ones(2).double()),
    "statistics": lambda run: run.net[2].reset_running_stats(),
    "clear the state": lambda run: run.optimizer.state.clear(),
    "edit the state": lambda run: run.optimizer.state[run.net[0].bias]["exp_avg"].zero_(),
    "rewind": rewind,
    "step in torch": Run.torch_step,
    "average": average,
    "model's weights": lambda run: run.model.load_state_dict(new_net().state_dict()),
    "hook": lambda run: hook_for_a_step(run, run.net),
    "model's hook": lambda run: hook_for_a_step(run, run.model),
    "attribute": lambda run: setattr(run.net[2], "momentum", 0.7),
    "model's mode": lambda run: (run.model[2].eval(), setattr(run.net[2], "eps", 0.1)),
    "mode": lambda run: run.net[2].train(),
    "model's freeze": lambda run: setattr(run.model[3].weight, "requires_grad", False),
    "freeze": lambda run: run.net.requires_grad_()[0].requires_grad_(False),
    "prune": lambda run: prune.l1_unstructured(run.net[3], "weight", 3),
    "layer": lambda run: swap_head(run, run.net),
    "model's layer": lambda run: swap_head(run, run.model),
}


def test_each_edit_applies_at_the_next_step():
    ours, theirs = Run(True), Run(False)
    for name, edit in EDITS.items():
        for run in (ours, theirs):
            edit(run.step())
            run.step(2)
        assert_same(ours, theirs)
        assert flags(ours.net) == flags(ours.model) == flags(theirs.net), name


def flags(net):
    return [x.training for x in net.modules()], [x.requires_grad for x in net.parameters()]


def test_edits_to_both_sides_are_kept(tmp_path):
    run = Run(True, torch_bridge.convert).step()
    run.trainer.save(tmp_path)
    before = copy.deepcopy(run.net.state_dict())
    run.trainer.model[0].bias[...] = 1.0
    assert run.net[0].bias.tolist() == [1] * 4
    run.net[3].bias.data.fill_(2)
    assert run.trainer.model[3].bias[...].tolist() == [2] * 2
    assert run.trainer.model[0].bias[...].tolist() == [1] * 4
    run.step().trainer.restore(tmp_path)
    assert_equal(run.net.state_dict(), before)


def test_the_module_outlives_its_trainer_and_may_have_a_second():
    ours, theirs = Run(True), Run(False).step(5)
    second = Trainer(ours.step().net, ours.optimizer, loss_fn, devices=[0, 1])
    for trainer in (second, ours.trainer, second):
        trainer.fit([(X, Y)], progress=False)
    ours.step()
    ours.trainer = second = trainer = None
    gc.collect()
    assert_equal(ours.net.state_dict(), theirs.net.state_dict())


@pytest.mark.parametrize("options", [{}, {"micro_batches": 2, "clip_grad_norm": 0.05}])
def test_a_gradient_hook_gets_the_whole_batchs_gradient(options):
    def twice(model, batch):
        return loss_fn(model, batch) + loss_fn(model, (batch[0] * 2, batch[1]))

    def train(in_jax):
        net, mask = new_net()[:2].append(new_net()[3]), torch.ones(4).double()
        optimizer = torch.optim.SGD(net.parameters(), 0.5)
        net[2].weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        trainer = in_jax and Trainer(net, optimizer, twice, devices=range(3), **options)

        def step():
            if in_jax:
                return trainer.step((X, Y))
            optimizer.zero_grad()
            twice(net, (X, Y)).backward()
            nn.utils.clip_grad_norm_(net.parameters(), options.get("clip_grad_norm", 1e9))
            return optimizer.step()

        step()
        with net[0].bias.register_hook(lambda gradient: gradient * mask):
            step()
            mask[:2] = 0
            step()
        step()
        return net.state_dict()

    assert_equal(train(True), train(False))


def test_a_hook_that_would_never_run_raises_until_it_is_removed():
    ours, theirs = Run(True).step(), Run(False).step(3)
    handle = ours.net[0].weight.register_post_accumulate_grad_hook(print)
    with pytest.raises(torch_bridge.CaptureError, match=r"`0\.weight` has a hook on its gradient"):
        ours.step()
    handle.remove()
    for register in (
        ours.net[0].register_full_backward_hook,
        ours.optimizer.register_step_pre_hook,
    ):
        with register(print):
            for _ in range(2):
                with pytest.raises(ValueError, match="hook"):
                    ours.step()
    assert_same(ours.step(2), theirs)


def test_a_converted_part_of_a_flax_model_is_trained_and_its_frozen_copy_is_not():
    class Pair(nnx.Module):
        def __init__(self, net):
            self.a_teacher = torch_bridge.convert(net).requires_grad_(False)
            self.student = torch_bridge.convert(net)

        def __call__(self, x):
            return self.student(x) + 0 * self.a_teacher(x + 1)

    assert_equal(Run(True, Pair).step(2).net.state_dict(), Run(False).step(2).net.state_dict())


class Noting(nn.Linear):
    def forward(self, x):
        self.width = x.size(1)
        return super().forward(x)


def test_what_forward_assigns_reaches_the_module():
    net = Noting(3, 2).double()
    Trainer(net, torch.optim.SGD(net.parameters()), loss_fn, devices=[0, 1]).step((X, Y))
    assert net.width == 3


@pytest.mark.parametrize("side", ["net", "model"])
def test_a_layer_that_is_taken_out_keeps_its_training(side):
    ours, theirs = Run(True).step(), Run(False).step()
    head = ours.net[3]
    delattr(getattr(ours, side), "3")
    assert len(ours.model) == len(ours.net) == 3
    assert_equal(head.state_dict(), theirs.net[3].state_dict())


def test_an_edit_that_is_taken_back_reaches_the_module_too():
    net = Noting(3, 2)
    net.options = {"gain": 1}
    trainer = Trainer(net, torch.optim.SGD(net.parameters()), loss_fn)
    for gain in (2, 1):
        trainer.model.options["gain"] = gain
        assert trainer.model.options == net.options == {"gain": gain}


def test_with_optax_the_module_is_left_alone():
    net = new_net()
    trainer = Trainer(net, optax.sgd(0.1), loss_fn, devices=[0, 1])
    trainer.step((X, Y))
    assert_equal(net.state_dict(), new_net().state_dict())
    assert not np.array_equal(trainer.model[0].bias[...], net[0].bias.detach())
