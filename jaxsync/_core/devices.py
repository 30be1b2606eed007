"""Chooses devices, and puts arrays on them."""

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsync._core.scope import AXIS
from jaxsync._gpu import leave_gpu_memory_for_torch

DeviceLike = Any  # a `jax.Device`, or its id

with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


def use_cpu_devices(count: int) -> None:
    """Makes JAX see the CPU as `count` devices. Call it before JAX first computes anything.

    Calling it again with the same count does nothing, so a notebook cell can run twice.
    """
    if type(count) is not int or count < 1:
        raise ValueError(f"The number of CPU devices must be a positive int, but is {count!r}.")
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:
        if (present := jax.local_device_count("cpu")) != count:
            raise RuntimeError(
                f"JAX has already started with {present} CPU device(s), so it cannot have {count}. "
                "Restart Python (in Jupyter, the kernel) and call `use_cpu_devices` first."
            ) from None


def find_device(wanted: DeviceLike, argument: str, platform: str | None = None) -> jax.Device:
    if isinstance(wanted, jax.Device):
        return wanted
    by_id = {device.id: device for device in jax.devices(platform)}
    try:
        return by_id[operator.index(wanted)]
    except (KeyError, TypeError):
        advice = "Choose among those, or leave it out for all of them."
        if (platform or jax.default_backend()) == "cpu":
            advice = "For more CPU devices, call `jaxsync.use_cpu_devices` before anything else."
        raise ValueError(
            f"`{argument}` names the device {wanted!r}, but JAX has only the ids {list(by_id)}. "
            f"{advice}"
        ) from None


@dataclass(frozen=True)
class Devices:
    """The devices of a parallel call, in the order of its axis."""

    all: tuple[jax.Device, ...]

    @classmethod
    def choose(cls, wanted: Iterable[DeviceLike] | None, argument: str) -> "Devices":
        leave_gpu_memory_for_torch()
        if wanted is None:
            return cls(tuple(sorted(jax.devices(), key=lambda device: device.process_index)))
        if not isinstance(wanted, Iterable):
            raise TypeError(
                f"`{argument}` must be a list of devices or of their ids, but is {wanted!r}. "
                "For the first n devices, pass `range(n)`."
            )
        devices = tuple(find_device(device, argument) for device in wanted)
        if not devices or len(set(devices)) < len(devices):
            raise ValueError(
                f"`{argument}` must name at least one device, and none twice, but names "
                f"{[device.id for device in devices]}."
            )
        if len({device.platform for device in devices}) > 1:
            raise ValueError(f"`{argument}` mixes platforms: {devices}. Choose from one.")
        return cls(devices)

    @classmethod
    def choose_local(cls, wanted: Iterable[DeviceLike] | None, argument: str) -> "Devices":
        leave_gpu_memory_for_torch()
        devices = cls.choose(jax.local_devices() if wanted is None else wanted, argument)
        if devices.spans_hosts:
            raise ValueError(
                f"`{argument}` names devices of other hosts, which only `Trainer` can use."
            )
        return devices

    def __len__(self) -> int:
        return len(self.all)

    @functools.cached_property
    def local_positions(self) -> list[int]:
        """Where along the axis this process's devices are."""
        here = jax.process_index()
        return [i for i, device in enumerate(self.all) if device.process_index == here]

    @property
    def spans_hosts(self) -> bool:
        return len(self.local_positions) < len(self)

    @property
    def are_local_cpus(self) -> bool:
        return self.all[0].platform == "cpu" and not self.spans_hosts

    @functools.cached_property
    def _shardings(self) -> tuple[NamedSharding, NamedSharding]:
        mesh = Mesh([self.all[position] for position in self.local_positions], (AXIS,))
        return NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec(AXIS))

    def replicate(self, tree: Any) -> Any:
        """A copy of each array on every local device."""
        return tree if is_staging() else jax.device_put(tree, self._shardings[0])

    def own_copy(self, tree: Any) -> Any:
        """Like `replicate`, in memory that nothing else holds, so that it may be donated."""

        def copy(array: jax.Array | np.ndarray) -> jax.Array:
            if not isinstance(array, jax.Array):
                return self.replicate(np.array(array))
            # A weak type would turn strong in the first step, and the second would compile again.
            placed = self.replicate(
                jnp.asarray(array, array.dtype) if getattr(array, "weak_type", False) else array
            )
            # In one call, `may_alias=False` would still reuse the buffer on the array's own device.
            return jax.device_put(placed, may_alias=False)

        return jax.tree.map(copy, tree)

    def constant(self, numbers: np.ndarray) -> jax.Array:
        """`replicate` for a few numbers, which are not sent again while they stay the same."""
        if is_transformed():
            return self.replicate(numbers)
        dtype = jax.dtypes.canonicalize_dtype(numbers.dtype)
        return _sent(self, dtype, numbers.shape, numbers.astype(dtype).tobytes())

    def shard(self, array: Any) -> Any:
        """One slice of the array's first axis on each local device."""
        if is_staging():
            return array
        if not isinstance(array, np.ndarray):
            return jax.device_put(array, self._shardings[1])
        # In a third of the time that `device_put` takes, but JAX does not count it as explicit.
        with jax.transfer_guard_host_to_device("allow"):
            return jax.make_array_from_callback(array.shape, self._shardings[1], array.__getitem__)


@functools.lru_cache(64)
def _sent(devices: Devices, dtype: np.dtype, shape: tuple[int, ...], data: bytes) -> jax.Array:
    return devices.replicate(np.frombuffer(data, dtype).reshape(shape))


def is_transformed() -> bool:
    """Whether this runs under `jax.jit`, `jax.grad` or another transformation. Quick to ask."""
    return get_opaque_trace_state() != _UNTRANSFORMED


def is_staging() -> bool:
    """Whether this runs under `jax.jit`, where the compiler places arrays, and not the caller."""
    return is_transformed() and isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer)


def first_copy(replicated: jax.Array) -> jax.Array:
    """A replicated array as its first device holds it, without waiting for it."""
    if isinstance(replicated, jax.core.Tracer):
        return replicated
    return replicated.addressable_data(0)


def detached_copy(array: jax.Array) -> jax.Array:
    """A copy that is tied to no device, like a new array, so that it mixes with any other."""
    return detached_copies([array])[0]


def detached_copies(arrays: Iterable[jax.Array]) -> list[jax.Array]:
    """Each one's `detached_copy`. They are made on the default device, not through the host."""
    own = list(map(first_copy, arrays))
    types = tuple(jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in own)
    copy = _compiled_copy(types, jax.default_device.value)
    return copy(jax.device_put(own, copy.input_shardings[0][0]))


@functools.lru_cache(256)
def _compiled_copy(types: tuple[jax.ShapeDtypeStruct, ...], device: object) -> jax.stages.Compiled:
    # Under plain `jit`, the result of an array that is tied to a device would be tied to it too.
    with jax.enable_x64(True):  # so that no dtype is narrowed
        return jax.jit(lambda arrays: list(map(jnp.copy, arrays))).lower(list(types)).compile()


def moved_like(replicated: jax.Array, old: jax.Array) -> jax.Array:
    """The new value of a model's array, placed as the old one was."""
    if is_staging():
        return replicated
    value, old = (
        a.to_concrete_value() if isinstance(a, jax.core.Tracer) else a for a in (replicated, old)
    )
    if value is None or old is None:  # under `vmap`
        return replicated
    return jax.device_put(value, old.sharding) if old.committed else detached_copy(value)
