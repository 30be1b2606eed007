"""Turns PyTorch modules into Flax NNX modules, with every batch norm synchronized."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "torch_bridge needs PyTorch. Install jaxsync with its `torch` extra, as in "
        '`pip install ".[torch]"` in its checkout.',
        name="torch",
    )

from torch_bridge import _registry, ops  # noqa: F401
from torch_bridge._adaptor import ForwardAdaptor
from torch_bridge._autocast import autocast
from torch_bridge._checkpoint_files import CheckpointError
from torch_bridge._convert import convert
from torch_bridge._errors import CaptureError, UnsupportedOpError
from torch_bridge._load import load_state_dict
from torch_bridge._module import TorchModule
from torch_bridge._registry import register_op
from torch_bridge._state_dict import state_dict
from torch_bridge._verify import verify

_registry.mark_built_in()

__all__ = [
    "CaptureError",
    "CheckpointError",
    "ForwardAdaptor",
    "TorchModule",
    "UnsupportedOpError",
    "autocast",
    "convert",
    "load_state_dict",
    "register_op",
    "state_dict",
    "verify",
]
