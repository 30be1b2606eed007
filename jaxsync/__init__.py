"""Synchronized batch norm and data-parallel training for JAX, Flax and PyTorch models."""

from jaxsync import _pickled, extend, linen
from jaxsync._batch import Shared
from jaxsync._changes import ResumeWarning
from jaxsync._conv import conv_general_dilated
from jaxsync._core import batch_mask, batch_mean, batch_sum, use_cpu_devices
from jaxsync._deep import deep_chunk, deep_detach, deep_pad, deep_to
from jaxsync._fit import Checkpoints, History, Trainer
from jaxsync._grad import Summed, Weighted
from jaxsync._norm import (
    Moments,
    SyncBatchNorm,
    SynchronizedBatchNorm1d,
    SynchronizedBatchNorm2d,
    SynchronizedBatchNorm3d,
    batch_norm,
)
from jaxsync._parallel import RecompilationWarning
from jaxsync._step import NonFiniteWarning, StepResult
from jaxsync._storage import CheckpointError
from jaxsync._wrappers import (
    CallbackContext,
    DataParallel,
    DataParallelWithCallback,
    DeviceOutput,
    ForwardAdaptor,
    MultiDeviceStepError,
    MultiDevicesTrainStep,
    Progress,
    convert_model,
    execute_replication_callbacks,
    patch_replication_callback,
    patch_sync_batchnorm,
)

__all__ = [
    "CallbackContext",
    "CheckpointError",
    "Checkpoints",
    "DataParallel",
    "DataParallelWithCallback",
    "DeviceOutput",
    "ForwardAdaptor",
    "History",
    "Moments",
    "MultiDeviceStepError",
    "MultiDevicesTrainStep",
    "NonFiniteWarning",
    "Progress",
    "RecompilationWarning",
    "ResumeWarning",
    "Shared",
    "StepResult",
    "Summed",
    "SyncBatchNorm",
    "SynchronizedBatchNorm1d",
    "SynchronizedBatchNorm2d",
    "SynchronizedBatchNorm3d",
    "Trainer",
    "Weighted",
    "batch_mask",
    "batch_mean",
    "batch_norm",
    "batch_sum",
    "conv_general_dilated",
    "convert_model",
    "deep_chunk",
    "deep_detach",
    "deep_pad",
    "deep_to",
    "execute_replication_callbacks",
    "extend",
    "linen",
    "patch_replication_callback",
    "patch_sync_batchnorm",
    "use_cpu_devices",
]

extend.publish(__name__)
extend.redirect(__name__, _pickled.OLD_MODULES, _pickled.RENAMED)
