"""Orbax, set up for state that every process holds whole."""

import asyncio
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp


def checkpointer() -> ocp.Checkpointer:
    # One process reads or writes everything, and waits for no other.
    here = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=here, active_processes={here})
    types = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _FinishingHandler()),
        (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),  # Orbax warns without it
    )
    handler = ocp.PyTreeCheckpointHandler(
        multiprocessing_options=alone, type_handler_registry=types
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


class _FinishingHandler(ocp.type_handlers.NumpyHandler):
    """When one array fails, lets the others end before it raises.

    Orbax would close its event loop under them. Each would then print a traceback, and a write
    could land in a directory that is being removed.
    """

    def __init__(self) -> None:
        super().__init__()
        self._writes: list[asyncio.Task[None]] = []

    async def _open_and_write(self, *args: Any, **kwargs: Any) -> None:
        # There is no public hook for one write. Serializing singly would take two files an array.
        write = asyncio.create_task(super()._open_and_write(*args, **kwargs))
        self._writes.append(write)
        try:
            await write
        except Exception:
            await asyncio.wait(self._writes)
            raise

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> Sequence[np.ndarray]:
        read = super().deserialize
        tasks = [
            asyncio.create_task(read([info], args and [args[i]])) for i, info in enumerate(infos)
        ]
        await asyncio.gather(*tasks, return_exceptions=True)
        return [array for task in tasks for array in task.result()]
