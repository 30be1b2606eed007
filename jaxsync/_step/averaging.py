"""The exponential moving average of a model's parameters and statistics.

`averages` is a dict by slot. They are at least float32: in bfloat16, a step of 0.001 would round to
nothing.
"""

import numbers
import re
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jaxsync._core import at_least_float32
from jaxsync._model import Skeleton, Slot, dotted
from jaxsync._optimizers import Arrays

Averaged = dict[int, jax.Array]


def ema_rates(ema: object) -> Callable[[int], ArrayLike] | None:
    """From a trainer's steps to one minus the decay. `ema` is a decay, or a function for one."""

    def rate(step: int) -> ArrayLike:
        decay = ema(step) if callable(ema) else ema
        if step and isinstance(decay, jax.Array):  # reading it would wait for the last step
            return 1 - decay
        decay = decay.item() if getattr(decay, "shape", None) == () else decay  # type: ignore[union-attr]
        return 1 - require_between(decay, f"ema({step})" if callable(ema) else "ema", 1)

    if ema is None:
        return None
    rate(0)  # raises now for a bad one
    return rate


def require_between(value: object, name: str, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a number, but is {value!r}.")
    if not 0 <= float(value) <= most:
        raise ValueError(f"`{name}` must be between 0 and {most}, but is {value}.")
    return float(value)


def initial_averages(skeleton: Skeleton, model: Arrays, kept: Averaged) -> Averaged:
    """The averages in `kept`, and else the model's own values."""
    return {
        i: kept.get(i, model[i]).astype(at_least_float32(model[i].dtype))
        for i, slot in enumerate(skeleton.slots)
        if is_averaged(slot)
    }


def moved_averages(
    averages: Averaged, model: Arrays, rate: jax.Array, is_updated: Mapping[int, jax.Array | bool]
) -> Averaged:
    """`rate` is one minus the decay, which float32 holds far more exactly than the decay.

    `is_updated` says for each trained slot whether its optimizer made an update in this step.
    One that accumulates gradients does so only every few steps. The other slots, such as batch
    statistics, move whenever any parameter does.
    """
    any_is_updated = jnp.array(list({id(x): x for x in is_updated.values()}.values()) or True).any()
    moved = {}
    for slot, average in averages.items():
        value = model[slot].astype(average.dtype)
        # Rounding must not move the average of a constant. And one that began at an infinity, as
        # a running minimum does, would stay there.
        follows = (average == value) | ~jnp.isfinite(average)
        blend = jnp.where(follows, value, ((1 - rate) * average + rate * value).astype(value.dtype))
        moved[slot] = jnp.where(is_updated.get(slot, any_is_updated), blend, average)
    return moved


def is_averaged(slot: Slot) -> bool:
    """Not the other buffers: an average of masks is no mask, nor of unit vectors a unit vector."""
    name = re.findall(r"\w+", dotted(slot.path))[-1]
    # Flax keeps the power iteration of a spectral norm among its batch statistics.
    is_statistic = slot.is_a(nnx.BatchStat) and name not in ("u", "sigma")
    is_parameter = slot.is_a(nnx.Param) or hasattr(slot.kind, "is_frozen_parameter")
    is_kept = is_parameter or is_statistic or name in ("running_mean", "running_var")
    return is_kept and jnp.issubdtype(slot.plain.dtype, jnp.inexact)
