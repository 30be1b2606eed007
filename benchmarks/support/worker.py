"""A training step in a process of its own, so that its memory and its first step are its own."""

import multiprocessing
import os
import resource
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

import jax
import torch

import jaxsync
from benchmarks.support.steps import STEPS
from benchmarks.support.workloads import DEPTHS, ROWS

# Otherwise JAX takes most of a GPU's memory at once, and the next process finds none.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


class Worker:
    """Calling it takes one step. `repeat` makes the batch that many times as large."""

    def __init__(self, library: str, row: str, repeat: int = 1) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, library, row, repeat))
        self._process.start()
        theirs.close()
        #: From the torch module to the end of the first step.
        self.first_seconds = self._receive()

    def __call__(self) -> float:
        self._pipe.send("step")
        return self._receive()

    def finish(self) -> float:
        """Ends the process. Returns its peak memory in MB, over what its imports took."""
        self._pipe.send("finish")
        megabytes = self._receive()
        self._process.join()
        return megabytes

    def _receive(self) -> Any:
        try:
            answer = self._pipe.recv()
        except EOFError:
            raise RuntimeError("its process died") from None
        if isinstance(answer, str):
            raise RuntimeError(answer)
        return answer


def _serve(pipe: Connection, library: str, row: str, repeat: int) -> None:
    jaxsync.use_cpu_devices(2)
    imports = _peak_resident_bytes()
    torch.manual_seed(0)
    work = (ROWS | DEPTHS)[row]()
    work.inputs, work.labels = (torch.cat([x] * repeat) for x in (work.inputs, work.labels))
    start = time.perf_counter()
    try:
        step = STEPS[library](work)
        step()
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {str(error).strip().splitlines()[0][:150]}")
        return
    pipe.send(time.perf_counter() - start)
    while pipe.recv() == "step":
        pipe.send(step())
    pipe.send((_peak_device_bytes(library) or _peak_resident_bytes() - imports) / 1e6)


def _peak_device_bytes(library: str) -> int:
    if is_pytorch(library):
        return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
    return sum((d.memory_stats() or {}).get("peak_bytes_in_use", 0) for d in jax.local_devices())


def _peak_resident_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open("/proc/self/status") as status:  # `ru_maxrss` would include the parent's peak
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024


def is_pytorch(library: str) -> bool:
    return library.startswith(("torch ", "torch."))
