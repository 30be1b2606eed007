"""What a backend, such as `torch_bridge`, needs beyond the names that users call.

Programs that train or run models need nothing from here.
"""

from jaxsync._core import (
    Flat,
    Structure,
    flatten,
    in_parallel_call,
    is_array,
    is_stand_in,
    narrow,
    next_key,
    publish,
    reachable,
    redirect,
    warn_user,
)
from jaxsync._model import Watch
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
from jaxsync._parallel import cpu_compiler_options
from jaxsync._wrappers import ParallelCall

__all__ = [
    "Fitted",
    "Flat",
    "Gradients",
    "Json",
    "ModelVariable",
    "Objective",
    "Optimizer",
    "ParallelCall",
    "StateArray",
    "Structure",
    "UpdateRule",
    "Watch",
    "cpu_compiler_options",
    "flatten",
    "in_parallel_call",
    "is_array",
    "is_stand_in",
    "narrow",
    "next_key",
    "publish",
    "reachable",
    "redirect",
    "warn_user",
]
