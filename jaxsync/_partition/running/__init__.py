"""Runs a plan from `_partition.planning` on one device's share of the batch, inside `jax.pmap`.

It masks padding, completes reductions over the devices, gathers rows, and carries derivative rules
and random draws over from the whole batch. `blocks` and `draws` keep the program short for JAX and
XLA, and `remat` trades time for memory.
"""

from jaxsync._partition.running.custom_rules import (
    CUSTOM_RULES,
    has_additive_gradient,
    is_float,
    trace_rule_ahead,
)
from jaxsync._partition.running.fingerprints import fingerprint
from jaxsync._partition.running.interpreter import replay
from jaxsync._partition.running.remat import checkpointed
from jaxsync._partition.running.share import Arrays, Share
