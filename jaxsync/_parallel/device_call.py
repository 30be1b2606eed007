"""A parallel call as one device sees it: its share of the rows, and its padding."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsync._core import (
    AXIS,
    AxisName,
    Reducer,
    Reduction,
    T,
    at_least_float32,
    values_per_channel,
)
from jaxsync._model import Assignments, Slot
from jaxsync._parallel.forward import Forward, Outcome
from jaxsync._parallel.survey import Freedom, Survey
from jaxsync._rows import Coverage, Layout, with_corrected_totals


class DeviceCall:
    """The scope that a program is traced in.

    Args:
        survey: None if one device has the whole batch, with no padding.
        arrays: This device's share of the batch, with `rows` rows.
        counts: The real rows of every device. They are data, so any counts share one program.
    """

    def __init__(
        self,
        forward: Forward,
        survey: Survey | None,
        arrays: Sequence[jax.Array],
        counts: jax.Array,
        rows: int,
    ) -> None:
        self._forward, self._survey, self._arrays = forward, survey, arrays
        self._counts, self._rows = counts, rows
        self._may_be_padded = survey is not None and survey.freedom is Freedom.ANY
        self.count = counts[lax.axis_index(AXIS)]
        self.assigned: Assignments = ()
        self.total = counts.sum()
        self._mask = jnp.arange(rows) < self.count

        layouts = defaultdict(list)
        for reducer, _, shape, layout in survey.sites if survey else ():
            layouts[reducer, layout.resized(shape, rows) if layout else shape].append(layout)
        # In a cycle, since JAX may trace a function again for its derivative.
        self._layouts: dict[Any, Iterator[Layout | None]] = {
            site: itertools.cycle(found) for site, found in layouts.items()
        }

    def forward(self, state: Sequence[jax.Array], salt: Sequence[Any] = ()) -> Outcome:
        """Runs the user's function on this device's rows."""
        run: Callable[[], Outcome] = functools.partial(self._forward, state, self._arrays, salt)
        outcome = run() if self._survey is None else self._checked(run, self._survey)
        self.assigned = outcome.form.assigned
        return outcome

    def _checked(self, run: Callable[[], Outcome], survey: Survey) -> Outcome:
        # A device without real rows takes one of its padding for its own, to stay finite.
        own_rows = jnp.maximum(self.count, 1)
        own = Coverage(
            self._rows, own_rows, functools.partial(self._mask_for, count=own_rows), False
        )
        everyone = Coverage(self._rows, self.total, self._mask_for, True)
        wanted = {
            i: (total, everyone if all_ else own) for i, (total, all_) in survey.totals.items()
        }
        outcome = with_corrected_totals(run, wanted) if wanted else run()
        expected = [
            layout.resized(shape, self._rows) if layout else shape
            for _, shape, layout in survey.outputs
        ]
        if (found := [array.shape for array in outcome.arrays]) != expected:
            raise _depends_on_rows(f"The outputs have the shapes {found}", self._rows)
        return outcome

    def slot(self, index: int) -> Slot:
        return self._forward.skeleton.slots[index]

    def layout(self, output: int) -> Layout | None:
        return self._survey.outputs[output].layout if self._survey else None

    def share(self, output: int, array: jax.Array) -> jax.Array:
        """This device's part of the sum of an output's entries over the whole batch."""
        array = array.astype(at_least_float32(array.dtype))
        if layout := self.layout(output):
            return array.sum(where=self._mask_for(layout, array.ndim))
        return jnp.where(self.count > 0, array.sum() * self.fraction(array.dtype), 0)

    def entries(self, output: int, array: jax.Array) -> jax.Array:
        """The number of entries that an output has on the whole batch."""
        dtype = at_least_float32(array.dtype)
        if self.layout(output):
            return self.total.astype(dtype) * (array.size // self._rows)
        return jnp.asarray(array.size, dtype)

    def fraction(self, dtype: Any) -> jax.Array:
        """This device's part of the batch's rows."""
        return self.count.astype(dtype) / self.total.astype(dtype)

    def agreed(self, changed: Mapping[int, jax.Array]) -> dict[int, jax.Array]:
        """The state of the first device with real rows, so that replicas never drift apart."""
        is_first = lax.axis_index(AXIS) == jnp.argmax(self._counts > 0)
        sums = lax.psum({i: jnp.where(is_first, array, 0) for i, array in changed.items()}, AXIS)
        return {i: sums[i].astype(array.dtype) for i, array in changed.items()}

    def row_mask(self) -> jax.Array:
        return self._mask

    def reduce(
        self, reduction: Reduction[T], values: jax.Array, axis_name: AxisName, reducer: Reducer
    ) -> T:
        if self._survey is None:
            reducer.check_count(values_per_channel(values.shape, reducer.kept_axes))
            return reduction(None, axis_name)
        if (layouts := self._layouts.get((reducer, values.shape))) is None:
            raise _depends_on_rows(f"{reducer.name} gets the shape {values.shape}", self._rows)
        layout = next(layouts)
        if layout is None:  # no rows: every device holds all of it
            return reduction(None, None if axis_name == AXIS else axis_name)
        real = self._mask_for(layout, values.ndim) if self._may_be_padded else None
        return reduction(real, axis_name)

    def _mask_for(self, layout: Layout, rank: int, count: jax.Array | None = None) -> jax.Array:
        mask = self._mask if count is None else jnp.arange(self._rows) < count
        unfolded = jnp.broadcast_to(mask[:, None], (layout.repeats, self._rows, layout.run))
        return unfolded.reshape([-1 if axis == layout.axis else 1 for axis in range(rank)])


def _depends_on_rows(finding: str, rows: int) -> ValueError:
    return ValueError(
        f"{finding} with {rows} row(s) on a device, which does not follow from what the model does "
        "with other numbers of rows. Remove what branches on the batch size, such as a `squeeze()` "
        "without an axis."
    )
