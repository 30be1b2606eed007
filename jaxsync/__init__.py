"""Synchronized batch norm and data-parallel training for JAX, Flax and PyTorch models."""

from jaxsync import linen
from jaxsync._adaptor import ForwardAdaptor
from jaxsync._batch_norm import batch_norm
from jaxsync._callbacks import CallbackContext, execute_replication_callbacks
from jaxsync._checkpoint import Checkpoints
from jaxsync._checkpoint_store import CheckpointError
from jaxsync._collectives import batch_mask, batch_mean, batch_sum
from jaxsync._conv import conv_general_dilated
from jaxsync._convert import convert_model, patch_sync_batchnorm
from jaxsync._data_parallel import (
    DataParallel,
    DataParallelWithCallback,
    patch_replication_callback,
)
from jaxsync._deep import deep_chunk, deep_detach
from jaxsync._deep_to import deep_to
from jaxsync._devices import use_cpu_devices
from jaxsync._flax_norm import SyncBatchNorm
from jaxsync._history import History
from jaxsync._losses import Weighted
from jaxsync._moments import Moments
from jaxsync._multi_devices import (
    DeviceOutput,
    MultiDeviceStepError,
    MultiDevicesTrainStep,
    Progress,
)
from jaxsync._program import RowMixingWarning
from jaxsync._recompilation import RecompilationWarning
from jaxsync._step_result import NonFiniteWarning, StepResult
from jaxsync._torch_style_norm import (
    SynchronizedBatchNorm1d,
    SynchronizedBatchNorm2d,
    SynchronizedBatchNorm3d,
)
from jaxsync._trainer import Trainer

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
    "RowMixingWarning",
    "StepResult",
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
    "deep_to",
    "execute_replication_callbacks",
    "linen",
    "patch_replication_callback",
    "patch_sync_batchnorm",
    "use_cpu_devices",
]
