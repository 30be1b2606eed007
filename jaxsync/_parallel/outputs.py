"""Takes the outputs of a parallel call off the devices, without their padding, and joins them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsync._core import flatten, is_array
from jaxsync._parallel.batch import Batch
from jaxsync._parallel.device_call import DeviceCall
from jaxsync._parallel.program import Program, Result
from jaxsync._rows import Layout


class Outputs(list[Any]):
    """One output for each device that had rows."""

    #: Where the rows are, by the path of each array. None for an array that has no rows.
    layouts: dict[str, Layout | None]


def run_forward(call: DeviceCall, _: None, inputs: tuple[list[jax.Array], Any]) -> tuple[Any, Any]:
    """The body of a call that wants the outputs themselves."""
    arrays, changed, form = call.forward(*inputs)
    return (call.agreed(changed), form), arrays


def unpad(program: Program, result: Result, batch: Batch, fetch: Callable[[Any], Any]) -> Outputs:
    """Reads the result of `run_forward`. `fetch` brings its arrays to one place."""
    (_, form), (devices, (counts, rows), _) = result.replicated, result.plan
    layouts = [output.layout for output in program.survey.outputs] or [None] * len(
        result.per_device
    )
    if result.plan.is_whole and program.survey.reason:  # rows are mixed, so take nothing apart
        layouts = [None] * len(layouts)
    stacked = fetch(result.per_device)
    outputs = Outputs()
    outputs.layouts = dict(zip(form.array_paths, layouts, strict=True))
    for device, position in enumerate(devices.local_positions):
        if count := counts[position]:
            pairs = zip(stacked, layouts, strict=True)
            arrays = [_first_rows(array[device], layout, count, rows) for array, layout in pairs]
            outputs.append(form.fill(arrays, batch, device))
    return outputs


def _first_rows(array: Any, layout: Layout | None, count: int, rows: int) -> Any:
    if layout is None or count == rows:
        return array
    real = array.reshape(layout.unfolded(array.shape, rows))[
        (slice(None),) * (layout.axis + 1) + (slice(count),)
    ]
    return real.reshape(layout.resized(array.shape, count))


def gather(outputs: Sequence[Any], dim: int) -> Any:
    """Joins arrays along their rows, or along `dim` where that is not known, and stacks scalars."""
    flats = [flatten(output, "output") for output in outputs]
    if not flats or any(flat.structure != flats[0].structure for flat in flats):
        raise ValueError("The outputs to gather must be at least one, and of the same structure.")
    layouts = getattr(outputs, "layouts", {})
    joined = []
    for path, *leaves in zip(flats[0].paths, *(flat.leaves for flat in flats), strict=True):
        first = leaves[0]
        numpy: Any = np if isinstance(first, np.ndarray | np.generic) else jnp
        if not is_array(first):
            joined.append(first)
        elif first.ndim == 0:
            joined.append(numpy.stack(leaves))
        else:
            layout = layouts.get(path, Layout(dim % first.ndim, 1, 1))
            joined.append(first if layout is None else _join_rows(leaves, layout, numpy, path))
    return flats[0].structure.unflatten(joined)


def _join_rows(arrays: Sequence[Any], layout: Layout, numpy: Any, path: str) -> Any:
    if len({layout.resized(array.shape, 0) for array in arrays}) > 1:
        raise ValueError(
            f"`{path}` has the shapes {sorted({array.shape for array in arrays})}, which cannot be "
            f"joined along axis {layout.axis}. Pad the inputs to one size."
        )
    if layout.repeats == 1:
        return numpy.concatenate(arrays, layout.axis)
    counts = [array.shape[layout.axis] // (layout.repeats * layout.run) for array in arrays]
    unfolded = [a.reshape(layout.unfolded(a.shape, n)) for a, n in zip(arrays, counts, strict=True)]
    return numpy.concatenate(unfolded, layout.axis + 1).reshape(
        layout.resized(arrays[0].shape, sum(counts))
    )
