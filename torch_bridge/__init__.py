"""Turns PyTorch modules into Flax NNX modules, with every batch norm synchronized."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "torch_bridge needs PyTorch. Install jaxsync with its `torch` extra, as in "
        '`pip install ".[torch]"` in its checkout.',
        name="torch",
    )

from jaxsync import extend as _extend

_extend.require_matching_cuda_builds()

# ruff: noqa: E402
from torch_bridge import _pickled, nn, ops  # noqa: F401
from torch_bridge._base import CaptureError, UnsupportedOpError, autocast, register_op
from torch_bridge._base import mark_built_in as _mark_built_in
from torch_bridge._module import (
    ForwardAdaptor,
    SourceTwin,  # noqa: F401  (for `jaxsync.MultiDevicesTrainStep`)
    TorchModule,
    TrainedTwin,  # noqa: F401  (for `jaxsync.Trainer`)
    convert,
    function,
)
from torch_bridge._optim import TorchOptimizer  # noqa: F401  (for `jaxsync.Trainer`)
from torch_bridge._verify import verify
from torch_bridge._weights import CheckpointError, load_state_dict, state_dict

_mark_built_in()
_extend.leave_gpu_memory_for_torch()

__all__ = [
    "CaptureError",
    "CheckpointError",
    "ForwardAdaptor",
    "TorchModule",
    "UnsupportedOpError",
    "autocast",
    "convert",
    "function",
    "load_state_dict",
    "register_op",
    "state_dict",
    "verify",
]

_extend.publish(__name__)
_extend.redirect(__name__, _pickled.OLD_MODULES, _pickled.RENAMED)
