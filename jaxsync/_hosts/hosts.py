"""What the processes of a run on several hosts tell each other. On one host, nothing."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import jax
from jax.experimental.multihost_utils import broadcast_one_to_all

from jaxsync._batch import Batch, read_batch, require_rows
from jaxsync._core import Devices, as_caller, chunk_sizes
from jaxsync._hosts.exchange import exchange

T = TypeVar("T")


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
        #: Called on all hosts before each batch is read.
        self.before_batch: Callable[[], None] | None = None
        present = {device.process_index for device in devices.all}
        if self.are_several and len(present) < jax.process_count():
            raise ValueError(
                f"`devices` are on the processes {sorted(present)} of {jax.process_count()}. "
                "Choose devices of every process, or of this one only."
            )

    def batches(self, loader: Iterable[object]) -> Iterator[HostBatch]:
        """This host's batches, each with every host's number of rows, until no host has any."""
        trees = as_caller(iter, loader)

        def read() -> Batch | None:
            for tree in trees:
                batch = read_batch([tree], "batch")
                return batch if self.are_several else require_rows(batch)
            return None

        while shared := self._share(functools.partial(as_caller, read)):
            yield shared

    def _share(self, read: Callable[[], Batch | None]) -> HostBatch | None:
        """Reads this host's batch, and learns every host's number of rows. None if no host has any.

        A host without rows gets a batch to use as padding. If one host fails, all of them raise.
        """
        if self.before_batch:
            self.before_batch()
        if not self.are_several:
            batch = read()
            return None if batch is None else HostBatch(batch, [batch.rows])
        with self.failing_together("to read its batch"):
            batch = read()
        rows = 0 if batch is None else batch.rows
        batch = batch if rows else self._filler
        messages = self.gather((rows, _digest(batch)))
        rows_by_host, shapes = [n for n, _ in messages], [shape for _, shape in messages]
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
            if other.signature.describe_arrays() != sample.signature.describe_arrays():
                raise ValueError(
                    f"Process {first} has {sample.signature.describe_arrays()}, but process {host} "
                    f"has {other.signature.describe_arrays()}. Hosts may differ only in their "
                    "number of rows, so pad the other axes to one size."
                )
            for path, _ in sample.shared_checksums().items() - other.shared_checksums().items():
                raise ValueError(
                    f"`{path}` is `Shared`, but has another value in process {host} than in "
                    f"process {first}. Draw it from one seed on all hosts, or give it a row axis."
                )
        return sample if batch is None else batch

    def counts(self, rows_by_host: list[int]) -> tuple[int, ...]:
        """The rows of each device, when each host shares its own among its devices."""
        if not self.are_several:
            return chunk_sizes(rows_by_host[0], len(self._devices))
        owners = [device.process_index for device in self._devices.all]
        shares = [iter(chunk_sizes(n, owners.count(host))) for host, n in enumerate(rows_by_host)]
        return tuple(next(shares[owner]) for owner in owners)

    def gather(self, value: T, patience: float | None = None) -> list[T]:
        """Every host's value. It waits for the hosts, at most `patience` seconds, but no device."""
        if not self.are_several:
            return [value]
        return exchange().gather(value, patience)  # type: ignore[return-value]

    def from_first(self, arrays: list[jax.Array]) -> list[jax.Array]:
        return broadcast_one_to_all(arrays) if self.are_several and arrays else arrays

    def together(self, action: Callable[[], T], doing: str) -> T:
        """Runs `action` on every host. If it fails on one, all raise, and none is left waiting."""
        with self.failing_together(doing):
            result = action()
        self.gather(None)
        return result

    @contextlib.contextmanager
    def failing_together(self, doing: str) -> Iterator[None]:
        """If the block raises, so does the next `gather` of every other host."""
        try:
            yield
        except BaseException as error:
            if self.are_several:
                exchange().announce(error, doing)
            raise


def _digest(batch: Batch | None) -> int:
    if batch is None:
        return 0
    return zlib.crc32(f"{batch.signature.describe_arrays()}{batch.shared_checksums()}".encode())
