"""Checkpoints on disk. Each is written in the background, appears whole or not at all, and is
checked when it is read. What they hold is the business of `_fit`.
"""

from jaxsync._storage.background import start_job, wait_for_jobs
from jaxsync._storage.manifest import FILE_NAME, CheckpointError, Manifest, read_manifest
from jaxsync._storage.packing import Packed, pack
from jaxsync._storage.store import (
    as_directory,
    checkpoints_in,
    newest,
    prepare,
    read_arrays,
    remove,
    write,
)
