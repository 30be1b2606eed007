"""What the stand-in GPUs have been asked to do. On real ones there is nothing to read."""

import collections
import contextlib
import ctypes
import os

IS_STAND_IN = "STAND_IN_GPUS" in os.environ
#: Collectives, and the values sent to all-gathers, are those of the first GPU.
COUNTERS = "peer_copies", "peer_bytes", "host_reads", "device_syncs", "collectives", "gathered"


@contextlib.contextmanager
def counting():
    """Gives a `Counter`, which is filled when the block ends."""
    totals = (ctypes.c_long * len(COUNTERS)).in_dll(ctypes.CDLL("libcuda.so.1"), "stand_in_counts")
    before, counts = list(totals), collections.Counter()
    yield counts
    counts.update({name: totals[i] - before[i] for i, name in enumerate(COUNTERS)})
