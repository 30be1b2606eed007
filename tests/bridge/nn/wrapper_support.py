"""Runs one program on a bare module and on a wrapped twin, and compares all that it can see."""

import contextlib
import copy

import torch
from bridge.bridge_support import randn, randomized
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from jaxsync.extend import flatten
from torch_bridge.nn import DataParallel, explain


def block(inputs=3, outputs=3):
    return nn.Sequential(nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.Tanh())


def weighted_sum(output):
    """A loss that gives each float tensor in the output a random cotangent."""
    leaves = flatten(output, objects=True).leaves
    tensors = [x for x in leaves if torch.is_tensor(x) and x.requires_grad]
    return sum((x * randn(*x.shape, seed=i)).sum().real for i, x in enumerate(tensors))


def steps(*args, count=2, **kwargs):
    """A program of SGD steps, whose weight decay tells a missing gradient from a zero one."""

    def program(model, net):
        optimizer, outputs = torch.optim.SGD(net.parameters(), 0.05, 0.9, weight_decay=0.1), []
        for _ in range(count):
            optimizer.zero_grad()
            outputs.append(model(*copy.deepcopy(args), **copy.deepcopy(kwargs)))
            weighted_sum(outputs[-1]).backward()
            optimizer.step()
        return outputs

    return program


def assert_alike(ours, theirs, tolerance=1e-9):
    ours, theirs = (flatten(x, objects=True) for x in (ours, theirs))
    assert ours.structure == theirs.structure
    for path, a, b in zip(ours.paths, ours.leaves, theirs.leaves, strict=True):
        assert type(a) is type(b), path
        if torch.is_tensor(a):
            assert a.requires_grad == b.requires_grad, path
            torch.testing.assert_close(
                a, b, rtol=tolerance, atol=tolerance, msg=lambda text, at=path: f"{at}: {text}"
            )
        else:
            assert a == b, path


def assert_same(build, program, wrap=None, tolerance=1e-9):
    """`program(model, net)` gets the thing to call, and the bare module. Returns the wrapper."""
    seen = []
    for is_wrapped in (False, True):
        torch.manual_seed(0)
        model = net = randomized(build())
        if is_wrapped:
            model = DataParallel(net, [0, 1, 2]) if wrap is None else wrap(net)
        result = program(model, net)
        gradients = {name: p.grad for name, p in net.named_parameters()}
        state = dict(net.state_dict())
        seen.append({"result": result, "grad": gradients, "state": state, "next": torch.rand(1)})
    assert_alike(seen[1], seen[0], tolerance)
    return model


def places(model):
    """Where `explain` says that each submodule ran."""
    rows = (line.split() for line in explain(model).split("\n\n")[0].splitlines()[2:-1])
    return {row[0]: row[3] for row in rows}


def in_jax(model):
    return [path for path, place in places(model).items() if place == "JAX"]


class _Counting(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def torch_operators():
    """The names of the operators that torch runs meanwhile."""
    with _Counting([]) as mode:
        yield mode.calls
