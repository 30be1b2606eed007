"""The ranks of a torch process group as peers.

Statistics go from device to device, by a program on `jax.distributed` that only adds them up.
Votes, and the statistics of layers that run in torch, go through the hosts, by a Gloo group of our
own. So they never queue behind gradients, and a vote does not wait for a GPU.
"""

import contextlib
import functools
import itertools
import os
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import torch
import torch.distributed as dist
import torch.nn.functional as F
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from jaxsync.extend import on_own_devices
from torch_bridge._base import to_torch
from torch_bridge._record import recording_lock, without_process_groups
from torch_bridge.nn._execute.cluster import Cluster
from torch_bridge.nn._execute.peers import Axis, Peers
from torch_bridge.nn._execute.replay import DeviceSplit

_groups: "weakref.WeakKeyDictionary[dist.ProcessGroup, RankGroup]" = weakref.WeakKeyDictionary()


@on_own_devices
def rank_group(group: dist.ProcessGroup, module: nn.Module) -> "RankGroup":
    """The first call with a group connects its ranks, so all of them must make it."""
    if group not in _groups:
        gpu = next((x.device.index for x in module.parameters() if x.is_cuda), None)
        if gpu is None and torch.cuda.is_available():
            gpu = int(os.environ.get("LOCAL_RANK", dist.get_rank())) % torch.cuda.device_count()
        _groups[group] = RankGroup(group, gpu)
    return _groups[group]


class RankGroup:
    """Adds up over any `members` of a process group. Ranks have their global numbers."""

    def __init__(self, group: dist.ProcessGroup, gpu: int | None) -> None:
        self._cluster = cluster = Cluster(group, gpu)
        self.axis = Axis(tuple(dist.get_process_group_ranks(group)), dist.get_rank())
        self.device, self._devices = cluster.device, cluster.devices
        self._gloo: Any = None
        self._connections = itertools.count()
        self._connect()

    def _connect(self) -> None:
        store = dist.PrefixStore(str(next(self._connections)), self._cluster.store)
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=self._cluster.address)]
        options._timeout = self._cluster.store.timeout
        self._gloo = dist.ProcessGroupGloo(store, self.axis.index, len(self.axis.members), options)  # type: ignore[arg-type]

    def hang_up(self) -> None:
        """Makes the ranks that wait for this one raise. If all go on, they connect again."""
        self._gloo = None

    def sum_on_hosts(self, members: Sequence[int], tensor: Tensor) -> Tensor:
        if self._gloo is None:
            self._connect()
        own, pending = tensor.cpu().contiguous(), []
        parts = [own if rank == self.axis.own else torch.empty_like(own) for rank in members]
        try:
            for peer, part in zip(map(self.axis.members.index, members), parts, strict=True):
                if part is not own:
                    pending += [self._gloo.recv([part], peer, 0), self._gloo.send([own], peer, 0)]
            while pending:
                pending.pop().wait()
        except RuntimeError as error:
            pending.clear()
            self.hang_up()
            raise RuntimeError(
                f"Rank {self.axis.own} waited for the others in batch norm, but one has failed, "
                "ended or timed out. Its own output gives the cause."
            ) from error
        return torch.stack(parts).sum(0, dtype=own.dtype)

    def sum_on_devices(self, members: Sequence[int], vector: jax.Array) -> jax.Array:
        if self._devices is None:
            total = self.sum_on_hosts(members, to_torch(vector))
            return jax.device_put(total.numpy(), vector.sharding)
        devices = tuple(self._devices[self.axis.members.index(rank)] for rank in members)
        sharding, all_reduce = _all_reduce(devices)
        shape = (len(members) * len(vector),)
        joined = jax.make_array_from_single_device_arrays(shape, sharding, [vector])
        return all_reduce(joined).addressable_data(0)


@functools.cache
def _all_reduce(devices: tuple[jax.Device, ...]) -> tuple[NamedSharding, Callable[..., jax.Array]]:
    mesh, by_rank = Mesh(devices, ("ranks",)), PartitionSpec("ranks")
    add_up = functools.partial(jax.lax.psum, axis_name="ranks")
    mapped = jax.shard_map(add_up, mesh=mesh, in_specs=by_rank, out_specs=PartitionSpec())
    return NamedSharding(mesh, by_rank), jax.jit(mapped)


class Ranks(Peers):
    """The ranks in one call.

    Args:
        present: Those that take part. Under `join`, some have run out of batches.
    """

    #: The layers whose statistics they share, in training mode.
    _kind: type[nn.Module] = _BatchNorm

    def __init__(self, group: RankGroup, present: Sequence[int]) -> None:
        self._group, self._present, self.axis = group, present, group.axis

    def axis_of(self, module: nn.Module | None) -> Axis | None:
        if not (isinstance(module, self._kind) and module.training and len(self.axis.members) > 1):
            return None
        if (own := getattr(module, "process_group", None)) is None:
            return self.axis
        if not set(members := dist.get_process_group_ranks(own)) <= set(self.axis.members):
            raise ValueError(
                f"A batch norm's `process_group` has the ranks {members}, but the wrapper's has "
                f"only {list(self.axis.members)}. Give the layer a group within the wrapper's."
            )
        return Axis(tuple(members), self.axis.own)

    def share_statistics_in(self, module: nn.Module) -> bool:
        for one in module.modules() if self._kind is _BatchNorm else ():
            is_scripted = isinstance(one, torch.jit.ScriptModule)
            if is_scripted and one.training and "BatchNorm" in one.original_name:  # type: ignore[operator]
                raise RuntimeError(
                    "A batch norm in TorchScript cannot take the statistics of all ranks. Wrap "
                    "the module as it was before `torch.jit.script`, or put that part in eval mode."
                )
        return super().share_statistics_in(module)

    def vote(self, place: str, ballot: int) -> list[int]:
        own = ballot * (torch.tensor(self._present) == self.axis.own)
        return self._sum_in_step(self._present, place, own).tolist()

    def _sum_in_step(self, members: Sequence[int], place: str, tensor: Tensor) -> Tensor:
        """A checksum of `place` goes along, so that two layers are never taken for one."""
        checksum = zlib.crc32(place.encode())
        own = F.pad(tensor.double().ravel(), (0, 1), value=checksum)
        total = self._group.sum_on_hosts(members, own.cpu())
        if total[-1] != checksum * len(members):
            raise RuntimeError(
                f"Rank {self.axis.own} has come to {place}, but another is elsewhere. All ranks "
                "must call the same batch norms in the same order, and use their results. Where a "
                "rank has nothing for one, give it a batch without rows."
            )
        return total[:-1].view(tensor.shape).to(tensor)

    def _among(self, axis: Axis) -> list[int]:
        return [rank for rank in self._present if rank in axis.members]

    def sum(self, axis: Axis, vector: jax.Array) -> jax.Array:
        return self._group.sum_on_devices(self._among(axis), vector)

    def sum_tensors(self, axis: Axis, place: str, tensor: Tensor) -> Tensor:
        return _Sum.apply(functools.partial(self._sum_in_step, self._among(axis), place), tensor)

    @contextlib.contextmanager
    def synchronizing(self, module: nn.Module, path: str) -> Iterator[None]:
        with super().synchronizing(module, path), contextlib.ExitStack() as stack:
            if isinstance(module, nn.SyncBatchNorm):
                stack.enter_context(recording_lock)
                stack.enter_context(without_process_groups())
            yield


class _SyncBatchNormRanks(Ranks):
    """Outside `DistributedDataParallel`, only the layers that torch would synchronize."""

    _kind = nn.SyncBatchNorm


def with_ranks(split: DeviceSplit, module: nn.Module) -> DeviceSplit:
    """As in torch, a `SyncBatchNorm` spans the ranks whichever wrapper calls it."""
    if not _spans_ranks(module):
        return split
    if len(split.devices) > 1:
        require_one_rank(module)
    group = rank_group(dist.group.WORLD, module)  # type: ignore[arg-type]
    return split._replace(
        devices=(group.device,), peers=_SyncBatchNormRanks(group, group.axis.members)
    )


def require_one_rank(module: nn.Module) -> None:
    """For a call on several devices."""
    if _spans_ranks(module):
        raise RuntimeError(
            f"{type(module).__name__} has a `SyncBatchNorm`, which spans all ranks, but this rank "
            "runs it on several devices. Start a rank for each device, and wrap the module in "
            "`torch_bridge.nn.DistributedDataParallel`."
        )


def _spans_ranks(module: nn.Module) -> bool:
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return False
    return any(isinstance(one, nn.SyncBatchNorm) and one.training for one in module.modules())


class _Sum(torch.autograd.Function):
    """Every rank's loss depends on the sum, so its gradient is a sum too."""

    @staticmethod
    def forward(ctx: Any, add_up: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        ctx.add_up = add_up
        return add_up(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:  # type: ignore[override]
        return None, _Sum.apply(ctx.add_up, gradient)
