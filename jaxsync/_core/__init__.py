"""What every other folder builds on: trees, devices, argument checks, reductions over the whole
batch, and the one seam through which torch is reached.
"""

from jaxsync._core.arguments import require_int
from jaxsync._core.collectives import (
    MASK_NAME,
    at_least_float32,
    batch_mask,
    batch_mean,
    batch_sum,
    divide_or_zero,
    weigh,
)
from jaxsync._core.devices import (
    DeviceLike,
    Devices,
    detached_copies,
    detached_copy,
    find_device,
    first_copy,
    is_staging,
    is_transformed,
    moved_like,
    use_cpu_devices,
)
from jaxsync._core.fusion import taken_apart, unfused
from jaxsync._core.jaxprs import evaluate
from jaxsync._core.libraries import (
    FRAMEWORKS,
    is_file_of,
    is_library,
    is_library_file,
    package_of,
    warn_user,
)
from jaxsync._core.lru import LRU
from jaxsync._core.meshes import as_caller, is_traced_on_mesh, on_own_devices, without_explicit_axes
from jaxsync._core.mixins import _blank, extend
from jaxsync._core.narrowing import narrow
from jaxsync._core.pickle_paths import publish, redirect
from jaxsync._core.scope import (
    AXIS,
    AxisName,
    Tracing,
    bound_axis,
    collector_paused,
    current_tracing,
    eagerly,
    in_parallel_call,
    next_key,
    offering_keys,
    trace_parallel_call,
)
from jaxsync._core.split import Array, Split, chunk_sizes
from jaxsync._core.stand_ins import Fixed, StandIn, is_stand_in
from jaxsync._core.sums import ALL_DEVICES, Peers, axes_under_vmap, row_sum, with_rows_of
from jaxsync._core.torch_seam import (
    as_nnx,
    bridge,
    explaining_torch_code,
    is_converted,
    is_tensor,
    is_torch,
    is_torch_module,
    is_torch_optimizer,
    is_torch_wrapper,
    tensor_to_jax,
    tensor_to_numpy,
)
from jaxsync._core.trees import MAX_DEPTH, Flat, Structure, flatten, is_array, reachable
