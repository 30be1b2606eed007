"""Runs plain torch functions through `convert` and compares values, dtypes and gradients."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from torch.utils import _pytree as pytree

import torch_bridge
from torch_bridge._base.tensors import jax_dtype, to_jax, torch_dtype

#: Allowed error, relative to the largest finite magnitude in the expected tensor (at least 1).
TOLERANCE = {
    torch.float64: 1e-10,
    torch.complex128: 1e-10,
    torch.float32: 1e-4,
    torch.complex64: 1e-4,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
}
_QUICK_COMPILE = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


@dataclass
class Call:
    """A torch function and its arguments, which may hold tensors at any depth."""

    function: Callable
    args: tuple
    #: False where torch leaves the values undefined or random.
    has_values: bool = True
    has_gradients: bool = True

    def __post_init__(self):
        self._leaves, self._structure = pytree.tree_flatten(self.args)
        self.tensors = [
            leaf.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
            for leaf in self._leaves
            if torch.is_tensor(leaf)
        ]

    def run(self, tensors):
        # Copies, since the function may write to them. With x64 off, int32 arrives as int64.
        copies = (
            x.to(like.dtype, copy=True) for x, like in zip(tensors, self.tensors, strict=True)
        )
        leaves = [next(copies) if torch.is_tensor(leaf) else leaf for leaf in self._leaves]
        result = self.function(*pytree.tree_unflatten(leaves, self._structure))
        return [leaf for leaf in pytree.tree_leaves(result) if torch.is_tensor(leaf)]


class Calls(torch.nn.Module):
    """Several calls in one module, since capturing and compiling are what cost time."""

    def __init__(self, calls):
        super().__init__()
        self.run = lambda inputs: [call.run(x) for call, x in zip(calls, inputs, strict=True)]

    def forward(self, inputs):
        return self.run(inputs)


@dataclass
class Expected:
    outputs: list
    #: Random, by position in the outputs. Empty where torch has no gradient.
    cotangents: dict
    #: By position in the inputs.
    gradients: dict

    def by_name(self):
        return {f"output {i}": y for i, y in enumerate(self.outputs)} | {
            f"gradient {i}": gradient for i, gradient in self.gradients.items()
        }


def _is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def run_in_torch(call, cotangents=None):
    outputs = call.run(call.tensors)
    if call.has_values and call.has_gradients:
        # Torch refuses to differentiate some arguments, such as class weights, and some calls.
        for count in range(len(call.tensors), 0, -1):
            with contextlib.suppress(RuntimeError):
                return Expected(outputs, *_backward(call, count, cotangents))
    return Expected(outputs, {}, {})


def _backward(call, count, cotangents):
    """Cotangents, and the gradients of the first `count` inputs."""
    inputs = [
        x.clone().requires_grad_(i < count and _is_inexact(x)) for i, x in enumerate(call.tensors)
    ]
    outputs = call.run(inputs)
    generator = torch.Generator().manual_seed(0)
    cotangents = cotangents or {
        position: torch.randn(y.shape, dtype=y.dtype, generator=generator)
        for position, y in enumerate(outputs)
        if y.requires_grad
    }
    if not cotangents:
        return {}, {}
    torch.autograd.backward([outputs[i] for i in cotangents], list(cotangents.values()))
    return cotangents, {
        position: torch.zeros_like(x) if x.grad is None else x.grad.to_dense()
        for position, x in enumerate(inputs)
        if x.requires_grad
    }


def in_float64(call, expected):
    """What torch gives in float64, rounded back, and how far its `expected` results are off."""
    args = pytree.tree_map_only(
        torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, call.args
    )
    exact = run_in_torch(replace(call, args=args), expected.cotangents)

    def rounded(exact, own):
        return exact.to(own.dtype) if _is_inexact(own) else own

    reference = Expected(
        list(map(rounded, exact.outputs, expected.outputs)),
        expected.cotangents,
        {i: rounded(exact.gradients.get(i, own), own) for i, own in expected.gradients.items()},
    )
    return reference, {
        name: float((reference.by_name()[name] - own).abs().nan_to_num(0, 0).max())
        for name, own in expected.by_name().items()
        if own.numel() and _is_inexact(own)
    }


def _arrays(tree):
    return jax.tree.map(to_jax, tree)


def run_in_jax(calls, expected, *, optimize=False):
    """Each call's outputs and gradients, from one compiled program."""
    model = torch_bridge.convert(Calls(calls))

    def loss(varied, inputs, cotangents):
        inputs = [
            [chosen.get(position, x) for position, x in enumerate(given)]
            for chosen, given in zip(varied, inputs, strict=True)
        ]
        outputs = nnx.clone(model)(inputs)
        terms = [
            jnp.sum(ys[position] * cotangent.conj()).real
            for ys, chosen in zip(outputs, cotangents, strict=True)
            for position, cotangent in chosen.items()
        ]
        return sum(terms, 0.0), outputs

    inputs = _arrays([call.tensors for call in calls])
    varied = [{i: xs[i] for i in want.gradients} for xs, want in zip(inputs, expected, strict=True)]
    program = jax.jit(
        jax.grad(loss, has_aux=True), compiler_options=None if optimize else _QUICK_COMPILE
    )
    gradients, outputs = program(varied, inputs, _arrays([want.cotangents for want in expected]))
    return list(zip(outputs, gradients, strict=True))


def _numpy(tensor):
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _value_difference(actual, expected, tolerance, slack, *, is_gradient):
    want = _numpy(expected)
    got = np.asarray(actual).astype(want.dtype)
    if is_gradient:
        got = got.conj()  # JAX's complex gradients are the conjugates of torch's.
    if _is_inexact(expected):
        finite = np.isfinite(want)
        allowed = tolerance * float(np.abs(want[finite]).max(initial=1)) + slack
        agrees = np.isclose(got, want, rtol=0, atol=allowed, equal_nan=True)
        if is_gradient:
            agrees |= ~finite  # Where there is no derivative, there is nothing to match.
    else:
        agrees = got == want
    if np.all(agrees):
        return None
    return f"is {got[~agrees][:3]}, not {want[~agrees][:3]} ({np.sum(~agrees)} of {want.size})"


def differences(call, expected, outputs, gradients, torchs_errors=None):
    """What differs from torch, in words. Twice `torchs_errors` is allowed on top of TOLERANCE."""
    if len(outputs) != len(expected.outputs):
        return [f"{len(outputs)} outputs, not {len(expected.outputs)}"]
    actual = Expected(outputs, {}, gradients).by_name()
    found = {}
    for name, want in expected.by_name().items():
        got, is_gradient = actual[name], name.startswith("gradient")
        if (got.shape, got.dtype) != (want.shape, jax_dtype(want.dtype)):
            found[name] = f"is {got.dtype}{got.shape}, not {want.dtype}{tuple(want.shape)}"
        elif call.has_values:
            # A gradient is only as precise as the outputs that it came through.
            sources = [got, *outputs] if is_gradient else [got]
            tolerance = max(TOLERANCE.get(torch_dtype(x.dtype), 0) for x in sources)
            slack = 2 * (torchs_errors or {}).get(name, 0)
            found[name] = _value_difference(got, want, tolerance, slack, is_gradient=is_gradient)
    return [f"{name} {text}" for name, text in found.items() if text]


def assert_like_torch(functions, *args, optimize=False):
    """Checks each of a dict of functions, or a single one, on the same arguments."""
    functions = functions if isinstance(functions, dict) else {"function": functions}
    calls = [Call(function, args) for function in functions.values()]
    expected = [run_in_torch(call) for call in calls]
    results = run_in_jax(calls, expected, optimize=optimize)
    faults = [
        f"{name}: {text}"
        for name, call, want, got in zip(functions, calls, expected, results, strict=True)
        for text in differences(call, want, *got)
    ]
    assert not faults, "\n".join(faults)
