"""Compiles a captured call, runs it on the devices, and joins its results to torch's autograd."""

from torch_bridge.nn._execute.autograd import saved_tensors_hooks
from torch_bridge.nn._execute.devices import (
    DeviceLike,
    SharedWeights,
    device_id,
    device_ids_of,
    jax_devices,
)
from torch_bridge.nn._execute.executable import Executable
from torch_bridge.nn._execute.replay import DeviceSplit, Replay
