"""Runs one case in PyTorch on the whole batch, and through the bridge on two devices."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import torch
from flax import nnx
from torch.overrides import TorchFunctionMode

import jaxsync
import torch_bridge
from conformance.case import Case, randomize
from conformance.noise import FixedNoiseInTorch, fixed_noise_in_jax

DEVICES = [0, 1]
#: The largest error in an array, as a share of the array's largest magnitude.
TOLERANCE = 1e-6
#: The same for a model that computes some part in float32, whatever its weights' dtype.
FLOAT32_TOLERANCE = 1e-4


class _WatchesFloat32(TorchFunctionMode):
    seen = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        self.seen |= isinstance(result, torch.Tensor) and result.dtype == torch.float32
        return result


def check(case: Case) -> dict[str, Any]:
    """A record whose `status` is "pass", "wrong" (it ran, and differs) or "error"."""
    record: dict[str, Any] = {}
    try:
        with jax.enable_x64(True), fixed_noise_in_jax(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _measure(case, record)
    except Exception as error:
        return record | {
            "status": "error",
            "reason": f"{type(error).__name__}: {error}",
            "error": error,
        }
    kind, (name, error) = max(record["errors"].items(), key=lambda item: item[1][1])
    if error <= (FLOAT32_TOLERANCE if record["float32"] else TOLERANCE):
        return record | {"status": "pass"}
    return record | {"status": "wrong", "reason": f"{kind}: `{name}` is off by {error:.0e}"}


def _measure(case: Case, record: dict[str, Any]) -> None:
    torch.manual_seed(0)
    net, inputs, record["model"], record["note"] = case.build()
    randomize(net)
    net.double().train()
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
    record["input"] = list((*args, *kwargs.values())[0].shape[1:])
    args, kwargs = jax.tree.map(
        lambda x: x.double() if x.is_floating_point() else x, (args, kwargs)
    )
    model = jaxsync.DataParallel(torch_bridge.convert(net), device_ids=DEVICES)

    def run(module: Callable[..., Any]) -> dict[str, Any]:
        return _arrays(module(*args, **kwargs))

    with _WatchesFloat32() as watch, FixedNoiseInTorch() as noise:
        expected = run(net)
    record["float32"], record["random"] = watch.seen, noise.draws > 0
    cotangents = {name: torch.randn_like(y) for name, y in expected.items() if y.requires_grad}
    torch.autograd.backward([expected[name] for name in cotangents], list(cotangents.values()))

    def objective(model: Any) -> tuple[jax.Array, dict[str, jax.Array]]:
        outputs = run(model)
        return sum((outputs[name] * c.numpy()).sum() for name, c in cotangents.items()), outputs

    gradients, outputs = nnx.grad(objective, has_aux=True)(model)
    found = {".".join(path[1:]): g[...] for path, g in nnx.to_flat_state(gradients)}
    parameters = dict(net.named_parameters(remove_duplicate=False))
    if {id(parameters[name]) for name in found} != {
        id(p) for p in net.parameters() if p.requires_grad
    }:
        raise ValueError("The two models do not train the same parameters.")
    wanted = {name: parameters[name].grad for name in found}
    wanted = {
        name: torch.zeros_like(parameters[name]) if g is None else g for name, g in wanted.items()
    }
    errors = {"training output": _worst(outputs, expected), "gradient": _worst(found, wanted)}
    del gradients, found, wanted
    net.zero_grad()

    buffers = {key: x for key, x in net.state_dict().items() if key not in parameters}
    state = torch_bridge.state_dict(model)
    errors["buffer"] = _worst(state, buffers)
    net.load_state_dict(state, strict=True)
    with torch.no_grad(), FixedNoiseInTorch():
        expected = run(net.eval())
    errors["eval output"] = _worst(run(model.eval()), expected)
    record["errors"] = errors


def _arrays(output: Any, name: str = "output") -> dict[str, Any]:
    if isinstance(output, torch.Tensor | jax.Array):
        return {name: output}
    if not isinstance(output, Mapping | list | tuple):
        return {}
    items = output.items() if isinstance(output, Mapping) else enumerate(output)
    return {path: x for key, item in items for path, x in _arrays(item, f"{name}.{key}").items()}


def _worst(actual: Mapping[str, Any], expected: Mapping[str, torch.Tensor]) -> tuple[str, float]:
    if any(x.isnan().any() for x in expected.values()):
        raise ValueError("PyTorch's own result has NaN.")
    # An infinite entry, such as an open bound of a clamp, sets no scale and must match exactly.
    sizes = {
        name: float(x.detach().abs().nan_to_num(posinf=0).max())
        for name, x in expected.items()
        if x.numel()
    }
    # A gradient that is zero but for rounding, such as a bias's before batch norm, has no scale.
    floor = 1e-4 * max(sizes.values(), default=0) or 1.0
    errors = {"": 0.0}
    for name, size in sizes.items():
        ours, theirs = np.asarray(actual[name]), expected[name].detach().numpy()
        alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        gap = _largest_gap(ours, theirs) if alike else math.inf
        errors[name] = math.inf if math.isnan(gap) else gap / max(size, floor)
    return max(errors.items(), key=lambda item: item[1])


def _largest_gap(ours: np.ndarray, theirs: np.ndarray) -> float:
    differs = ours != theirs
    return float(np.abs(ours[differs] - theirs[differs]).max(initial=0))
