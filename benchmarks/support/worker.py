"""A training step in a process of its own, so that its memory and its first step are its own."""

import contextlib
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import jax
import torch

import jaxsync
from benchmarks.support.steps import STEPS, wrapper_step
from benchmarks.support.workloads import ROWS, Work

RELEASE = "a0de3e8"

# Otherwise JAX takes most of a GPU's memory at once, and the next process finds none.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)


@contextlib.contextmanager
def checkout(commit: str) -> Iterator[str]:
    """A folder with the two packages as they were at `commit`."""
    with tempfile.TemporaryDirectory() as folder:
        archive = os.path.join(folder, "code.tar")
        command = ["git", "archive", "-o", archive, commit, "jaxsync", "torch_bridge"]
        subprocess.run(command, check=True)
        shutil.unpack_archive(archive, folder)
        yield folder


class Worker:
    """Calling it takes one step.

    Args:
        library: One of `STEPS`, or "wrapper".
        work: One of `ROWS`, or a function that can be pickled.
        repeat: Makes the batch that many times as large.
        code: A `checkout` to import in place of this one.
        cache: A directory for compiled programs.
    """

    def __init__(
        self,
        library: str,
        work: str | Callable[[], Work],
        repeat: int = 1,
        code: str | None = None,
        cache: str = "off",
    ) -> None:
        context, path = multiprocessing.get_context("spawn"), sys.path
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, library, work, repeat, cache))
        sys.path = [code, *path] if code else path  # which the process starts with
        self._process.start()
        sys.path = path
        theirs.close()
        #: From the torch module to the end of the first step, and the programs compiled.
        self.first_seconds, self.compilations = self._receive()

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


def _serve(pipe: Connection, library: str, row: Any, repeat: int, cache: str) -> None:
    os.environ["JAXSYNC_CACHE"] = cache
    jaxsync.use_cpu_devices(2)
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, fun_name="", **__: "backend_compile" in event and compiled.append(fun_name)
    )
    imports = _peak_resident_bytes()
    torch.manual_seed(0)
    work = ROWS.get(row, row)()
    work.inputs, work.labels = (torch.cat([x] * repeat) for x in (work.inputs, work.labels))
    start = time.perf_counter()
    try:
        step = (STEPS | {"wrapper": wrapper_step})[library](work)
        for inputs in work.first_inputs or [work.inputs]:
            work.inputs = inputs
            step()
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {str(error).strip().splitlines()[0][:150]}")
        return
    programs = compiled.count("jit(on_device)") + compiled.count("jit(_recycling)")
    pipe.send((time.perf_counter() - start, programs))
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
