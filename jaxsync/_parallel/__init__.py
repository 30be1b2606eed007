"""The parallel call: runs a function of a model and a batch under `jax.pmap`, with the result of
one device. The wrappers and the trainer are all built on it.
"""

from jaxsync._parallel.batch import (
    Batch,
    Shared,
    count_rows,
    flatten_batch,
    read_batch,
    require_rows,
    scatter,
    sharing_odd_arrays,
    without_marks,
    without_rows,
)
from jaxsync._parallel.device_call import DeviceCall
from jaxsync._parallel.differentiation import differentiate_part, gradients, replaced
from jaxsync._parallel.losses import (
    Figures,
    LossFn,
    Mean,
    Sum,
    Summed,
    Weighted,
    evaluate_figures,
    own_figures,
    terms_of,
    with_named_terms,
)
from jaxsync._parallel.outputs import (
    Outputs,
    gather,
    join_batches,
    run_forward,
    unpad,
    whole_outputs,
)
from jaxsync._parallel.pmap import cpu_compiler_options
from jaxsync._parallel.program import Body, Launch, Program, Programs, Result, RowMixingWarning
from jaxsync._parallel.recompilation import RecompilationWarning
from jaxsync._parallel.sharding import (
    Continued,
    ShardedArray,
    ShardLayout,
    on_every_device,
    unpadded,
)
