"""What a backend, such as `torch_bridge`, needs beyond the names that users call.

Programs that train or run models need nothing from here.
"""

from jaxsync._core import Flat, Structure, flatten, is_array, narrow, publish, reachable

__all__ = [
    "Flat",
    "Structure",
    "flatten",
    "is_array",
    "narrow",
    "publish",
    "reachable",
]
