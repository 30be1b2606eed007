"""The parallel call: runs a function of a model and a batch under `jax.pmap`, with the result of
one device. The wrappers and the trainer are all built on it.
"""

from jaxsync._parallel.checks import Check, Checked, enforce
from jaxsync._parallel.device_call import DeviceCall, Outcome
from jaxsync._parallel.kept_calls import call_kept
from jaxsync._parallel.outputs import (
    Outputs,
    gather,
    join_batches,
    run_forward,
    unpad,
    whole_outputs,
)
from jaxsync._parallel.pmap import cpu_compiler_options
from jaxsync._parallel.programs import Body, Launch, Programs, Result
from jaxsync._parallel.recompilation import RecompilationWarning
from jaxsync._parallel.recycling import spare, worth_recycling
from jaxsync._parallel.sharding import (
    Continued,
    ShardedArray,
    ShardLayout,
    on_every_device,
    unpadded,
)
from jaxsync._parallel.trace import without_kept_calls
