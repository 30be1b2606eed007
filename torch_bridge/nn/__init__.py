"""Data parallelism and synchronized batch norm for a PyTorch program that stays as it is.

Everything here is, or works on, a real `torch.nn.Module`. Losses, optimizers and the training loop
remain torch's, and the module's forward and backward passes run under `jax.pmap`.
"""

from jaxsync.extend import publish as _publish
from torch_bridge.nn._data_parallel import (
    DataParallel,
    DataParallelWithCallback,
    patch_replication_callback,
)
from torch_bridge.nn._explain import explain
from torch_bridge.nn._layers import (
    SynchronizedBatchNorm1d,
    SynchronizedBatchNorm2d,
    SynchronizedBatchNorm3d,
    convert_model,
)

__all__ = [
    "DataParallel",
    "DataParallelWithCallback",
    "SynchronizedBatchNorm1d",
    "SynchronizedBatchNorm2d",
    "SynchronizedBatchNorm3d",
    "convert_model",
    "explain",
    "patch_replication_callback",
]

_publish(__name__)
