"""The private names that a pickle can hold. Pickles name them here, wherever they are defined.

A name stays here for good, also when its class is renamed.
"""

from jaxsync.extend import publish
from torch_bridge._base import OutOfRangeError
from torch_bridge._module import TorchContainer
from torch_bridge._state import Boxed, Buffer, CallThrough, Frozen, Origin, Param
from torch_bridge._verify import Difference, VerificationReport
from torch_bridge._weights import IncompatibleKeys
from torch_bridge.nn._adoption import with_our_steps
from torch_bridge.nn._explain import Explanation
from torch_bridge.nn._parallelize import ParallelMethod
from torch_bridge.nn._routing import Router

__all__ = [
    "Boxed",
    "Buffer",
    "CallThrough",
    "Difference",
    "Explanation",
    "Frozen",
    "IncompatibleKeys",
    "Origin",
    "OutOfRangeError",
    "ParallelMethod",
    "Param",
    "Router",
    "TorchContainer",
    "VerificationReport",
    "with_our_steps",
]

#: The private modules that pickles of earlier releases name.
OLD_MODULES = """
    _adaptor _autocast _checkpoint_files _convert _copying _errors _load _module _node _registry
    _report _state_dict _verify
    _module.module _state.copying _state.node _verify.report _weights.load nn._explain nn._routing
"""
RENAMED = {"_copying.Wrapper": CallThrough, "_report.Report": VerificationReport}

publish(__name__)
