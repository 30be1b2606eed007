"""Data parallelism and synchronized batch norm for a PyTorch program that stays as it is.

Everything here is, or works on, a real `torch.nn.Module`. Losses, optimizers and the training loop
remain torch's, and the module's forward and backward passes run under `jax.pmap`.
"""

from jaxsync.extend import publish as _publish
from torch_bridge.nn._adoption import patch_replication_callback
from torch_bridge.nn._data_parallel import (
    DataParallel,
    DataParallelWithCallback,
    data_parallel,
)
from torch_bridge.nn._distributed import DistributedDataParallel
from torch_bridge.nn._explain import explain
from torch_bridge.nn._layers import (
    SyncBatchNorm,
    SynchronizedBatchNorm1d,
    SynchronizedBatchNorm2d,
    SynchronizedBatchNorm3d,
    convert_model,
    patch_sync_batchnorm,
    set_sbn_eps_mode,
)
from torch_bridge.nn._parallelize import parallelize

__all__ = [
    "DataParallel",
    "DataParallelWithCallback",
    "DistributedDataParallel",
    "SyncBatchNorm",
    "SynchronizedBatchNorm1d",
    "SynchronizedBatchNorm2d",
    "SynchronizedBatchNorm3d",
    "convert_model",
    "data_parallel",
    "explain",
    "parallelize",
    "patch_replication_callback",
    "patch_sync_batchnorm",
    "set_sbn_eps_mode",
]

_publish(__name__)
