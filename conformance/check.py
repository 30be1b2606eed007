"""Runs one case in PyTorch on the whole batch, and on two devices, converted or wrapped."""

import copy
import math
import re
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

#: Calls a model on the case's inputs, and names the arrays in its output.
Run = Callable[[Callable[..., Any]], dict[str, Any]]


class _WatchesFloat32(TorchFunctionMode):
    seen = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        self.seen |= isinstance(result, torch.Tensor) and result.dtype == torch.float32
        return result


def check(case: Case, route: str) -> dict[str, Any]:
    """A record whose `status` is "pass", "wrong" (it ran, and differs) or "error"."""
    record: dict[str, Any] = {}
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            jax.enable_x64(route == "convert"),
            fixed_noise_in_jax(),
        ):
            ROUTES[route](*_prepared(case, record), record)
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


def _prepared(case: Case, record: dict[str, Any]) -> tuple[torch.nn.Module, Run]:
    torch.manual_seed(0)
    net, inputs, record["model"], record["note"] = case.build()
    randomize(net)
    net.double().train()
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
    record["input"] = list((*args, *kwargs.values())[0].shape[1:])
    args, kwargs = jax.tree.map(
        lambda x: x.double() if x.is_floating_point() else x, (args, kwargs)
    )
    return net, lambda module: _arrays(module(*args, **kwargs))


def _through_wrapper(net: torch.nn.Module, run: Run, record: dict[str, Any]) -> None:
    """Torch draws the wrapper's noise too, so one seed gives both the same."""
    wrapper = torch_bridge.nn.DataParallel(copy.deepcopy(net), DEVICES)
    places = []

    def results(model: torch.nn.Module, module: torch.nn.Module) -> dict[str, dict[str, Any]]:
        torch.manual_seed(1)
        outputs = run(model)
        trained = [y for y in outputs.values() if y.requires_grad]
        torch.autograd.backward(trained, [torch.randn(y.shape, dtype=y.dtype) for y in trained])
        places.append(str(wrapper.explain()))
        with torch.no_grad():
            evaluated = run(model.eval())
        places.append(str(wrapper.explain()))
        return {
            "training output": {name: y.detach() for name, y in outputs.items()},
            "gradient": {k: p.grad for k, p in module.named_parameters() if p.grad is not None},
            "buffer": dict(module.named_buffers()),
            "eval output": evaluated,
        }

    found = results(wrapper, wrapper.module)
    is_whole = re.compile(r"All of \w+ ran in JAX, on 2 devices\.\n").match
    record["fallback"] = next((text for text in places if not is_whole(text)), "")
    with _WatchesFloat32() as watch:
        expected = results(net, net)
    if found["gradient"].keys() != expected["gradient"].keys():
        raise ValueError("The two models do not train the same parameters.")
    record["float32"] = watch.seen
    record["errors"] = {kind: _worst(found[kind], expected[kind]) for kind in expected}


def _through_convert(net: torch.nn.Module, run: Run, record: dict[str, Any]) -> None:
    converted = torch_bridge.convert(net)
    model = jaxsync.DataParallel(converted, device_ids=DEVICES)
    call = jaxsync.extend.ParallelCall(lambda m, *a, **k: _arrays(m(*a, **k)), DEVICES)
    run(lambda *a, **k: record.update(repeated=call.repeated_share(converted, *a, **k)))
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


ROUTES = {"convert": _through_convert, "wrapper": _through_wrapper}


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
