"""The exponential moving average of a model's floating-point arrays."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxsync._core import at_least_float32
from jaxsync._model import Skeleton
from jaxsync._optimizers import Arrays


@dataclass(frozen=True)
class MovingAverage:
    """The averages are at least float32: in bfloat16, a step of 0.001 would round to nothing."""

    decay: float = 0.0
    slots: tuple[int, ...] = ()

    @classmethod
    def of(cls, decay: float | None, skeleton: Skeleton) -> "MovingAverage":
        if decay is None:
            return cls()
        slots = enumerate(skeleton.slots)
        return cls(decay, tuple(i for i, s in slots if jnp.issubdtype(s.plain.dtype, jnp.inexact)))

    def initial(self, model: Arrays, kept: Mapping[int, jax.Array]) -> Arrays:
        """The averages in `kept`, by slot, and else the model's own values."""
        return [
            kept.get(slot, model[slot]).astype(at_least_float32(model[slot].dtype))
            for slot in self.slots
        ]

    def updated(self, averages: Arrays, model: Arrays) -> Arrays:
        pairs = zip(averages, self.slots, strict=True)
        return [self._blend(average, model[slot].astype(average.dtype)) for average, slot in pairs]

    def in_model(self, averages: Arrays, model: Arrays) -> Arrays:
        """The model's arrays, with the averages in place of those that have one."""
        by_slot = dict(zip(self.slots, averages, strict=True))
        return [by_slot[i].astype(a.dtype) if i in by_slot else a for i, a in enumerate(model)]

    def _blend(self, average: jax.Array, value: jax.Array) -> jax.Array:
        # Rounding must not move the average of a constant. And one that began at an infinity, as
        # a running minimum does, would stay there.
        follows = (average == value) | ~jnp.isfinite(average)
        return jnp.where(follows, value, self.decay * average + (1 - self.decay) * value)
