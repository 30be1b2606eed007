"""Checks a module's conversion against PyTorch, on one input."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx

from jaxsync.extend import is_array, on_own_devices
from torch_bridge._base import (
    CaptureError,
    UnsupportedOpError,
    flatten,
    map_arrays,
    to_jax,
    to_torch,
)
from torch_bridge._module import convert
from torch_bridge._record import OnCpu, thread_based_layers_as_trained, without_gpus
from torch_bridge._state import FlatModel, argument_dtype, copy_module
from torch_bridge._verify.derandomize import derandomize
from torch_bridge._verify.report import Difference, VerificationReport

#: An array may be off by this many times PyTorch's own rounding error,
_SLACK = 30
#: or by this many roundings, given the bytes in one of its numbers.
_ROUNDINGS = {2: 4, 4: 300, 8: 1e7}

Arrays = dict[str, torch.Tensor]
#: The "args" and the "kwargs" of a call.
Inputs = dict[str, Any]


class _Results(NamedTuple):
    outputs: Arrays
    gradients: Arrays
    buffers: Arrays


@on_own_devices
def verify(module: torch.nn.Module, /, *args: object, **kwargs: object) -> VerificationReport:
    """Compares outputs, gradients and buffers with PyTorch's, for `module(*args, **kwargs)`.

    It works on copies, in the module's present mode and on one device, with dropout off and other
    noise fixed. Gradients are those of a random weighting of the outputs, with respect to the
    parameters and the floating inputs. Rounding is told from error by a run of PyTorch in float64.
    JAX multiplies in full precision here, which it does not by default on a GPU or a TPU.

    An array agrees if `max|ours - torch's| / max|torch's|` is at most 30 times PyTorch's own error
    by that measure, or 4e-5 in float32. Use a random input: ties can leave an array unjudged.

    Examples:
        >>> verify(torch.nn.Linear(3, 2), torch.ones(4, 3)).ok
        True
    """
    if not issubclass(type(module), torch.nn.Module):
        raise TypeError(
            f"`verify` takes the `torch.nn.Module` itself, but got a {type(module).__name__}."
        )
    inputs = map_arrays(_as_tensor, {"args": args, "kwargs": kwargs})
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        jax.default_matmul_precision("highest"),
    ):
        try:
            # First as it is, with its noise and its hooks.
            jax.eval_shape(lambda: _run_jax(module, inputs))
            report = _compare(module, inputs)
        except (CaptureError, UnsupportedOpError) as error:
            return VerificationReport(error=error)
        if report.ok:
            return report
        path, layer = _first_difference(module, inputs)
    return dataclasses.replace(report, layer=path, layer_type=type(layer).__name__)


def _compare(module: torch.nn.Module, inputs: Inputs) -> VerificationReport:
    expected = _run_torch(copy_module(module), inputs)
    exact = expected
    with contextlib.suppress(RuntimeError):  # the module may insist on its own dtype
        exact = _run_torch(copy_module(module, torch.float64), map_arrays(_widen, inputs))
    found = _run_jax(derandomize(copy_module(module)), inputs, list(expected.outputs))
    actual = _Results(*jax.tree.map(to_torch, found))
    shapes = {name: buffer.shape for name, buffer in module.named_buffers()}
    for name in [name for name, x in expected.buffers.items() if shapes.get(name) != x.shape]:
        del expected.buffers[name]  # a cache, which the converted module does without
    outputs, gradients, buffers = map(_differences, actual, expected, exact)
    return VerificationReport(outputs, gradients, buffers)


@contextlib.contextmanager
def _in_torch() -> Iterator[None]:
    """The reference runs on this CPU, and thread-based layers as they were trained."""
    with without_gpus(), thread_based_layers_as_trained(), OnCpu():
        yield


def _run_torch(module: torch.nn.Module, inputs: Inputs) -> _Results:
    inputs = map_arrays(lambda x: x.clone().requires_grad_(x.is_floating_point()), inputs)
    own = map_arrays(torch.clone, inputs)  # which the module may change in place
    with _in_torch():
        outputs = _arrays(derandomize(module)(*own["args"], **own["kwargs"]), "output")
    sources = dict(module.named_parameters()) | _arguments(inputs)
    sources = {name: x for name, x in sources.items() if x.requires_grad}
    gradients = {name: torch.zeros_like(x) for name, x in sources.items()}
    terms = [
        (x * torch.from_numpy(_cotangent(i, x.shape))).sum().real
        for i, x in enumerate(outputs.values())
        if x.requires_grad
    ]
    if terms and sources:
        with _in_torch():
            found = torch.autograd.grad(terms, list(sources.values()), materialize_grads=True)
        gradients = dict(zip(sources, found, strict=True))
    return _Results(outputs, gradients, dict(module.named_buffers()))


def _run_jax(
    module: torch.nn.Module, inputs: Inputs, output_names: list[str] | None = None
) -> tuple[dict[str, jax.Array], ...]:
    """Outputs, gradients and buffers."""
    graphdef, state = nnx.split(convert(module))
    flat = flatten(inputs, "")
    leaves = dict(zip(flat.paths, flat.leaves, strict=True))
    tensors = {path: x for path, x in leaves.items() if is_array(x)}
    names = dict(zip(tensors, _arguments(inputs), strict=True))
    arrays = {path: to_jax(x) for path, x in tensors.items()}
    free = {names[path]: arrays[path] for path, x in tensors.items() if x.is_floating_point()}
    weights = FlatModel(nnx.merge(graphdef, state)).weights
    free |= {w.path: w.array for w in weights if isinstance(w.holder, nnx.Param)}

    def objective(free: dict[str, Any], state: Any, arrays: dict[str, Any]) -> Any:
        model = nnx.merge(graphdef, state, copy=True)
        weights = FlatModel(model).weights
        for weight in weights:
            if isinstance(weight.holder, nnx.Param):
                weight.holder.set_value(free[weight.path])
        arrays = {path: free.get(names[path], array) for path, array in arrays.items()}
        given = flat.structure.unflatten((leaves | arrays).values())
        outputs = _arrays(model(*given["args"], **given["kwargs"]), "output")
        terms = [
            (outputs[name] * _cotangent(i, outputs[name].shape)).sum().real
            for i, name in enumerate(output_names or outputs)
            if name in outputs and jnp.issubdtype(outputs[name].dtype, jnp.inexact)
        ]
        buffers = {w.path: w.array for w in weights if not isinstance(w.holder, nnx.Param)}
        return sum(terms, jnp.zeros(())), (outputs, buffers)

    gradients, (outputs, buffers) = jax.jit(jax.grad(objective, has_aux=True))(free, state, arrays)
    gradients = jax.tree.map(jnp.conj, gradients)  # torch's convention for complex numbers
    return outputs, gradients, buffers


def _differences(actual: Arrays, expected: Arrays, exact: Arrays) -> tuple[Difference, ...]:
    # A gradient that is zero but for rounding, such as a bias's before batch norm, has no scale.
    floor = 1e-3 * max((_magnitude(x) for x in exact.values() if x.is_floating_point()), default=0)
    differences = []
    for name, wanted in expected.items():
        if not (wanted.is_floating_point() or wanted.is_complex()):
            differences.append(Difference(name, _distance(actual.get(name), wanted), 0.0))
            continue
        scale = max(_magnitude(wanted), floor) or 1.0
        precision = torch.finfo(wanted.dtype)
        rounding = _distance(wanted, exact[name]) / scale
        rounding = rounding if math.isfinite(rounding) else 0.0
        allowed = max(_SLACK * rounding, _ROUNDINGS[precision.bits // 8] * precision.eps)
        differences.append(Difference(name, _distance(actual.get(name), wanted) / scale, allowed))
    return tuple(differences)


def _magnitude(x: torch.Tensor) -> float:
    return float(x.detach().abs().nan_to_num(0, 0, 0).max()) if x.numel() else 0.0


def _distance(a: torch.Tensor | None, b: torch.Tensor) -> float:
    if a is None or a.shape != b.shape:
        return math.inf
    a, b = (x.detach().to(torch.promote_types(x.dtype, torch.float64)) for x in (a, b))
    gaps = (a - b).abs().masked_fill((a == b) | (a.isnan() & b.isnan()), 0)
    return float(gaps.nan_to_num(math.inf, math.inf).max()) if gaps.numel() else 0.0


def _first_difference(module: torch.nn.Module, inputs: Inputs) -> tuple[str, torch.nn.Module]:
    """Narrows down to the first child that differs on PyTorch's inputs, then to its first, ..."""
    for path, given in _calls_of_children(module, inputs):
        child = module.get_submodule(path)
        with contextlib.suppress(CaptureError):  # it may not work apart from its parent
            if not _compare(child, given).ok:
                inner, layer = _first_difference(child, given)
                return f"{path}.{inner}" if inner else path, layer
    return "", module


def _calls_of_children(module: torch.nn.Module, inputs: Inputs) -> list[tuple[str, Inputs]]:
    """The outermost submodules that a call runs, in order, with their inputs."""
    copy = derandomize(copy_module(module))
    paths = {layer: path for path, layer in copy.named_modules() if path}
    calls: list[tuple[str, Inputs]] = []
    running: list[torch.nn.Module] = []

    def enter(layer: torch.nn.Module, args: object, kwargs: object) -> None:
        if not running:
            calls.append((paths[layer], map_arrays(_as_tensor, {"args": args, "kwargs": kwargs})))
        running.append(layer)

    def leave(*_: object) -> None:
        running.pop()

    for layer in paths:
        layer.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
        layer.register_forward_hook(leave)
    own = map_arrays(torch.clone, inputs)
    with _in_torch():
        copy(*own["args"], **own["kwargs"])
    return calls


def _cotangent(number: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(number).standard_normal(tuple(shape), np.float32)


def _arrays(tree: object, name: str) -> dict[str, Any]:
    leaves, paths, _ = flatten(tree, name)
    return {path: x for path, x in zip(paths, leaves, strict=True) if is_array(x)}


def _arguments(inputs: Inputs) -> Arrays:
    return _arrays(inputs["args"], "args") | _arrays(inputs["kwargs"], "kwargs")


def _as_tensor(array: Any) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array.detach().to("cpu", copy=True)
    return to_torch(array).to(argument_dtype(jax.dtypes.canonicalize_dtype(array.dtype)))


def _widen(x: torch.Tensor) -> torch.Tensor:
    return x.double() if x.is_floating_point() else x
