"""A parallel call as one device sees it: its share of the rows, in one part or in several."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxsync._batch import RowArray
from jaxsync._core import AXIS
from jaxsync._model import Slot, fold_in_all
from jaxsync._parallel.forward import Outcome
from jaxsync._parallel.rewriting import DeviceProgram
from jaxsync._partition import OnTotal, Share, keep_total, replay


class Stretch(NamedTuple):
    """Successive parts of a batch that run the same program."""

    program: DeviceProgram
    parts: range
    #: Whether the program is that of the whole batch, and not that of one part.
    is_whole_batch: bool = True


@dataclass(frozen=True)
class DevicePart:
    """One device's rows of one part of a batch."""

    program: DeviceProgram
    share: Share
    arrays: Sequence[jax.Array]
    #: Varies `next_key` in a call that has no salt.
    serial: jax.Array

    def forward(
        self, state: Sequence[jax.Array], salt: Sequence[ArrayLike], on_total: OnTotal = keep_total
    ) -> Outcome:
        trace = self.program.trace
        key = fold_in_all(jax.random.key(0), salt or [self.serial])
        inputs = [*trace.forward.skeleton.salted(state, salt), *self.arrays, key]
        results = replay(self.program.plan, inputs, self.share, on_total)
        outputs = len(trace.form.array_paths)
        changed = dict(zip(trace.changed_slots, results[outputs:], strict=True))
        return Outcome(results[:outputs], changed, trace.form)

    def weighted(self, value: jax.Array, rows: jax.Array) -> jax.Array:
        """`value` times this device's share of `rows`. A device without rows may hold anything."""
        return jnp.where(
            self.share.count > 0, value * _ratio(self.share.count, rows, value.dtype), 0
        )

    @property
    def rows(self) -> jax.Array:
        """The real rows of this part, on all devices."""
        return self.share.counts.sum()


def _ratio(part: jax.Array, whole: jax.Array, dtype: DTypeLike) -> jax.Array:
    return part.astype(dtype) / jnp.maximum(whole, 1).astype(dtype)


@dataclass(frozen=True)
class DeviceCall:
    """What the body of a parallel call gets.

    Attributes:
        counts, starts: Those of the `Split`. They are data, so any counts share one program.
        numbers: For each stretch, its program's constants that change with the batch size.
    """

    stretches: Sequence[Stretch]
    size: int
    arrays: Sequence[jax.Array]
    counts: jax.Array
    starts: jax.Array
    numbers: Sequence[Sequence[jax.Array]]
    serial: jax.Array

    def forward(self, state: Sequence[jax.Array], salt: Sequence[ArrayLike] = ()) -> Outcome:
        """Runs the user's function on this device's rows, of the first part if there are several.

        Each number in `salt` is folded into the model's random keys.
        """
        return self.part().forward(state, salt)

    def part(self, stretch: int = 0, number: int | jax.Array = 0) -> DevicePart:
        program, _, is_whole_batch = self.stretches[stretch]
        arrays = list(self.arrays)
        for i, spec in enumerate(program.trace.forward.signature.array_specs()):
            if isinstance(spec, RowArray) and len(self.counts) > 1:
                arrays[i] = lax.dynamic_slice_in_dim(
                    arrays[i], number * self.size, self.size, spec.axis
                )
        counts = self.counts[number]
        total = self.counts.sum() if is_whole_batch else counts.sum()
        is_alone = program.plan.tracing.is_per_device
        share = Share(
            counts, self.starts[number], total, self.numbers[stretch], self.size, is_alone
        )
        return DevicePart(program, share, arrays, self.serial)

    def slot(self, index: int) -> Slot:
        return self.stretches[0].program.trace.forward.skeleton.slots[index]

    def agreed(
        self, changed: Mapping[int, jax.Array], part: int | jax.Array = 0
    ) -> dict[int, jax.Array]:
        """The state of the first device with real rows, so that replicas never drift apart."""
        is_first = lax.axis_index(AXIS) == jnp.argmax(self.counts[part] > 0)
        unsure = set().union(*(each.program.slots_that_may_differ for each in self.stretches))
        firsts = {i: jnp.where(is_first, changed[i], 0) for i in changed if i in unsure}
        sums = lax.psum(firsts, AXIS)
        return {i: sums.get(i, array).astype(array.dtype) for i, array in changed.items()}
