"""What a run changes in Python objects, such as a loader or a config, as a checkpoint holds it.

A resumed script builds those objects afresh, and gets the changed values back by their paths.
"""

from jaxsync._changes.mentions import Mentions, last_name
from jaxsync._changes.plain import (
    SCALARS,
    Stored,
    are_equal,
    checksum,
    decode,
    encode,
    generator_states,
    set_generator_states,
)
from jaxsync._changes.reach import Slot, generators_in, is_third_party, slots_in
from jaxsync._changes.values import Change, Changes, ResumeWarning, Values, lost_in, merged
