"""Arrays that traced code leaves in Python objects, and that get their values from the devices.

After `state.key, key = jax.random.split(state.key)` or `losses.append(loss)`, the object holds a
tracer, which is dead once the trace ends. So each such tracer becomes one more result of the
program, and its value is put in its place as soon as the program has been launched.
"""

from collections.abc import Sequence

import jax

from jaxsync._core import Flat, detached_copies, flatten, is_staging, reachable
from jaxsync._model import key_data, like_keys
from jaxsync._watch import Place, Watch

#: Each place, with what it holds: a tracer, or a container that has some.
StoredArrays = list[tuple[Place, Flat]]


def take_stored_arrays(watch: Watch) -> tuple[list[jax.Array], StoredArrays]:
    """Call this inside the trace. Random keys are given as their raw data."""
    written = ((place, place.read()) for place in watch.written if place.can_be_assigned)
    stored = [
        (place, flatten(value, place.path, objects=True))
        for place, value in written
        if any(map(_is_tracer, reachable(value)))
    ]
    tracers = (leaf for _, flat in stored for leaf in flat.leaves if _is_tracer(leaf))
    return list(map(key_data, tracers)), stored


def put_stored_arrays(
    stored: StoredArrays, arrays: Sequence[jax.Array], device: jax.Device
) -> None:
    if not any(map(_is_tracer, arrays)):
        arrays = detached_copies(arrays)
    elif not is_staging():  # under the user's `grad`, where they join the call's outputs
        arrays = jax.device_put(arrays, device)
    values = iter(arrays)
    for place, flat in stored:
        leaves = (like_keys(next(values), x) if _is_tracer(x) else x for x in flat.leaves)
        place.assign(flat.structure.unflatten(leaves))


def _is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)
