"""The parallel call: runs a function of a model and a batch under `jax.pmap`, with the result of
one device. The wrappers and the trainer are all built on it.
"""

from jaxsync._parallel.batch import (
    Batch,
    count_rows,
    flatten_batch,
    read_batch,
    require_rows,
    scatter,
    without_rows,
)
from jaxsync._parallel.device_call import DeviceCall
from jaxsync._parallel.losses import (
    LossFn,
    Mean,
    Weighted,
    gradients,
    objective,
    replaced,
    with_named_terms,
)
from jaxsync._parallel.outputs import Outputs, gather, run_forward, unpad
from jaxsync._parallel.program import Body, Program, Programs, Result, RowMixingWarning
from jaxsync._parallel.recompilation import RecompilationWarning
