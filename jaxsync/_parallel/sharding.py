"""Arrays of which each device holds a part, and code on them that XLA spreads over the devices.

Inside `jax.pmap` a program is one device's. A `Continued` body hands its results on to code that
is written for whole arrays, so that a norm or a matrix product there needs no care.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxsync._core import AXIS, Devices

Tree = TypeVar("Tree")

#: Smaller arrays stay whole: a collective would cost more than their copies do.
LEAST_SHARDED_SIZE = 2**14


@dataclass(frozen=True)
class ShardLayout:
    """Cuts one axis into a part for each device, with zeros at its end if it does not divide."""

    shape: tuple[int, ...]
    axis: int
    devices: Devices

    @classmethod
    def of(cls, shape: tuple[int, ...], devices: Devices) -> "ShardLayout | None":
        """None for an array that stays whole. The first axis is cut unless that wastes memory."""
        if len(devices) == 1 or math.prod(shape) < LEAST_SHARDED_SIZE:
            return None
        waste = [max(-length % len(devices) / length, 0.02) for length in shape]
        return cls(shape, waste.index(min(waste)), devices)

    @property
    def sharding(self) -> NamedSharding:
        return NamedSharding(_mesh(self.devices), PartitionSpec(*[None] * self.axis, AXIS))

    @property
    def _padding(self) -> list[tuple[int, int]]:
        ends = (-length % len(self.devices) for length in self.shape)
        return [(0, end if axis == self.axis else 0) for axis, end in enumerate(ends)]

    def place(self, array: "np.ndarray | jax.Array | ShardedArray") -> "ShardedArray":
        """A copy of an array that every host has whole."""
        padded = np.asarray(array)
        if self._padding[self.axis][1]:
            padded = np.pad(padded, self._padding)
        parts = jax.make_array_from_callback(
            padded.shape, self.sharding, lambda i: padded[i].copy()
        )
        return ShardedArray(parts, self)

    def sum_over_devices(self, own: jax.Array) -> jax.Array:
        """In a body: this device's part of the sum of every device's `own`."""
        # Flat, or XLA copies a 1x1 kernel only to reorder its axes of length 1.
        before, after = self.shape[: self.axis], self.shape[self.axis + 1 :]
        flat = self._pad(own).reshape(*before, -1)
        part = lax.psum_scatter(flat, AXIS, scatter_dimension=self.axis, tiled=True)
        return part.reshape(*before, -1, *after)

    def joined(self, parts: jax.Array) -> "ShardedArray":
        """After a body: the array of which `parts` stacks the devices' parts."""
        shape = [length + end for length, (_, end) in zip(self.shape, self._padding, strict=True)]
        return self._constrained(jnp.moveaxis(parts, 0, self.axis).reshape(shape))

    def cut(self, whole: jax.Array) -> "ShardedArray":
        """After a body: has each device compute only its part of `whole`."""
        return self._constrained(self._pad(whole))

    def _pad(self, array: jax.Array) -> jax.Array:
        return jnp.pad(array, self._padding) if self._padding[self.axis][1] else array

    def _constrained(self, padded: jax.Array) -> "ShardedArray":
        return ShardedArray(lax.with_sharding_constraint(padded, self.sharding), self)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ShardedArray:
    padded: jax.Array
    layout: ShardLayout = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def dtype(self) -> np.dtype:
        return self.padded.dtype

    def astype(self, dtype: DTypeLike) -> "ShardedArray":
        return replace(self, padded=self.padded.astype(dtype))

    def copy_into(self, whole: np.ndarray) -> None:
        """Writes this host's parts, with no copy in between."""
        for shard in self.padded.addressable_shards:
            part = whole[shard.index]
            part[...] = np.asarray(shard.data)[tuple(map(slice, part.shape))]

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        """The whole array. On several hosts, all must ask for it together."""
        padded = self.padded
        whole = padded if padded.is_fully_addressable else process_allgather(padded, tiled=True)
        return np.array(np.asarray(whole)[tuple(map(slice, self.shape))], dtype, copy=copy)


def unpadded(array: jax.Array | ShardedArray) -> jax.Array:
    """After a body: the array in its own shape."""
    if not isinstance(array, ShardedArray):
        return array
    return array.padded[tuple(map(slice, array.shape))]


def on_every_device(tree: Tree, devices: Devices) -> Tree:
    """After a body: gathers each array that is no `ShardedArray`."""
    everywhere = NamedSharding(_mesh(devices), PartitionSpec())
    return _map_whole(lambda array: lax.with_sharding_constraint(array, everywhere), tree)


@dataclass(frozen=True)
class Continued:
    """A body, and `then(donated, shared, replicated, per_device)`, which gives the call's result.

    `donated` and `shared` may hold `ShardedArray`s, and so may the result. The body sees None in
    their place.
    """

    body: Callable[..., tuple[Any, Any]]
    then: Callable[..., object]

    def __call__(self, *args: object) -> tuple[object, object]:
        return self.body(*args)


def continued(
    mapped: Callable[..., Any], then: Callable[..., object], devices: Devices
) -> Callable[..., Any]:
    """A mapped body and what follows it, as a function of the operands of `parallelize`.

    On one host they are one program, for the caller to compile. On several they are two, since
    `jax.pmap` takes each host's own arrays and cannot stand inside a program on global ones.
    """

    def after_body(donated: object, shared: object, results: tuple[object, object]) -> object:
        return on_every_device(then(donated, shared, *results), devices), None

    def on_device(donated: object, inputs: Any) -> object:
        return after_body(donated, inputs[0][0], mapped(*_without_sharded((donated, inputs))))

    def on_hosts(donated: object, inputs: Any) -> object:
        replicated, per_device = mapped(*_without_sharded((donated, inputs)))
        donated, shared, replicated = _map_whole(
            lambda array: _on_mesh(array, mesh), (donated, inputs[0][0], replicated)
        )
        per_device = jax.tree.map(lambda array: _on_mesh(array, mesh, AXIS), per_device)
        result = jitted(donated, shared, (replicated, per_device))
        return _map_whole(lambda array: _on_mesh(array, mesh.local_mesh), result)

    mesh, jitted = _mesh(devices), jax.jit(after_body, donate_argnums=0)
    return on_hosts if devices.spans_hosts else on_device


@functools.cache
def _mesh(devices: Devices) -> Mesh:
    """The one that `jax.pmap` uses."""
    return Mesh(devices.all, (AXIS,))


def _on_mesh(array: jax.Array, mesh: Mesh, axis: str | None = None) -> jax.Array:
    """The same buffers as this host's part of a global array, or as an array of its own."""
    shape = (mesh.size, *array.shape[1:]) if axis else array.shape
    sharding = NamedSharding(mesh, PartitionSpec(axis) if axis else PartitionSpec())
    parts = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(shape, sharding, parts)


def _is_sharded(node: object) -> bool:
    return isinstance(node, ShardedArray)


def _map_whole(function: Callable[[jax.Array], jax.Array], tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x if _is_sharded(x) else function(x), tree, is_leaf=_is_sharded)


def _without_sharded(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: None if _is_sharded(x) else x, tree, is_leaf=_is_sharded)
