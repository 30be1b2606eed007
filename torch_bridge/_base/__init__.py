"""What every other folder builds on: errors, copies between tensors and arrays, and the table of
lowerings.
"""

from torch_bridge._base.arguments import flatten, flatten_call, leaves_in, map_arrays
from torch_bridge._base.context import OpContext, current_op
from torch_bridge._base.errors import (
    CallSite,
    CaptureError,
    OutOfRangeError,
    UnsupportedOpError,
    data_dependent,
    unsupported,
)
from torch_bridge._base.precision import (
    autocast,
    autocast_dtype,
    autocast_policy,
    default_platform,
    float32_precision,
    precision_settings,
)
from torch_bridge._base.registry import (
    LoweringT,
    find_lowering,
    has_users_lowerings,
    mark_built_in,
    register_op,
    registry_revision,
)
from torch_bridge._base.tensors import (
    has_jax_dtype,
    jax_dtype,
    reading_no_values,
    to_jax,
    to_numpy,
    to_torch,
    torch_dtype,
)
