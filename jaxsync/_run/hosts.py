"""What the processes of a run on several hosts tell each other. On one host, nothing."""

import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import broadcast_one_to_all, process_allgather

from jaxsync._core import Devices, chunk_sizes
from jaxsync._parallel import Batch, read_batch, require_rows

T = TypeVar("T")

_FAILED = -1


class HostBatch(NamedTuple):
    """This host's part of a batch. If it has no rows of it, `own` serves only as padding."""

    own: Batch
    rows_by_host: list[int]


class Hosts:
    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self.are_several = devices.spans_hosts
        self.index = jax.process_index() if self.are_several else 0
        self._filler: Batch | None = None
        present = {device.process_index for device in devices.all}
        if self.are_several and len(present) < jax.process_count():
            raise ValueError(
                f"`devices` are on the processes {sorted(present)} of {jax.process_count()}. "
                "Choose devices of every process, or of this one only."
            )

    def batches(self, loader: Iterable[object]) -> Iterator[HostBatch]:
        """This host's batches, each with every host's number of rows, until no host has any."""
        trees = iter(loader)

        def read() -> Batch | None:
            for tree in trees:
                batch = read_batch([tree], "batch")
                return batch if self.are_several else require_rows(batch)
            return None

        while shared := self._share(read):
            yield shared

    def _share(self, read: Callable[[], Batch | None]) -> HostBatch | None:
        """Reads this host's batch, and learns every host's number of rows. None if no host has any.

        A host without rows gets a batch to use as padding. If one host fails, all of them raise.
        """
        if not self.are_several:
            batch = read()
            return None if batch is None else HostBatch(batch, [batch.rows])
        try:
            batch = read()
        except Exception:
            _allgather([_FAILED, 0])
            raise
        rows = 0 if batch is None else batch.rows
        batch = batch if rows else self._filler
        rows_by_host, shapes = _allgather([rows, _digest(batch)]).T.tolist()
        if _FAILED in rows_by_host:
            raise _other_host_failed(rows_by_host.index(_FAILED), "to read its batch")
        if not any(rows_by_host):
            return None
        if len(set(shapes)) > 1:
            batch = self._reconcile(batch if rows else None)
        self._filler = batch
        return HostBatch(batch, rows_by_host)  # type: ignore[arg-type]

    def _reconcile(self, batch: Batch | None) -> Batch:
        samples = self.gather(None if batch is None else batch.sample())
        (first, sample), *others = [(host, s) for host, s in enumerate(samples) if s is not None]
        for host, other in others:
            if _digest(other) != _digest(sample):
                raise ValueError(
                    f"Process {first} has {sample.signature.describe_arrays()}, but process {host} "
                    f"has {other.signature.describe_arrays()}. Hosts may differ only in their "
                    "number of rows, so pad the other axes to one size."
                )
        return sample if batch is None else batch

    def counts(self, rows_by_host: list[int]) -> tuple[int, ...]:
        """The rows of each device, when each host shares its own among its devices."""
        if not self.are_several:
            return chunk_sizes(rows_by_host[0], len(self._devices))
        owners = [device.process_index for device in self._devices.all]
        shares = [iter(chunk_sizes(n, owners.count(host))) for host, n in enumerate(rows_by_host)]
        return tuple(next(shares[owner]) for owner in owners)

    def gather(self, value: T) -> list[T]:
        """Every host's value."""
        if not self.are_several:
            return [value]
        data = np.frombuffer(pickle.dumps(value), np.uint8)
        padded = np.pad(data, (0, _allgather([data.size]).max() - data.size))
        return [pickle.loads(row.tobytes()) for row in process_allgather(padded)]

    def from_first(self, arrays: list[jax.Array]) -> list[jax.Array]:
        return broadcast_one_to_all(arrays) if self.are_several and arrays else arrays

    def on_first(self, action: Callable[[], None], doing: str) -> None:
        """Runs `action` on the first host, while the others wait for its outcome."""
        self.together(action if self.index == 0 else lambda: None, doing)

    def together(self, action: Callable[[], T], doing: str) -> T:
        """Runs `action` on every host. If it fails on one, all raise, and none is left waiting."""
        try:
            result = action()
        except Exception as error:
            self.gather(f"{type(error).__name__}: {error}")
            raise
        for host, failure in enumerate(self.gather(None)):
            if failure is not None:
                raise _other_host_failed(host, f"{doing} ({failure})")
        return result


def _allgather(numbers: list[int]) -> np.ndarray:
    return np.asarray(process_allgather(np.array(numbers, np.int32)))


def _digest(batch: Batch | None) -> int:
    return 0 if batch is None else zlib.crc32(batch.signature.describe_arrays().encode()) >> 1


def _other_host_failed(host: int, doing: str) -> RuntimeError:
    return RuntimeError(f"Process {host} failed {doing}. Its own traceback gives the cause.")
