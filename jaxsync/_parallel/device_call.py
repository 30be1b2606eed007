"""A parallel call as one device sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxsync._core import AXIS
from jaxsync._model import Slot, fold_in_all
from jaxsync._parallel.device_program import DeviceProgram
from jaxsync._parallel.trace import OutputForm
from jaxsync._partition import Arrays, Share, replay


class Outcome(NamedTuple):
    """What the user's function gives on one device."""

    arrays: Arrays
    changed: dict[int, jax.Array]  # the model's new arrays, by slot
    stored: Arrays  # those that it left in Python objects
    form: OutputForm


@dataclass(frozen=True)
class DeviceCall:
    """What the body of a parallel call gets."""

    program: DeviceProgram
    share: Share
    #: The batch's arrays, with this device's rows.
    arrays: Sequence[jax.Array]
    #: Varies `next_key` in a call that has no salt.
    serial: jax.Array
    #: The stored arrays of each outcome that was `agreed` on. The first ones go back to Python.
    stored: list[Arrays]

    def forward(self, state: Sequence[jax.Array], salt: Sequence[ArrayLike] = ()) -> Outcome:
        """Runs the user's function. Each number in `salt` is folded into the model's keys."""
        return self.outcome(replay(self.program.plan, self.inputs(state, salt), self.share))

    def inputs(self, state: Sequence[jax.Array], salt: Sequence[ArrayLike]) -> Arrays:
        """The operands of the plan."""
        key = fold_in_all(jax.random.key(0), salt or [self.serial])
        return [*self.program.trace.forward.skeleton.salted(state, salt), *self.arrays, key]

    def outcome(self, results: Arrays) -> Outcome:
        """What the results of the plan stand for."""
        trace, outputs = self.program.trace, len(self.program.layouts)
        changed = dict(zip(trace.changed_slots, results[outputs:], strict=False))
        stored = results[outputs + len(changed) :]
        return Outcome(results[:outputs], lax.stop_gradient(changed), stored, trace.form)

    def slot(self, index: int) -> Slot:
        return self.program.trace.forward.skeleton.slots[index]

    def weighted(self, value: jax.Array) -> jax.Array:
        """`value` times this device's fraction of the rows. Without rows it may hold anything."""
        count, total = (rows.astype(value.dtype) for rows in (self.share.count, self.share.total))
        return jnp.where(count != 0, value * (count / total), 0)

    def if_first(self, value: jax.Array) -> jax.Array:
        """`value` on the first device with real rows, and zero on the others."""
        return jnp.where(lax.axis_index(AXIS) == jnp.argmax(self.share.counts[-1] > 0), value, 0)

    def agreed(self, outcome: Outcome) -> dict[int, jax.Array]:
        """The state of the first device with real rows, so that replicas never drift apart.

        Every body calls this, outside any transformation.
        """
        self.stored.append(outcome.stored)
        changed, unsure = outcome.changed, self.program.slots_that_may_differ
        sums = lax.psum({i: self.if_first(changed[i]) for i in changed if i in unsure}, AXIS)
        return {i: sums.get(i, array).astype(array.dtype) for i, array in changed.items()}
