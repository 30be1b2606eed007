"""The update of one parameter under each of torch's optimizers, as its documentation gives it.

Optax's optimizers differ from these in where `eps` stands, in the first step of momentum, and in
counting steps for all parameters at once. They would also take `1 - beta` in float32, where torch
takes it in double precision. So the host works out such numbers, and the step gets them as data.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
import torch

Group = Mapping[str, Any]  # one of `optimizer.param_groups`
Numbers = Mapping[str, jax.Array]
Buffers = dict[str, jax.Array]
Flags = frozenset[str]


class Algorithm(NamedTuple):
    #: The numbers that `update` reads, for a group.
    numbers: Callable[[Group], dict[str, float]]
    #: The tensors that each parameter of a group has in its state.
    buffers: Callable[[Group], list[str]]
    #: Takes the gradient, the buffers and the steps that the parameter has had, this one included.
    #: Returns what to subtract from the parameter, and the buffers that changed.
    update: Callable[[jax.Array, Buffers, jax.Array, Numbers, Flags], tuple[jax.Array, Buffers]]


def flags_of(group: Group) -> Flags:
    names = "maximize", "nesterov", "amsgrad", "centered", "decoupled_weight_decay"
    return frozenset(name for name in (*names, "capturable", "fused") if group.get(name))


def _sgd_numbers(group: Group) -> dict[str, float]:
    return {"momentum": float(group["momentum"]), "gain": 1 - float(group["dampening"])}


def _sgd(
    grad: jax.Array, buffers: Buffers, step: jax.Array, given: Numbers, flags: Flags
) -> tuple[jax.Array, Buffers]:
    """Here `step` counts only the steps with momentum, the first of which copies the gradient."""
    if "momentum_buffer" not in buffers:
        return given["lr"] * grad, {}
    old, momentum = buffers["momentum_buffer"], given["momentum"]
    new = jnp.where(step == 1, grad, momentum * old + given["gain"] * grad)
    direction = grad + momentum * new if "nesterov" in flags else new
    return (
        given["lr"] * jnp.where(momentum != 0, direction, grad),
        {"momentum_buffer": jnp.where(momentum != 0, new, old)},
    )


def _adam_numbers(group: Group) -> dict[str, float]:
    numbers = {"eps": float(group["eps"])}
    for name, beta in zip("12", map(float, group["betas"]), strict=True):
        numbers[f"rate{name}"] = 1 - beta
        numbers[f"log_beta{name}"] = math.log(beta) if beta else -math.inf
    return numbers


def _adam(
    grad: jax.Array, buffers: Buffers, step: jax.Array, given: Numbers, flags: Flags
) -> tuple[jax.Array, Buffers]:
    first = optax.incremental_update(grad, buffers["exp_avg"], given["rate1"])
    second = optax.incremental_update(grad * grad, buffers["exp_avg_sq"], given["rate2"])
    new = {"exp_avg": first, "exp_avg_sq": second}
    if "amsgrad" in flags:
        second = new["max_exp_avg_sq"] = jnp.maximum(buffers["max_exp_avg_sq"], second)
    bias1, bias2 = (-jnp.expm1(step * given[f"log_beta{n}"]) for n in "12")  # 1 - beta**step
    scale = jnp.sqrt(second) * (1 / jnp.sqrt(bias2)) + given["eps"]
    return given["lr"] / bias1 * (first / scale), new


def _rmsprop_numbers(group: Group) -> dict[str, float]:
    return {"rate": 1 - float(group["alpha"]), **{n: float(group[n]) for n in ("eps", "momentum")}}


def _rmsprop(
    grad: jax.Array, buffers: Buffers, step: jax.Array, given: Numbers, flags: Flags
) -> tuple[jax.Array, Buffers]:
    variance = optax.incremental_update(grad * grad, buffers["square_avg"], given["rate"])
    new = {"square_avg": variance}
    if "centered" in flags:
        mean = new["grad_avg"] = optax.incremental_update(grad, buffers["grad_avg"], given["rate"])
        variance = variance - mean * mean
    direction = grad / (jnp.sqrt(variance) + given["eps"])
    if (old := buffers.get("momentum_buffer")) is not None:
        has_momentum = given["momentum"] > 0
        direction = jnp.where(has_momentum, given["momentum"] * old + direction, direction)
        new["momentum_buffer"] = jnp.where(has_momentum, direction, old)
    return given["lr"] * direction, new


def _adagrad(
    grad: jax.Array, buffers: Buffers, step: jax.Array, given: Numbers, flags: Flags
) -> tuple[jax.Array, Buffers]:
    total = buffers["sum"] + grad * grad
    rate = given["lr"] / (1 + (step - 1) * given["lr_decay"])
    return rate * (grad / (jnp.sqrt(total) + given["eps"])), {"sum": total}


def _if(group: Group, option: str, buffer: str) -> list[str]:
    return [buffer] if group[option] else []


SGD = Algorithm(_sgd_numbers, lambda g: _if(g, "momentum", "momentum_buffer"), _sgd)
ADAM = Algorithm(
    _adam_numbers,
    lambda g: ["exp_avg", "exp_avg_sq", *_if(g, "amsgrad", "max_exp_avg_sq")],
    _adam,
)
RMSPROP = Algorithm(
    _rmsprop_numbers,
    lambda g: [
        "square_avg",
        *_if(g, "momentum", "momentum_buffer"),
        *_if(g, "centered", "grad_avg"),
    ],
    _rmsprop,
)
ADAGRAD = Algorithm(
    lambda g: {name: float(g[name]) for name in ("eps", "lr_decay")},
    lambda g: ["sum"],
    _adagrad,
)

ALGORITHMS: dict[type, Algorithm] = {
    torch.optim.SGD: SGD,
    torch.optim.Adam: ADAM,
    torch.optim.AdamW: ADAM,  # its groups have `decoupled_weight_decay`
    torch.optim.RMSprop: RMSPROP,
    torch.optim.Adagrad: ADAGRAD,
}
