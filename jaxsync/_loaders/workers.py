"""Keeps the random state of a DataLoader's persistent workers, which outlives each epoch.

After each batch a worker writes its state to shared memory. Between epochs the workers are idle, so
that is the state with which they begin the next one.
"""

import contextlib
import multiprocessing
import pickle
import struct
import sys
import zlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeAlias

from jaxsync._changes import (
    are_equal,
    generator_states,
    generators_in,
    set_generator_states,
    slots_in,
)
from jaxsync._loaders.bookmark import States, WorkerStates
from jaxsync._loaders.sources import epoch_listeners, is_dataloader

DataLoader: TypeAlias = Any

#: Room for about 50 generators in each worker.
_SLOT_BYTES = 2**18
#: The size and the CRC-32 of the pickled states that follow.
_HEADER = struct.Struct("II")


def has_persistent_workers(value: object) -> bool:
    return is_dataloader(value) and vars(value)["persistent_workers"]


class Workers:
    """A DataLoader has no public handle on its running workers, so this uses its `_iterator`."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader
        #: Workers hold a copy of the dataset, which `set_epoch` reaches only through a restart.
        self.restart_each_epoch = bool(epoch_listeners(loader.dataset))
        #: An iterable dataset's code runs on after its last batch, where no state is recorded.
        self.is_iterable = isinstance(loader.dataset, _torch_data().IterableDataset)

    @contextlib.contextmanager
    def recording(self, initial: WorkerStates = None) -> Iterator[None]:
        """Workers that start inside this block record their state, and begin with `initial`."""
        loader = self._loader
        functions = loader.worker_init_fn, loader.collate_fn
        if not (self.restart_each_epoch or self.is_iterable):
            outer = _recorder_of(loader.collate_fn)
            initialize, collate = (
                (outer.user_initialize, outer.user_collate) if outer else functions
            )
            recorder = _Recorder(loader.num_workers, initialize, collate, initial or [])
            loader.worker_init_fn, loader.collate_fn = recorder.initialize, recorder.collate
        try:
            yield
        finally:
            loader.worker_init_fn, loader.collate_fn = functions

    def states(self) -> WorkerStates:
        if self._loader._iterator is None or self.restart_each_epoch:
            return None
        recorder = _recorder_of(self._loader._iterator._collate_fn)
        return recorder.read() if recorder else []

    def observe(self) -> None:
        """Restarts workers that were started without a recorder, as by a look at one batch."""
        if self.states() == [] and not self.is_iterable:
            self._restart([])

    def set_states(self, states: WorkerStates) -> None:
        if states is None:
            self.stop()
        elif not are_equal(states, self.states()):
            self._restart(states)

    def stop(self) -> None:
        if self._loader._iterator is not None:
            # A traceback may hold the iterator, so dropping it would not end the processes.
            self._loader._iterator._shutdown_workers()
            self._loader._iterator = None

    def _restart(self, states: list[States]) -> None:
        """Starts the workers, and gives them nothing to load.

        A start draws their seed. So the next `iter(loader)` draws what it does in a later epoch.
        """
        self.stop()
        attributes = self._loader.__dict__  # a DataLoader refuses to have its sampler assigned
        name = "sampler" if self._loader.batch_sampler is None else "batch_sampler"
        sampler = attributes[name]
        attributes[name] = gate = _Gate(sampler)
        try:
            with self.recording(states):
                iter(self._loader)
                iter(self._loader)  # which returns once every worker has answered
        finally:
            attributes[name], gate.is_open = sampler, True


class _Gate:
    """A sampler that is empty until it is opened."""

    def __init__(self, sampler: Any) -> None:
        self._sampler, self.is_open = sampler, False

    def __iter__(self) -> Iterator[object]:
        return iter(self._sampler if self.is_open else ())

    def __len__(self) -> int:
        return len(self._sampler)


class _Recorder:
    """Wraps `worker_init_fn` and `collate_fn`. Each worker gets a copy, which shares `_slots`."""

    def __init__(
        self,
        workers: int,
        initialize: Callable[[int], None] | None,
        collate: Callable[[object], object],
        initial: list[States],
    ) -> None:
        self.user_initialize, self.user_collate, self._initial = initialize, collate, initial
        self._slots = [multiprocessing.RawArray("B", _SLOT_BYTES) for _ in range(workers)]
        self._generators: dict[str, Any] = {}
        self._worker: int | None = None

    def initialize(self, worker: int) -> None:
        if self.user_initialize:
            self.user_initialize(worker)
        if (info := _torch_data().get_worker_info()) is None:
            return
        self._worker = worker
        self._generators = generators_in(slots_in({"worker": [info.dataset, self.user_collate]}))
        if len(self._initial) == len(self._slots):
            set_generator_states(self._generators, self._initial[worker])
        self._write(worker)

    def collate(self, examples: object) -> object:
        batch = self.user_collate(examples)
        if self._worker is not None:
            self._write(self._worker)
        return batch

    def read(self) -> list[States]:
        """Empty if some worker's state did not fit, or is being written."""
        states = []
        for slot in map(bytes, self._slots):
            size, checksum = _HEADER.unpack_from(slot)
            data = slot[_HEADER.size : _HEADER.size + size]
            if not size or zlib.crc32(data) != checksum:
                return []
            states.append(pickle.loads(data))
        return states

    def _write(self, worker: int) -> None:
        data = pickle.dumps(generator_states(self._generators))
        record = (_HEADER.pack(len(data), zlib.crc32(data)) + data)[:_SLOT_BYTES]
        memoryview(self._slots[worker]).cast("B")[: len(record)] = record


def _recorder_of(collate: object) -> _Recorder | None:
    owner = getattr(collate, "__self__", None)
    return owner if isinstance(owner, _Recorder) else None


def _torch_data() -> ModuleType:
    return sys.modules["torch.utils.data"]
