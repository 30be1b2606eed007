"""What a backend, such as `torch_bridge`, needs beyond the names that users call.

Programs that train or run models need nothing from here.
"""

from jaxsync._cache import compile_cached, compiling, remembered
from jaxsync._core import (
    LRU,
    Flat,
    Structure,
    chunk_sizes,
    flatten,
    in_parallel_call,
    is_array,
    is_library,
    is_stand_in,
    narrow,
    next_key,
    on_own_devices,
    publish,
    reachable,
    redirect,
    warn_user,
)
from jaxsync._core import extend as extend_class
from jaxsync._deep import padded_length
from jaxsync._fit import stored_weights
from jaxsync._gpu import (
    cuda_build_error,
    keeps_current_gpu,
    leave_gpu_memory_for_torch,
    require_matching_cuda_builds,
    with_memory_check,
)
from jaxsync._model import ForeignNode
from jaxsync._optimizers import (
    Fitted,
    Gradients,
    Json,
    ModelVariable,
    Objective,
    Optimizer,
    StateArray,
    UpdateRule,
)
from jaxsync._parallel import (
    Check,
    Checked,
    call_kept,
    cpu_compiler_options,
    enforce,
    spare,
    worth_recycling,
)
from jaxsync._partition import checkpointed, row_wise
from jaxsync._watch import (
    MISSING,
    Place,
    Snapshot,
    Watch,
    depends_on,
    fingerprint,
    is_immutable,
    is_same,
    is_watched,
    unwatched,
)
from jaxsync._wrappers import REPLICATION_HOOK, ParallelCall

__all__ = [
    "LRU",
    "MISSING",
    "REPLICATION_HOOK",
    "Check",
    "Checked",
    "Fitted",
    "Flat",
    "ForeignNode",
    "Gradients",
    "Json",
    "ModelVariable",
    "Objective",
    "Optimizer",
    "ParallelCall",
    "Place",
    "Snapshot",
    "StateArray",
    "Structure",
    "UpdateRule",
    "Watch",
    "call_kept",
    "checkpointed",
    "chunk_sizes",
    "compile_cached",
    "compiling",
    "cpu_compiler_options",
    "cuda_build_error",
    "depends_on",
    "enforce",
    "extend_class",
    "fingerprint",
    "flatten",
    "in_parallel_call",
    "is_array",
    "is_immutable",
    "is_library",
    "is_same",
    "is_stand_in",
    "is_watched",
    "keeps_current_gpu",
    "leave_gpu_memory_for_torch",
    "narrow",
    "next_key",
    "on_own_devices",
    "padded_length",
    "publish",
    "reachable",
    "redirect",
    "remembered",
    "require_matching_cuda_builds",
    "row_wise",
    "spare",
    "stored_weights",
    "unwatched",
    "warn_user",
    "with_memory_check",
    "worth_recycling",
]
