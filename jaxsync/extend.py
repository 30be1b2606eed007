"""What a backend, such as `torch_bridge`, needs beyond the names that users call.

Programs that train or run models need nothing from here.
"""

from jaxsync._core import Flat, Structure, flatten, is_array, narrow, publish, reachable, warn_user
from jaxsync._optimizers import Fitted, ModelVariable, Objective, Optimizer, UpdateRule
from jaxsync._run import Json

__all__ = [
    "Fitted",
    "Flat",
    "Json",
    "ModelVariable",
    "Objective",
    "Optimizer",
    "Structure",
    "UpdateRule",
    "flatten",
    "is_array",
    "narrow",
    "publish",
    "reachable",
    "warn_user",
]
