"""Shares the GPUs' memory between JAX and torch."""

import math
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_MEMORY_SETTINGS = (
    *("XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_ALLOCATOR"),
    *("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"),
)
_STATISTICS = "bytes_in_use", "pool_bytes"


def leave_gpu_memory_for_torch() -> None:
    """Makes JAX take memory as it needs it, and not 75% at its start, unless the user has chosen.

    JAX reads this when it first looks for devices, so it is said at import, and again before we
    look, in case torch was imported in between. A program without torch keeps JAX's default.
    """
    if "torch" in sys.modules and not any(map(os.environ.get, _MEMORY_SETTINGS)):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def with_memory_check(program: Any, devices: Sequence[jax.Device]) -> Any:
    """A jitted or compiled `program` that raises before it starts if a GPU lacks the memory."""
    return _MemoryChecked(program, devices) if devices[0].platform == "gpu" else program


class _MemoryChecked:
    """XLA would fail on that GPU alone, and the others would wait for it in a collective for ever.

    The first GPU is the usual one, since torch's tensors are there too. So the program's buffers
    are first allocated by a program that does nothing else. JAX keeps what it has once taken, so
    that is repeated only when more of it is in use than at any earlier check.
    """

    def __init__(self, program: Any, devices: Sequence[jax.Device]) -> None:
        self._program, self._devices = program, devices
        self._allocate: Callable[[], object] | None = None
        self._most_in_use = np.full(len(devices), -1)
        self._cycle = self  # so that only the collector frees it, which keeps the current GPU

    def __getattr__(self, name: str) -> Any:
        return getattr(self._program, name)

    def __call__(self, *operands: object) -> Any:
        if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(operands)):
            self._check(operands)
        return self._program(*operands)

    def _check(self, operands: tuple[object, ...]) -> None:
        pools = [device.memory_stats() or {} for device in self._devices]
        in_use, taken = np.array([[p.get(key, 0) for p in pools] for key in _STATISTICS])
        if all(in_use <= self._most_in_use):
            return
        if self._allocate is None:
            is_compiled = isinstance(self._program, jax.stages.Compiled)
            compiled = self._program if is_compiled else self._program.lower(*operands).compile()
            sizes = _buffer_sizes(compiled)
            everywhere = NamedSharding(Mesh(self._devices, ("all",)), PartitionSpec())
            self._bytes, self._allocate = (
                sum(sizes),
                jax.jit(
                    lambda: [lax.empty((size,), np.uint8) for size in sizes],
                    out_shardings=everywhere,
                ),
            )
        torch = sys.modules.get("torch")
        if torch and any(taken - in_use < self._bytes):
            torch.cuda.empty_cache()
        try:
            jax.block_until_ready(self._allocate())
        except jax.errors.JaxRuntimeError as error:
            # Code that looks for the largest batch that fits catches torch's error, by these words.
            raise (torch.OutOfMemoryError if torch else RuntimeError)(
                f"CUDA out of memory. The program needs {self._bytes / 2**30:.2f} GiB more on each "
                "GPU, and did not start. Use a smaller batch, or free some tensors."
            ) from error
        self._most_in_use = np.maximum(in_use, self._most_in_use)


def _buffer_sizes(compiled: jax.stages.Compiled) -> list[int]:
    needs: Any = compiled.memory_analysis()
    if needs.alias_size_in_bytes:  # most results take the place of donated operands
        sizes = [needs.output_size_in_bytes - needs.alias_size_in_bytes]
    else:
        results = jax.tree.leaves(compiled.out_info)
        sizes = [math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in results]
    return [*sizes, needs.temp_size_in_bytes]
