"""A wrapper stands in for its module: attributes, overrides, threads and adaptors."""

import copy
import pickle
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from twins import (
    assert_close,
    assert_same_state,
    cross_entropy,
    rows,
    sgd,
    torch_loss,
    twins,
)

import jaxsync
import torch_bridge
from jaxsync import DataParallel, ForwardAdaptor

pytestmark = pytest.mark.usefixtures("x64")

Pair = namedtuple("Pair", "first second")


class Forwarding(DataParallel):
    """As people write it for torch."""

    def __init__(self, module):
        super().__init__(module, [0, 1])
        self.own = 1

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.module, name)


@pytest.mark.parametrize("wrap", [DataParallel, Forwarding])
def test_attributes_are_forwarded(backend, wrap):
    net, model = twins(backend)
    parallel, x = wrap(model), rows(3)[0]
    assert parallel.module is model and parallel.w1 is model.w1 and parallel.num_classes == 3
    assert "encode" in dir(parallel) and not hasattr(model, "own")
    assert_close(parallel.encode(x), net.encode(torch.tensor(x)))
    with pytest.raises(AttributeError, match="no_such_thing"):
        _ = parallel.no_such_thing

    parallel.num_classes, parallel.new, parallel.dim = 7, "value", 0
    assert (model.num_classes, model.new, hasattr(model, "dim")) == (7, "value", False)
    for clone in (copy.deepcopy(parallel), pickle.loads(pickle.dumps(parallel))):
        assert type(clone) is wrap and clone.num_classes == 7 and clone.module is not model
        assert_close(clone(x), copy.deepcopy(net)(torch.tensor(x)))
    assert_same_state(model, net)


def test_an_assignment_in_forward_is_never_lost():
    class Counting(nnx.Module):
        def __init__(self, calls):
            self.calls = calls

        def __call__(self, x):
            self.calls = self.calls + 1
            return x

    for zero in (0, jnp.zeros((), int)):
        parallel = DataParallel(Counting(zero))
        parallel(parallel(np.ones(2)))
        assert parallel.calls == 2

    class Growing(nnx.Module):
        def __call__(self, x):
            self.last = nnx.Variable(x.sum())
            return x

    with pytest.raises(ValueError, match=r"assigned `module.last`.*nnx.Variable"):
        DataParallel(Growing())(np.ones(2))


def test_an_assignment_in_a_torch_forward_reaches_the_module():
    class Remembering(torch.nn.Module):
        def forward(self, x):
            self.width = x.shape[1]
            return x * self.width

    parallel = DataParallel(Remembering())
    for width in (3, 3, 2):
        assert_close(parallel(np.ones((2, width))), np.full((2, width), width))
        assert parallel.width == width


def test_calls_from_several_threads_lose_no_update(backend):
    net, model = twins(backend)
    parallel, x = DataParallel(model, range(4)), rows(6)[0]
    with ThreadPoolExecutor(4) as pool:
        shapes = pool.map(lambda i: parallel(x).shape if i % 2 else parallel.w2.shape, range(12))
    assert set(shapes) == {(6, 3), (5, 3)}
    for _ in range(6):
        net(torch.tensor(x))
    assert_same_state(model, net)


def test_each_step_can_be_overridden(backend):
    class Unbalanced(DataParallel):
        def scatter(self, inputs, kwargs, device_ids):
            return [(inputs[0][:1],), (inputs[0][1:],)], [{}, {}]

        def parallel_apply(self, replicas, inputs, kwargs):
            return [-y for y in super().parallel_apply(replicas, inputs, kwargs)]

        def gather(self, outputs, output_device):
            return [len(y) for y in outputs], super().gather(outputs, output_device)

    net, model = twins(backend)
    x = rows(5)[0]
    sizes, y = Unbalanced(model)(x)
    assert sizes == [1, 4]
    assert_close(y, -net(torch.tensor(x)))


def test_a_torch_module_is_converted_and_its_weights_come_back():
    net, _ = twins("torch")
    parallel, x = DataParallel(net), torch.tensor(rows(5)[0])
    parallel(x)
    assert net.bn.num_batches_tracked == 0
    net.load_state_dict(torch_bridge.state_dict(parallel))
    assert_same_state(parallel.module, net)


def test_a_trainer_takes_a_wrapped_model(backend):
    net, model = twins(backend)
    trainer = jaxsync.Trainer(DataParallel(model), sgd(), cross_entropy, devices=[0, 1])
    assert_close(trainer.step(rows(5)).loss, torch_loss(net, rows(5)))


@pytest.mark.parametrize("source", ["flax", "converted", "torch"])
def test_an_adaptor_runs_another_method_in_parallel(source):
    net, model = twins("flax" if source == "flax" else "torch")
    inner = copy.deepcopy(net) if source == "torch" else model
    adaptor, x = ForwardAdaptor(inner, "encode"), torch.tensor(rows(5)[0])
    assert (adaptor.module, adaptor.name) == (inner, "encode")
    assert isinstance(adaptor, torch.nn.Module if source == "torch" else nnx.Module)
    parallel = DataParallel(adaptor, range(3))
    assert_close(parallel(x), net.encode(x))
    assert_same_state(parallel.module.module if source == "torch" else model, net)
    assert_close(parallel.eval()(x), net.eval().encode(x))
    for name in ("decode", "num_classes"):
        with pytest.raises(ValueError, match=name):
            ForwardAdaptor(inner, name)


def test_a_torch_adaptor_works_in_torchs_wrapper():
    net, _ = twins("torch")
    x = torch.tensor(rows(5)[0])
    assert_close(torch.nn.DataParallel(ForwardAdaptor(net, "encode"))(x).detach(), net.encode(x))
