"""Walks, compares and undoes Python state: what a loss reads, and where a loader keeps its place.

`parts.py` opens one object, `snapshot.py` all that some roots reach, and `watch.py` all that a run
of code reaches.
"""

from jaxsync._watch.fingerprints import fingerprint
from jaxsync._watch.generators import (
    generator_state,
    global_generators,
    is_generator,
    set_generator_state,
)
from jaxsync._watch.jax_caches import in_clean_generation, in_no_generation, spoil_generation
from jaxsync._watch.parts import MISSING, STANDS_FOR, is_immutable, is_same
from jaxsync._watch.snapshot import Place, Snapshot
from jaxsync._watch.watch import Watch, depends_on, is_watched, unwatched
