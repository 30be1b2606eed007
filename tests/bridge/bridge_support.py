"""Small tools for comparing a converted module with PyTorch itself."""

import copy

import jax
import numpy as np
import torch
from flax import nnx
from torch import nn

import torch_bridge


class Lambda(nn.Module):
    """A module whose forward is `function(self, ...)`, with the given attributes."""

    def __init__(self, function, buffers=None, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)
        for name, value in (buffers or {}).items():
            self.register_buffer(name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def randn(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def randomized(net):
    """In float64, with no weight or statistic left at zero or one."""
    net = net.double()
    with torch.no_grad():
        for seed, (name, x) in enumerate([*net.named_parameters(), *net.named_buffers()]):
            if x.is_floating_point():
                noise = 0.3 * randn(*x.shape, seed=seed + 100)
                x.copy_(noise.abs() + 0.5 if "running_var" in name else noise)
    return net


def assert_close(actual, expected, name="", tolerance=1e-9):
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    assert np.shape(actual) == np.shape(expected), name
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, err_msg=name)


def assert_same_state(model, net, tolerance=1e-9):
    ours, theirs = torch_bridge.state_dict(model), net.state_dict()
    assert list(ours) == list(theirs)
    for key, expected in theirs.items():
        assert ours[key].dtype == expected.dtype, key
        assert_close(ours[key].numpy(), expected, key, tolerance)


def assert_trains_like_torch(net, x, *, steps=1, wrap=lambda model: model, reference=None):
    """Compares the output, every gradient and the state over some steps. Returns the model."""
    model = wrap(torch_bridge.convert(net))
    net = copy.deepcopy(net) if reference is None else reference

    def objective(model, x, cotangent):
        y = model(x)
        return (y * cotangent).sum(), y

    differentiate = nnx.jit(nnx.grad(objective, argnums=(0, 1), has_aux=True))
    for step in range(steps):
        inputs = (x + step).requires_grad_()
        expected = net(inputs.clone())
        cotangent = randn(*expected.shape, seed=step + 1)
        sources = {name: p for name, p in net.named_parameters() if p.requires_grad}
        sources["input"] = inputs
        wanted = torch.autograd.grad(
            expected, [*sources.values()], cotangent, materialize_grads=True
        )

        (gradients, of_input), y = differentiate(model, inputs.detach().numpy(), cotangent.numpy())
        assert_close(y, expected, "output")
        found = {".".join(path): g[...] for path, g in nnx.to_flat_state(gradients)}
        found = {name.removeprefix("module."): g for name, g in found.items()} | {"input": of_input}
        assert found.keys() == sources.keys()
        for name, gradient in zip(sources, wanted, strict=True):
            assert_close(found[name], gradient, name)
        assert_same_state(model, net)
    return model


def in_own_pmap(model, x, devices=2, axis_name="batch"):
    """Calls the model as a user's own `jax.pmap` would, and keeps the first device's state."""
    graphdef, state = nnx.split(model)

    def on_device(state, x):
        copy = nnx.merge(graphdef, state, copy=True)
        return copy(x), nnx.state(copy)

    pieces = np.asarray(x).reshape(devices, -1, *x.shape[1:])
    y, state = jax.pmap(on_device, axis_name, in_axes=(None, 0), out_axes=(0, None))(state, pieces)
    nnx.update(model, jax.device_put(state, jax.devices()[0]))
    return np.concatenate(np.asarray(y))
