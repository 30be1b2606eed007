"""Finds the input and the axis along which a part's work is divided among the devices.

Any choice gives the right result, but along channels or time every device would repeat most of the
work. Shapes cannot tell which axis holds the rows, so they only set the order in which axes are
tried. The plan of each shows how well it divides.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

import jaxsync.extend
from torch_bridge.nn._execute.packing import Bundles
from torch_bridge.nn._execute.program import Arrays

#: Each try is a trace.
_MOST_TRIES = 6
_SMALL_SHARE = 0.1

Function = Callable[[Sequence[jax.Array]], tuple[Arrays, jax.Array]]


class RowAxis(NamedTuple):
    position: int  # among the inputs
    axis: int


def likely_row_axes(
    shapes: Mapping[int, tuple[int, ...]], dim: int, rows: int
) -> tuple[RowAxis, ...]:
    """`dim` and `rows` are those of the wrapper's batch, and `shapes` a part's, by position."""

    def is_unlike_batch(option: RowAxis) -> bool:
        length = shapes[option.position][option.axis]
        # A first axis may have merged the rows with another, as with the regions of images.
        return not rows or (length != rows if option.axis else length % rows != 0)

    options = [
        RowAxis(position, axis % len(shape))
        for axis in (dim, 0, 1)
        for position, shape in shapes.items()
        if -len(shape) <= axis < len(shape) and all(shape)
    ]
    # Inputs of one length are cut together.
    distinct: dict[tuple[int, int], RowAxis] = {}
    for option in sorted(options, key=is_unlike_batch):
        distinct.setdefault((option.axis, shapes[option.position][option.axis]), option)
    return tuple(distinct.values())[:_MOST_TRIES]


class _Weights(nnx.Module):
    def __init__(self, arrays: Sequence[jax.Array], bundles: Bundles) -> None:
        self.bundles = bundles
        self.variables = nnx.List([nnx.Param(array) for array in bundles.joined(arrays)])


class Division:
    """Runs `function` on all devices, cut along `rows`. Its first inputs, the weights, stay whole.

    Args:
        bundles: Those of the weights. The gradients in each are summed in one collective.
    """

    def __init__(
        self,
        function: Function,
        bundles: Bundles,
        devices: Sequence[jax.Device],
        rows: RowAxis,
    ) -> None:
        self.rows, self._bundles = rows, bundles

        def on_whole_batch(model: _Weights, lead: jax.Array, *others: jax.Array) -> object:
            arrays = [
                *model.bundles.parted([variable[...] for variable in model.variables]),
                *others,
            ]
            arrays.insert(rows.position, lead)
            return function(arrays)

        self._call = jaxsync.extend.ParallelCall(on_whole_batch, devices, rows.axis)

    def repeated_share(self, types: Sequence[jax.ShapeDtypeStruct]) -> float:
        found: list[float] = []

        def measure(arrays: Arrays) -> None:
            found.append(self._call.repeated_share(*self._arguments(arrays, self._bundles)))

        jax.eval_shape(measure, types)
        return found[0]

    def __call__(self, arrays: Sequence[jax.Array]) -> tuple[Arrays, jax.Array]:
        return self._call(*self._arguments(arrays, self._bundles))

    def unbundled(self, arrays: Sequence[jax.Array]) -> tuple[Arrays, jax.Array]:
        """The same, with a trace that shows which weights each result depends on."""
        return self._call(*self._arguments(arrays, Bundles([None] * self._bundles.count)))

    def _arguments(self, arrays: Sequence[jax.Array], bundles: Bundles) -> list[Any]:
        """A parallel call takes the number of rows from its first array."""
        others = list(arrays)
        lead = others.pop(self.rows.position)
        return [_Weights(others[: bundles.count], bundles), lead, *others[bundles.count :]]


def best_division(
    function: Function,
    types: Sequence[jax.ShapeDtypeStruct],
    bundles: Bundles,
    devices: Sequence[jax.Device],
    options: Sequence[RowAxis],
    describe: Callable[[], object],
) -> tuple[Division, float]:
    """The first option that divides nearly all the work, or else the one that divides most.

    It comes with the share that it does not divide. `describe` is for the cache of programs.
    """
    divisions = [Division(function, bundles, devices, rows) for rows in options]

    def shares() -> list[float]:
        found = []
        for division in divisions:
            found.append(division.repeated_share(types) if len(devices) > 1 else 0.0)
            if found[-1] <= _SMALL_SHARE:
                break
        return found

    found = jaxsync.extend.remembered(shares, devices, describe)
    return divisions[found.index(min(found))], min(found)
