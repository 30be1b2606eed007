"""Compares a converted module with torch: outputs, all gradients, and buffers afterwards."""

import functools

import jax
import numpy as np
import torch
from flax import nnx
from torch.utils import _pytree

import torch_bridge
from torch_bridge._base.tensors import to_jax, to_torch

#: These programs run once, so optimizing them costs more than it saves.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


class Call(torch.nn.Module):
    """A function as a module."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def randn(*shape, dtype=torch.float64, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)


def randint(high, *shape, seed=0):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(seed))


def randomized(module):
    """The module in float64 with random weights, since ones and zeros hide faults."""
    module = module.double()
    with torch.no_grad():
        for seed, parameter in enumerate(module.parameters()):
            parameter.copy_(randn(*parameter.shape, seed=seed) / 2)
    return module


def run_converted(function, *args):
    """What the converted function returns, as NumPy arrays."""
    model = torch_bridge.convert(Call(function))
    outputs = quick_jit(lambda model, *args: model(*args))(model, *map(to_jax, args))
    return jax.tree.map(np.asarray, outputs)


def assert_matches_torch(module, /, *args, tolerance=1e-10, **kwargs):
    module = module if isinstance(module, torch.nn.Module) else Call(module)
    model = torch_bridge.convert(module)
    expected, cotangents = _run_torch(module, args, kwargs)
    actual = _run_jax(model, args, kwargs, cotangents)
    for name, reference in expected.items():
        assert actual[name].dtype == reference.dtype, f"{name}: {actual[name].dtype}"
        torch.testing.assert_close(
            actual[name],
            reference.to_dense(),
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def _is_float(leaf):
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point()


def _named_outputs(outputs):
    leaves = _pytree.tree_leaves_with_path(outputs)
    return {f"output{_pytree.keystr(path)}": leaf for path, leaf in leaves if leaf is not None}


def _run_torch(module, args, kwargs):
    """Inputs are differentiated unless they are marked by `constant`."""
    leaves, structure = _pytree.tree_flatten((args, kwargs))
    inputs = {i: leaves[i].detach().clone().requires_grad_() for i in _differentiable(leaves)}
    given = [inputs[i].clone() if i in inputs else leaf for i, leaf in enumerate(leaves)]
    args, kwargs = _pytree.tree_unflatten(given, structure)
    outputs = _named_outputs(module(*args, **kwargs))
    cotangents = {
        name: randn(*output.shape, dtype=output.dtype, seed=seed)
        for seed, (name, output) in enumerate(outputs.items(), 100)
        if output.requires_grad
    }
    sources = {f"gradient of input {i}": leaf for i, leaf in inputs.items()}
    sources |= {f"gradient of {n}": p for n, p in module.named_parameters() if p.requires_grad}
    results = {name: output.detach() for name, output in outputs.items()}
    if cotangents:
        total = sum((outputs[name] * cotangent).sum() for name, cotangent in cotangents.items())
        gradients = torch.autograd.grad(total, list(sources.values()), materialize_grads=True)
        results |= dict(zip(sources, gradients, strict=True))
    results |= {f"state {name}": value for name, value in module.state_dict().items()}
    return results, cotangents


def constant(tensor):
    """Marks an input that torch cannot differentiate by, such as class weights."""
    tensor.is_constant = True
    return tensor


def _differentiable(leaves):
    return [i for i, x in enumerate(leaves) if _is_float(x) and not hasattr(x, "is_constant")]


def _run_jax(model, args, kwargs, cotangents):
    leaves, structure = _pytree.tree_flatten((args, kwargs))
    arrays = {i: to_jax(x) for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)}
    inputs = {i: arrays.pop(i) for i in _differentiable(leaves)}
    graph, params, state = nnx.split(model, nnx.Param, ...)

    def total(params, inputs, arrays, state, cotangents):
        given = [(inputs | arrays).get(i, leaf) for i, leaf in enumerate(leaves)]
        args, kwargs = _pytree.tree_unflatten(given, structure)
        model = nnx.merge(graph, params, state, copy=True)
        outputs = _named_outputs(model(*args, **kwargs))
        products = [(outputs[name] * cotangent).sum() for name, cotangent in cotangents.items()]
        return sum(products, 0.0), (outputs, nnx.state(model))

    (param_grads, input_grads), (outputs, after) = quick_jit(jax.grad(total, (0, 1), has_aux=True))(
        params, inputs, arrays, state, {name: to_jax(c) for name, c in cotangents.items()}
    )
    results = {name: to_torch(output) for name, output in outputs.items()}
    results |= {f"gradient of input {i}": to_torch(grad) for i, grad in input_grads.items()}
    for prefix, states in (("gradient of", (param_grads, state)), ("state", (after,))):
        tensors = torch_bridge.state_dict(nnx.merge(graph, *states))
        results |= {f"{prefix} {name}": tensor for name, tensor in tensors.items()}
    return results
