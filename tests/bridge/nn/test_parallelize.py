"""`parallelize`, and the other ways in that keep the objects which a program has built."""

import copy
import functools
import inspect
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from bridge.bridge_support import Lambda, randn, randomized
from bridge.nn.wrapper_support import assert_alike, assert_same, block, in_jax, steps, weighted_sum
from torch import nn

import torch_bridge
from torch_bridge.nn import (
    DataParallel,
    SyncBatchNorm,
    SynchronizedBatchNorm1d,
    data_parallel,
    explain,
    parallelize,
    patch_replication_callback,
    patch_sync_batchnorm,
    set_sbn_eps_mode,
)

X = randn(7, 3)
on_three = functools.partial(parallelize, device_ids=[0, 1, 2])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = block()

    def forward(self, x, labels=None):
        return self.layers(x)

    def generate(self, x):
        return self(self.forward(self.layers(x)))

    def twice(self, x):
        return self(self(x))

    def slopes(self, x):
        return torch.func.jacrev(self.layers[0])(x)

    def pickled(self):
        return pickle.dumps(self)


def test_the_module_stays_what_it_was():
    net = Net()
    keys, signature = list(net.state_dict()), inspect.signature(net.forward)
    assert on_three(on_three(net)) is net and type(net) is Net
    assert (list(net.state_dict()), inspect.signature(net.forward)) == (keys, signature)
    with pytest.raises(TypeError, match="Module"):
        parallelize(len)


def test_hooks_and_wrappers_of_forward_run_once():
    def program(model, net):
        net.register_forward_pre_hook(lambda module, x: (2 * x[0],))
        inner = net.forward.__func__
        doubled = functools.wraps(inner)(lambda self, x: 2 * inner(self, x))
        net.forward = types.MethodType(doubled, net)  # as Accelerate does
        twin = copy.deepcopy(net)
        return steps(X)(net, net), twin(X), inspect.signature(net.forward)

    assert in_jax(assert_same(Net, program, on_three)) == ["(top)"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_parallel_on_its_own_weights(duplicate):
    net = on_three(randomized(Net()))
    twin = duplicate(net)
    twin(X)
    assert "on 3 devices" in explain(twin) and "has not run" in explain(net)
    assert (net.layers[1].num_batches_tracked, twin.layers[1].num_batches_tracked) == (0, 1)


def test_a_shallow_copy_has_its_own_mode():
    net = on_three(Lambda(lambda self, x: self.layer(x) * self.training, layer=nn.Linear(3, 1)))
    assert not copy.copy(net).eval()(X.float()).any() and net(X.float()).all()


class Torchs(nn.DataParallel):
    def gather(self, outputs, output_device):
        return torch.cat(list(outputs))


def patched(wrapper):
    patch_replication_callback(wrapper)
    return pickle.loads(pickle.dumps(wrapper)) and wrapper


WAYS_IN = {
    "torch's wrapper around it": lambda net: nn.DataParallel(on_three(net)),
    "a subclass around it": lambda net: Torchs(on_three(net)),
    "our wrapper around it": lambda net: DataParallel(on_three(net)),
    "given torch's wrapper": lambda net: on_three(nn.DataParallel(net)),
    "torch's wrapper, patched": lambda net: patched(nn.DataParallel(net)),
    "a subclass, patched": lambda net: patched(Torchs(net)),
    "the function": lambda net: functools.partial(data_parallel, net, device_ids=[0, 1, 2]),
}


@pytest.mark.parametrize("wrap", WAYS_IN.values(), ids=WAYS_IN)
def test_other_ways_in(wrap):
    def program(model, net):
        outputs = steps(X)(model, net)
        assert model is net or "Whole run: 2 calls in JAX" in explain(net)
        return outputs

    assert_same(Net, program, wrap)


@pytest.mark.parametrize("wrap", [on_three, None])
def test_methods_go_through_it(wrap):
    def program(model, net):
        weighted_sum(output := model.generate(X)).backward()
        return output

    model = assert_same(Net, program, wrap)
    assert in_jax(model) == ["layers", "(top)"]
    model.twice(X)
    assert in_jax(model) == ["(top)"]


def test_a_method_may_transform_or_save_the_module(falls_back):
    falls_back("torch.func")
    model = assert_same(Net, lambda model, net: model.slopes(X))
    saved = model.pickled()
    assert b"torch_bridge" not in saved
    assert_alike(pickle.loads(saved)(X), model.module(X))


def test_the_members_of_a_container_are_parallel():
    models = on_three(randomized(nn.ModuleDict({"a": block(), "b": block()})))
    models["a"](X)
    assert explain(models).startswith("All of Sequential ran in JAX")


def test_an_optimizer_in_the_module_is_no_part_of_the_signature(falls_back):
    falls_back("uses a SGD")

    def forward(self, x, reads):
        return self.layer(x) * (self.optimizer.param_groups[0]["lr"] if reads else 1)

    @torch.no_grad()
    def program(model, net):
        net.optimizer, outputs = torch.optim.SGD(net.parameters()), []
        for step in range(6):
            net.optimizer.param_groups[0]["lr"] = step
            outputs += model(X, True), model(X, False)
        return outputs

    assert in_jax(assert_same(lambda: Lambda(forward, layer=block()), program, on_three)) == [
        "(top)"
    ]


def test_what_forward_does_to_an_optimizer_is_done(falls_back):
    falls_back("uses a SGD")

    def program(model, net):
        net.optimizer = torch.optim.SGD(net.parameters())
        for _ in range(2):
            weighted_sum(model(X)).backward()

    def forward(self, x):
        self.optimizer.zero_grad()
        return self.layer(x)

    assert_same(lambda: Lambda(forward, layer=block()), program)


def test_it_can_still_be_converted():
    net = on_three(nn.Linear(3, 2))
    expected = F.linear(X.float(), net.weight, net.bias).detach()
    found = torch_bridge.convert(net)(X.float().numpy())
    torch.testing.assert_close(torch.tensor(found.tolist()), expected)


def summed(self, x, num_items_in_batch=None, count=None):
    return self.layer(x).square().sum() / (num_items_in_batch if count is None else count)


@pytest.mark.parametrize("rows", [2, 7])
def test_a_token_count_for_each_replica(rows):
    net = randomized(Lambda(summed, layer=nn.Linear(3, 1)))
    counts = torch.full((2, 1), 5.0).double()
    loss = DataParallel(net, [0, 1])(X[:rows], num_items_in_batch=counts)
    assert_alike(loss.mean() * 2, net(X[:rows], 5))


@pytest.mark.parametrize("wrap", [lambda net: parallelize(net, [0, 1]), DataParallel])
@pytest.mark.parametrize(
    "forward",
    [lambda self, x, n: summed(self, x, n), lambda self, x, n: self.layer(x) * n.view(())],
    ids=["returns a number for each", "fails on all"],
)
def test_any_argument_with_an_entry_for_each_replica(forward, wrap):
    def program(model, net):
        net.register_forward_pre_hook(lambda module, x: (2 * x[0], x[1]))
        if net.is_bare:
            return [torch.cat([net(X[:4], counts[:1]), net(X[4:], counts[1:])])] * 2
        return [model(X, counts), model(X, counts)]

    def marked(net):
        net.is_bare = False
        return DataParallel(net, [0, 1]) if wrap is DataParallel else wrap(net)

    counts = torch.tensor([3.0, 5.0])
    assert_same(lambda: Lambda(forward, layer=nn.Linear(3, 3), is_bare=True), program, marked)


@pytest.mark.parametrize("overrides", [False, True])
def test_a_short_last_batch_keeps_an_entry_for_each_replica(overrides):
    class Gathering(DataParallel):
        def gather(self, outputs, device):
            return super().gather(outputs, device)

    net, counts = randomized(Lambda(summed, layer=nn.Linear(3, 1))), randn(2)
    model = (Gathering if overrides else DataParallel)(net, [0, 1])
    with torch.no_grad():
        for x in (X[:4], X[:2], X[:1]):
            expected = [net(rows, n) for rows, n in zip(x.chunk(2), counts, strict=False)]
            assert_alike(model(x, counts), torch.stack(expected))


def test_class_weights_are_not_taken_for_the_replicas():
    def forward(self, x, labels, weights):
        return F.cross_entropy(self.layer(x), labels, weights)

    program = steps(X, torch.arange(7) % 3, randn(3).abs(), count=1)
    assert_same(lambda: Lambda(forward, layer=nn.Linear(3, 3)), program)


def test_a_number_for_each_entry_may_be_one_for_each_group_of_rows():
    def forward(self, x, sizes):
        return F.dropout(self.layer(2 * x.add_(1)))[:6].view(3, 2).sum(1) / sizes

    program = steps(X, randn(3), count=1)
    assert_same(lambda: Lambda(forward, layer=nn.Linear(3, 1)), program)


def test_the_eps_mode_clamp():
    x = (X * torch.tensor([1.0, 0.01, 0.0])).requires_grad_()
    layer = randomized(SynchronizedBatchNorm1d(3, eps=1e-2))
    model = DataParallel(layer, [0, 1])
    plus = model(x)
    try:
        set_sbn_eps_mode("clamp")
        found = model(x)
    finally:
        set_sbn_eps_mode("plus")
    centered, variance = x - x.mean(0), x.var(0, unbiased=False)
    for y, divisor in ((plus, variance + 1e-2), (found, variance.clamp(1e-2))):
        expected = centered / divisor.sqrt() * layer.weight + layer.bias
        slopes = [torch.autograd.grad(weighted_sum(z), x, retain_graph=True) for z in (y, expected)]
        assert_alike([y, slopes[0]], [expected, slopes[1]])
    with pytest.raises(ValueError, match="'minus'"):
        set_sbn_eps_mode("minus")


def test_the_layers_by_other_names():
    with pytest.raises(KeyError), patch_sync_batchnorm():
        net = block()
        raise KeyError
    assert (type(net[1]), type(block()[1])) == (SynchronizedBatchNorm1d, nn.BatchNorm1d)
    assert type(SyncBatchNorm.convert_sync_batchnorm(net)[1]) is SyncBatchNorm
