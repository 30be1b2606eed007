"""Passes tensors to JAX's devices, and results back, in the way that suits each platform."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch import Tensor
from torch.cuda import comm

from torch_bridge._base import to_numpy, to_torch
from torch_bridge.nn._execute.devices import shares_gpus
from torch_bridge.nn._execute.packing import Packed, grouped

Arrays = list[jax.Array]
#: What a program is called on. Inside it, `unpacked` gives the arrays.
Operands = Packed | Arrays

_DLPACK_CPU = 1


class Output(NamedTuple):
    """Where a result goes, and how it is laid out there."""

    device: torch.device
    strides: tuple[int, ...] | None = None


class Transfers:
    """For any accelerator, through the host's memory.

    A tensor is split where its `axis` has `rows` entries. Any other goes to each device whole, as
    do the first `weights` of each call.
    """

    def __init__(self, devices: tuple[jax.Device, ...], axis: int, rows: int) -> None:
        self.devices, self.axis, self.rows = devices, axis, rows
        mesh = Mesh(devices, ("batch",))
        self.whole = NamedSharding(mesh, PartitionSpec())
        self.by_first_axis = NamedSharding(mesh, PartitionSpec("batch"))
        self._split = NamedSharding(mesh, PartitionSpec(*[None] * axis, "batch"))

    def shardings(self, arrays: Sequence[Any], weights: int = 0) -> list[NamedSharding]:
        def is_split(shape: Sequence[int]) -> bool:
            has_rows = len(shape) > self.axis and shape[self.axis] == self.rows
            return has_rows and not self.rows % len(self.devices)

        own = (self._split if is_split(x.shape) else self.whole for x in arrays[weights:])
        return [*[self.whole] * weights, *own]

    def types(self, specs: list[jax.ShapeDtypeStruct], weights: int) -> Any:
        """The types of what `send` makes of such tensors."""
        return self._packed(
            specs,
            weights,
            lambda group, sharding: jax.ShapeDtypeStruct(
                (group.size,), specs[group.slots[0].position].dtype, sharding=sharding
            ),
        )

    def send(
        self, tensors: Sequence[Tensor], weights: int = 0, views: "SharedWeights | None" = None
    ) -> Operands:
        return self._packed(
            tensors, weights, lambda group, how: self._put(group.joined(tensors), how)
        )

    def _packed(self, arrays: Sequence[Any], weights: int, buffer: Callable[..., Any]) -> Packed:
        shares = [
            1 if s is self.whole else len(self.devices) for s in self.shardings(arrays, weights)
        ]
        groups = grouped(arrays, shares, self.axis)
        buffers = [buffer(g, self.by_first_axis if g.shares > 1 else self.whole) for g in groups]
        return Packed(buffers, groups)

    def _put(self, rows: Tensor, sharding: NamedSharding) -> jax.Array:
        return jax.device_put(to_numpy(rows.ravel()), sharding)

    def fetch(self, arrays: Arrays, outputs: Sequence[Output]) -> list[Tensor]:
        """Call this after each program, before its operands are dropped."""
        pairs = zip(jax.device_get(arrays), outputs, strict=True)
        return [_assembled(x.shape, [((), to_torch(x))], output) for x, output in pairs]


class GpuTransfers(Transfers):
    """For GPUs that torch can address. Nothing passes through the host, and the host never waits.

    Torch and XLA each queue work on streams of their own, and each reuses freed memory in the
    order of its own streams alone. DLPack makes the receiver's stream wait for the sender's, so on
    each GPU they take turns:

    1. Torch packs the operands into new tensors, and XLA waits for those.
    2. XLA runs, and torch waits for a result. From then on torch may reuse the operands' memory.
    3. Torch copies the results into its own memory. XLA may reuse theirs only once it has waited
       for torch again, so they are kept until the next program's results are fetched.
    """

    _being_copied: dict[Hashable, Arrays] = {}  # noqa: RUF012  (shared by all programs)

    @property
    def _gpus(self) -> list[int]:
        return [device.local_hardware_id for device in self.devices]

    def _put(self, rows: Tensor, sharding: NamedSharding) -> jax.Array:
        if sharding is self.whole:
            first = rows[0].cuda(self._gpus[0], non_blocking=True)
            parts = comm.broadcast(first, self._gpus) if len(self._gpus) > 1 else [first]
        else:  # a row is copied on its own GPU too, since XLA needs aligned memory
            parts = [x.to(gpu, copy=True) for x, gpu in zip(rows, self._gpus, strict=True)]
        arrays = []
        for part in parts:
            with torch.cuda.device_of(part):  # torch exports from its current GPU only
                arrays.append(jax.dlpack.from_dlpack(part))
        return jax.make_array_from_single_device_arrays((rows.numel(),), sharding, arrays)

    def fetch(self, arrays: Arrays, outputs: Sequence[Output]) -> list[Tensor]:
        for shard in arrays[0].addressable_shards:
            torch.from_dlpack(shard.data)
        self._being_copied[tuple(map(torch.cuda.current_stream, self._gpus))] = arrays
        return [_assembled(x.shape, _parts(x), how) for x, how in zip(arrays, outputs, strict=True)]


class CpuTransfers(Transfers):
    """Every device reads torch's own memory, and torch takes over that of the results."""

    def types(self, specs: list[jax.ShapeDtypeStruct], weights: int) -> Any:
        pairs = zip(specs, self.shardings(specs, weights), strict=True)
        return [spec.update(sharding=sharding) for spec, sharding in pairs]

    def send(
        self, tensors: Sequence[Tensor], weights: int = 0, views: "SharedWeights | None" = None
    ) -> Operands:
        """Nothing may write to the tensors while the arrays are in use."""
        batch = tensors[weights:]
        own = (views or SharedWeights()).of(tensors[:weights], self)
        return [*own, *map(self.view, batch, self.shardings(batch))]

    def view(self, tensor: Tensor, sharding: NamedSharding) -> jax.Array:
        tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
        if sharding is self.whole:
            parts: Sequence[Tensor] = [tensor.contiguous()] * len(self.devices)
        else:
            parts = tensor.chunk(len(self.devices), self.axis)
        arrays = list(map(jax.dlpack.from_dlpack, map(_OnCpuDevice, parts, self.devices)))
        return jax.make_array_from_single_device_arrays(tuple(tensor.shape), sharding, arrays)

    def fetch(self, arrays: Arrays, outputs: Sequence[Output]) -> list[Tensor]:
        tensors = []
        for array, (device, strides) in zip(arrays, outputs, strict=True):
            (_, first), *others = parts = _parts(array)
            if others or strides not in (None, first.stride()):
                first = _assembled(array.shape, parts, Output(device, strides))
            tensors.append(first.to(device))
        return tensors


def transfers_for(devices: tuple[jax.Device, ...], axis: int, rows: int) -> Transfers:
    if shares_gpus():
        return GpuTransfers(devices, axis, rows)
    return (CpuTransfers if devices[0].platform == "cpu" else Transfers)(devices, axis, rows)


class SharedWeights:
    """Keeps the arrays that are views of a module's tensors, and so are never out of date."""

    def __init__(self) -> None:
        self._arrays: dict[Hashable, jax.Array] = {}

    def of(self, tensors: Sequence[Tensor], transfers: CpuTransfers) -> Arrays:
        kept: dict[Hashable, jax.Array] = {}
        known, arrays = self._arrays, []
        for tensor in tensors:
            address = tensor.data_ptr()
            key = address, tensor.shape, tensor.stride(), tensor.dtype, transfers.whole
            if (array := known.get(key)) is None:
                array = transfers.view(tensor, transfers.whole)
                shards = array.addressable_shards
                if all(shard.data.unsafe_buffer_pointer() == address for shard in shards):
                    kept[key] = array
            else:
                kept[key] = array
            arrays.append(array)
        self._arrays = kept
        return arrays


class _OnCpuDevice:
    """Offers a tensor's memory as that of one of JAX's CPU devices, which all share the host's."""

    def __init__(self, tensor: Tensor, device: jax.Device) -> None:
        # `contiguous` leaves any stride on an axis of size 1, which JAX reads as another layout.
        self._tensor = tensor.contiguous().as_strided(tensor.shape, _row_major(tensor.shape))
        self._id = device.local_hardware_id

    def __dlpack__(self, **options: Any) -> object:
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU, self._id


def _row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def _parts(array: jax.Array) -> list[tuple[Any, Tensor]]:
    """Views of the array's pieces, each with its place in the whole."""
    if array.is_fully_replicated:
        return [((), torch.from_dlpack(array.addressable_data(0)))]
    shards = (shard for shard in array.addressable_shards if shard.replica_id == 0)
    return [(shard.index, torch.from_dlpack(shard.data)) for shard in shards]


def _assembled(shape: Sequence[int], parts: list[tuple[Any, Tensor]], output: Output) -> Tensor:
    strides = output.strides or _row_major(shape)
    whole = torch.empty_strided(shape, strides, dtype=parts[0][1].dtype, device=output.device)
    for index, part in parts:
        whole[index].copy_(part)
    return whole
