"""Orbax, set up for state that every process holds whole."""

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

_CHUNK_BYTES = 2**24
#: Orbax gives up after ten minutes by default, which a large model on a slow disk may need.
_TIMEOUT_SECONDS = 24 * 3600


def save(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """The arrays are not copied, so they must not change meanwhile."""
    chunks = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
    checkpointer = _checkpointer()
    try:
        checkpointer.save(path, args=ocp.args.PyTreeSave(dict(arrays), save_args=chunks))
        checkpointer.wait_until_finished()
    finally:
        checkpointer.close()


def restore(path: Path) -> dict[str, np.ndarray]:
    with _checkpointer() as checkpointer:
        return checkpointer.restore(path)


def _checkpointer() -> ocp.AsyncCheckpointer:
    # One process reads or writes everything, and waits for no other.
    here = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=here, active_processes={here})
    types = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _FinishingHandler(deepcopy_host_arrays=False)),
        (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),  # Orbax warns without it
    )
    # Weights hardly shrink, and compressing them would take cores from training.
    handler = ocp.PyTreeCheckpointHandler(
        multiprocessing_options=alone, type_handler_registry=types, use_compression=False
    )
    options = ocp.options.AsyncOptions(
        timeout_secs=_TIMEOUT_SECONDS, create_directories_asynchronously=False
    )
    return ocp.AsyncCheckpointer(handler, multiprocessing_options=alone, async_options=options)


class _FinishingHandler(ocp.type_handlers.NumpyHandler):
    """When one array cannot be read, lets the others end before it raises.

    Orbax would close its event loop under them, and each would print a traceback.
    """

    async def deserialize(
        self,
        infos: Sequence[ocp.type_handlers.ParamInfo],
        args: Sequence[ocp.RestoreArgs] | None = None,
    ) -> Sequence[np.ndarray]:
        read = super().deserialize
        tasks = [
            asyncio.create_task(read([info], args and [args[i]])) for i, info in enumerate(infos)
        ]
        await asyncio.gather(*tasks, return_exceptions=True)
        return [array for task in tasks for array in task.result()]
