"""Takes the outputs of a parallel call off the devices, without their padding, and joins them."""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxsync._batch import is_row_text, is_text, join_text
from jaxsync._core import Array, Fixed, flatten, is_array
from jaxsync._parallel.checks import Checked, enforce
from jaxsync._parallel.device_call import DeviceCall
from jaxsync._parallel.programs import Result
from jaxsync._partition import Layout


class Outputs(list[object]):
    """One output for each device that had rows, and what is known about their leaves, by path."""

    #: Where each array has its rows. None for an array that every device holds whole.
    layouts: Mapping[str, Layout | None] = {}
    #: The lists of strings that have one entry per row.
    row_text: Collection[str] = ()
    #: The arrays that follow from the model alone.
    constants: Collection[str] = ()


def run_forward(
    call: DeviceCall, _: None, inputs: tuple[list[jax.Array], Sequence[ArrayLike]]
) -> tuple[dict[int, jax.Array], list[jax.Array]]:
    """The body of a call that wants the outputs themselves, and the changed state."""
    outcome = call.forward(*inputs)
    return call.agreed(outcome), outcome.arrays


def unpad(result: Result, fetch: Callable[[list[jax.Array]], Sequence[Array]]) -> Outputs:
    """Reads the result of `run_forward`. `fetch` brings its arrays to one place."""
    launch, stacked = result.launch, _checked_arrays(result, fetch)
    program, form, batch = launch.program, launch.trace.form, launch.batch
    outputs, start = Outputs(), 0
    outputs.layouts = dict(zip(form.array_paths, program.layouts, strict=True))
    outputs.constants = set(itertools.compress(form.array_paths, program.constant_outputs))
    leaves = form.leaves_with(stacked, functools.partial(batch.value_on, 0))
    if batch.has_row_text:  # a list among the outputs may be the batch's, or made from it
        pairs = zip(form.paths, leaves, strict=True)
        outputs.row_text = {path for path, leaf in pairs if is_row_text(leaf, batch.rows)}
    for device, position in enumerate(launch.devices.local_positions):
        if count := int(launch.split.counts[0, position]):
            placed = zip(stacked, program.layouts, strict=True)
            arrays = [_first_rows(array[device], layout, count) for array, layout in placed]
            own = zip(
                form.paths,
                form.leaves_with(arrays, functools.partial(batch.value_on, device)),
                strict=True,
            )
            rows = slice(start, start := start + count)
            outputs.append(
                form.structure.unflatten(
                    leaf[rows] if path in outputs.row_text else leaf for path, leaf in own
                )
            )
    return outputs


def whole_outputs(result: Result, fetch: Callable[[list[jax.Array]], list[jax.Array]]) -> object:
    """Like `unpad` and then `gather`, without a slice for each device, and scalars as they are."""
    launch = result.launch
    real = np.flatnonzero(np.arange(launch.split.size) < launch.split.counts[0, :, None])

    def whole(stacked: jax.Array, layout: Layout | None) -> jax.Array:
        if layout is None:
            return stacked[0]
        shape, axis = stacked.shape[1:], layout.axis + 1
        rows = jnp.moveaxis(
            stacked.reshape(len(stacked), *layout.unfolded(shape, launch.split.size)), 0, axis
        )
        rows = lax.collapse(rows, axis, axis + 2)
        is_prefix = real[-1] < len(real)
        rows = (
            lax.slice_in_dim(rows, 0, len(real), axis=axis) if is_prefix else rows.take(real, axis)
        )
        return rows.reshape(layout.resized(shape, len(real)))

    arrays = map(whole, _checked_arrays(result, fetch), launch.program.layouts)
    return launch.trace.form.fill(arrays, functools.partial(launch.batch.value_on, 0))


def _checked_arrays(result: Result, fetch: Callable[[list[jax.Array]], Any]) -> Any:
    arrays, checks = fetch(result.per_device), result.launch.trace.form.checks
    return enforce(Checked(checks, arrays[-1][0]), arrays) if checks else arrays


def _first_rows(array: Array, layout: Layout | None, count: int) -> Array:
    if layout is None or count == (rows := layout.rows_in(array.shape)):
        return array
    real = (slice(None),) * (layout.axis + 1) + (slice(count),)
    return array.reshape(layout.unfolded(array.shape, rows))[real].reshape(
        layout.resized(array.shape, count)
    )


def gather(outputs: Sequence[object], dim: int, scalars: int | None = None) -> Any:
    """Joins the devices' outputs along their rows, or along `dim` where those are not known.

    A scalar becomes a vector with the values of all devices, or of the first `scalars`.
    """
    known = outputs if isinstance(outputs, Outputs) else Outputs()

    def join(path: str, leaves: list[Any]) -> object:
        first = leaves[0]
        if path in known.row_text:
            return join_text(leaves)
        if not is_array(first):
            return first
        if first.ndim == 0:
            return _numpy_of(first).stack(leaves[:scalars])
        layout = known.layouts.get(path, Layout(dim % first.ndim))
        if layout is not None and not _fit_together(leaves, layout):
            raise ValueError(
                f"`{path}` has the shapes {sorted({array.shape for array in leaves})}, which "
                f"cannot be joined along axis {layout.axis}. Pad the inputs to one size."
            )
        return first if layout is None else _join_rows(leaves, layout)

    return _leaf_by_leaf(join, outputs)


def join_batches(batches: Sequence[Outputs]) -> object:
    """The outputs of a loader's batches as one. Rows of different shapes come as a list."""
    by_size = sorted(batches, key=len)  # a single row shows least about where rows lie
    layouts = {
        path: layout for outputs in by_size for path, layout in outputs.layouts.items() if layout
    }

    def join(path: str, leaves: list[Any]) -> object:
        first = leaves[0]
        if all(path in outputs.row_text for outputs in batches):
            return join_text(leaves)
        if not is_array(first):
            return first if all(Fixed(leaf) == Fixed(first) for leaf in leaves) else leaves
        if path not in layouts and path in by_size[-1].constants:
            return first
        layout = layouts.get(path, Layout(0))
        own = [outputs.layouts[path] or layout for outputs in batches]
        # Rows that are folded with a time axis first only line up if that has one length.
        if _fit_together(leaves, layout._replace(run=1)) and (
            layout.repeats == 1 or len(set(own)) == 1
        ):
            return _join_rows(leaves, layout)
        if path not in layouts:
            return leaves
        return [
            row for array, its in zip(leaves, own, strict=True) for row in _each_row(array, its)
        ]

    return _leaf_by_leaf(join, [gather(outputs, 0, scalars=1) for outputs in batches])


def _leaf_by_leaf(join: Callable[[str, list[Any]], object], trees: Sequence[object]) -> Any:
    flats = [flatten(tree, "output", is_leaf=is_text, objects=True) for tree in trees]
    if not flats or any(flat.structure != flats[0].structure for flat in flats):
        raise ValueError("The outputs to gather must be at least one, and of the same structure.")
    columns = zip(flats[0].paths, *(flat.leaves for flat in flats), strict=True)
    return flats[0].structure.unflatten([join(path, leaves) for path, *leaves in columns])


def _numpy_of(array: Array) -> Any:
    return np if isinstance(array, np.ndarray | np.generic) else jnp


def _fit_together(arrays: Sequence[Array], layout: Layout) -> bool:
    block = layout.repeats * layout.run
    if any(array.ndim <= layout.axis or array.shape[layout.axis] % block for array in arrays):
        return False
    return len({layout.resized(array.shape, 0) for array in arrays}) == 1


def _join_rows(arrays: Sequence[Array], layout: Layout) -> Array:
    numpy = _numpy_of(arrays[0])
    if layout.repeats == 1:
        return numpy.concatenate(arrays, layout.axis)
    unfolded = [
        array.reshape(layout.unfolded(array.shape, layout.rows_in(array.shape))) for array in arrays
    ]
    joined = numpy.concatenate(unfolded, layout.axis + 1)
    return joined.reshape(layout.resized(arrays[0].shape, joined.shape[layout.axis + 1]))


def _each_row(array: Array, layout: Layout) -> list[Array]:
    rows = array.reshape(layout.unfolded(array.shape, layout.rows_in(array.shape)))
    shape = list(layout.resized(array.shape, 1))
    if shape[layout.axis] == 1:
        del shape[layout.axis]
    return [row.reshape(shape) for row in _numpy_of(rows).moveaxis(rows, layout.axis + 1, 0)]
