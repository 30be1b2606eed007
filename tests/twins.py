"""One small network in PyTorch and in Flax, with the same weights. PyTorch is the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx

import jaxsync
import torch_bridge


class TorchNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.num_classes = 3
        self.w1 = torch.nn.Parameter(torch.randn(4, 5))
        self.bn = torch.nn.BatchNorm1d(5)
        self.w2 = torch.nn.Parameter(torch.randn(5, 3))
        for tensor in (self.bn.weight, self.bn.bias, self.bn.running_mean, self.bn.running_var):
            torch.nn.init.uniform_(tensor, 0.5, 1.5)

    def encode(self, x):
        return torch.tanh(self.bn(x @ self.w1))

    def forward(self, x, scale=1.0):
        return self.encode(x) @ self.w2 * scale


class FlaxNet(nnx.Module):
    def __init__(self, source):
        self.num_classes = 3
        self.w1 = nnx.Param(jnp.array(source.w1.detach().numpy()))
        self.bn = jaxsync.SynchronizedBatchNorm1d(5)
        self.w2 = nnx.Param(jnp.array(source.w2.detach().numpy()))
        for name, tensor in source.bn.state_dict().items():
            getattr(self.bn, name).set_value(jnp.array(tensor.numpy()))

    def encode(self, x):
        return jnp.tanh(self.bn(x @ self.w1[...]))

    def __call__(self, x, scale=1.0):
        return self.encode(x) @ self.w2[...] * scale


def twins(backend):
    """The reference, and an NNX model that should behave as it does."""
    torch.manual_seed(0)
    net = TorchNet().double() if jax.config.jax_enable_x64 else TorchNet()
    return net, FlaxNet(net) if backend == "flax" else torch_bridge.convert(net)


def rows(count, seed=0):
    rng = np.random.default_rng([seed, count])
    return rng.normal(size=(count, 4)), rng.integers(3, size=count)


def cross_entropy(model, batch):
    return optax.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1])


def torch_loss(net, batch):
    return torch.nn.functional.cross_entropy(net(torch.tensor(batch[0])), torch.tensor(batch[1]))


def sgd():
    return optax.sgd(0.1, momentum=0.9)


def torch_steps(net, batches, loss_fn=torch_loss):
    """Trains as `sgd` does, and returns the losses."""
    optimizer, losses = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9), []
    for batch in batches:
        optimizer.zero_grad()
        loss = loss_fn(net, batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def arrays_of(tree):
    """The variables of a model or a state, by their torch keys."""
    flat = nnx.to_flat_state(nnx.state(tree, nnx.Not(nnx.RngState)))
    return {".".join(map(str, path)): np.array(variable[...]) for path, variable in flat}


def assert_close(actual, expected, tolerance=1e-10):
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_same_state(model, net):
    ours, theirs = arrays_of(model), net.state_dict()
    assert ours.keys() == theirs.keys()
    for key in theirs:
        assert_close(ours[key], theirs[key])


def assert_identical(first, second):
    np.testing.assert_equal(arrays_of(first), arrays_of(second))
