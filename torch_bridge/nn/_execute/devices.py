"""Chooses the JAX devices, and passes tensors to and from them by DLPack.

On a CPU, every device reads torch's own memory. On a GPU, a tensor becomes an array where it is,
and JAX copies it from there to the other devices.
"""

import logging
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

#: No host has this many, so a larger id is a mistake even where ids are ignored.
MAX_DEVICE_ID = 63
_DLPACK_CPU = 1

DeviceLike: TypeAlias = "int | str | torch.device | jax.Device"


def device_id(device: DeviceLike, argument: str) -> int:
    """A device's position among this host's."""
    try:
        if isinstance(device, jax.Device):
            return jax.local_devices().index(device)
        if isinstance(device, str | torch.device):
            return torch.device(device).index or 0
        if 0 <= operator.index(device) <= MAX_DEVICE_ID:
            return operator.index(device)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ValueError(
        f"`{argument}` names the device {device!r}, but this host has the ids "
        f"{list(range(jax.local_device_count()))}. Give ids, or names such as 'cuda:0'."
    )


def device_ids_of(devices: Iterable[DeviceLike] | None) -> list[int]:
    if devices is not None and (isinstance(devices, str) or not isinstance(devices, Iterable)):
        raise TypeError(f"`device_ids` must be a list, but is {devices!r}. Write `[0, 1]`.")
    count = jax.local_device_count()
    ids = [device_id(device, "device_ids") for device in (() if devices is None else devices)]
    if len(set(ids)) < len(ids):
        raise ValueError(f"`device_ids` names a device twice: {ids}. Name each once.")
    if ids and max(ids) >= count:
        if jax.default_backend() != "cpu":
            raise ValueError(f"`device_ids` is {ids}, but JAX has only {list(range(count))}.")
        logging.getLogger("jaxsync").warning(
            "`device_ids` is %s, but JAX has no accelerator, so %d CPU device(s) stand in. For "
            "more, call `jaxsync.use_cpu_devices` first.",
            *(ids, min(len(ids), count)),
        )
    return ids or list(range(count))


def jax_devices(ids: Sequence[int]) -> tuple[jax.Device, ...]:
    """The devices that the ids stand for. Torch too runs a script that names GPUs without any."""
    present = jax.local_devices()
    if ids and max(ids) < len(present):
        return tuple(present[i] for i in ids)
    return tuple(present[: len(ids) or None])


class _OnCpuDevice:
    """Offers a tensor's memory as that of one of JAX's CPU devices, which all share the host's."""

    def __init__(self, tensor: torch.Tensor, device: jax.Device) -> None:
        self._tensor, self._id = tensor, device.local_hardware_id

    def __dlpack__(self, **options: Any) -> object:
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU, self._id


class Placement:
    """Puts tensors on the devices: split where an axis has `rows` entries, and else whole."""

    def __init__(self, devices: tuple[jax.Device, ...], axis: int, rows: int) -> None:
        self.devices, self.axis, self.rows = devices, axis, rows
        mesh = Mesh(devices, ("batch",))
        self.whole = NamedSharding(mesh, PartitionSpec())
        self.by_first_axis = NamedSharding(mesh, PartitionSpec("batch"))
        self._split = NamedSharding(mesh, PartitionSpec(*[None] * axis, "batch"))
        self.is_cpu = devices[0].platform == "cpu"

    def sharding(self, shape: Sequence[int]) -> NamedSharding:
        has_rows = len(shape) > self.axis and shape[self.axis] == self.rows
        return self._split if has_rows and not self.rows % len(self.devices) else self.whole

    def to_jax(self, tensor: torch.Tensor, sharding: NamedSharding | None = None) -> jax.Array:
        """An array that may share the tensor's memory. Nothing may write to either while in use."""
        sharding = sharding or self.sharding(tensor.shape)
        tensor = tensor.detach().resolve_conj().resolve_neg()
        if tensor.is_cuda and self.devices[0].platform == "gpu":
            with torch.cuda.device(tensor.device):
                return jax.device_put(jax.dlpack.from_dlpack(_row_major(tensor)), sharding)
        if not self.is_cpu:
            host = jax.local_devices(backend="cpu")[0]
            return jax.device_put(_from_host(tensor.cpu(), host), sharding)
        if sharding is self.whole:
            parts: Sequence[torch.Tensor] = [tensor.cpu().contiguous()] * len(self.devices)
        else:
            parts = tensor.cpu().chunk(len(self.devices), self.axis)
        arrays = list(map(_from_host, parts, self.devices))
        return jax.make_array_from_single_device_arrays(tuple(tensor.shape), sharding, arrays)


def _from_host(tensor: torch.Tensor, device: jax.Device) -> jax.Array:
    return jax.dlpack.from_dlpack(_OnCpuDevice(_row_major(tensor), device))


def _row_major(tensor: torch.Tensor) -> torch.Tensor:
    """`contiguous` leaves any stride on an axis of size 1, which JAX reads as another layout."""
    return tensor.contiguous().as_strided(tensor.shape, _row_major_strides(tensor.shape))


def _row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


class SharedWeights:
    """Keeps the arrays that are views of a module's tensors, and so are never out of date."""

    def __init__(self) -> None:
        self._arrays: dict[Hashable, jax.Array] = {}

    def to_jax(self, tensors: Sequence[torch.Tensor], placement: Placement) -> list[jax.Array]:
        kept: dict[Hashable, jax.Array] = {}
        known, arrays = self._arrays, []
        for tensor in tensors:
            address = tensor.data_ptr()
            key = address, tensor.shape, tensor.stride(), tensor.dtype, placement.whole
            if (array := known.get(key)) is None:
                array = placement.to_jax(tensor, placement.whole)
                shards = array.addressable_shards
                if all(shard.data.unsafe_buffer_pointer() == address for shard in shards):
                    kept[key] = array
            else:
                kept[key] = array
            arrays.append(array)
        self._arrays = kept
        return arrays


def to_torch(
    array: jax.Array, device: torch.device, strides: Sequence[int] | None = None
) -> torch.Tensor:
    """A tensor that takes over the array's memory where it can. Drop the array afterwards."""
    if array.is_fully_replicated:
        tensor = _from_device(array.addressable_data(0)).to(device)
        if strides is None or tensor.stride() == strides:
            return tensor
        parts = [((), tensor)]
    else:
        shards = (shard for shard in array.addressable_shards if shard.replica_id == 0)
        parts = [(shard.index, _from_device(shard.data)) for shard in shards]
    strides = strides or _row_major_strides(array.shape)
    whole = torch.empty_strided(array.shape, strides, dtype=parts[0][1].dtype, device=device)
    for index, part in parts:
        whole[index].copy_(part)
    return whole


def _from_device(array: jax.Array) -> torch.Tensor:
    (device,) = array.devices()
    if device.platform not in ("cpu", "gpu"):  # torch cannot address a TPU's memory
        array = jax.device_put(array, jax.local_devices(backend="cpu")[0])
    return torch.from_dlpack(array)
