"""Reads a loader epoch by epoch, and notes what it takes to read on from the same batch in another
process: random states, what the loader changed in itself, and the state of its workers.

In this folder an epoch is the loader's own: one pass over it.
"""

from jaxsync._loaders.bookmark import Bookmark
from jaxsync._loaders.reader import Reader
from jaxsync._loaders.seeking import seek
from jaxsync._loaders.sources import length_of, require_loader
from jaxsync._loaders.workers import has_persistent_workers
