"""Synchronized batch norm: one function holds its mathematics, and the layers add the conventions
of NNX, Linen and PyTorch.
"""

from jaxsync._norm.flax_norm import SyncBatchNorm
from jaxsync._norm.functional import batch_norm, check_count
from jaxsync._norm.linen_norm import SyncBatchNorm as LinenSyncBatchNorm
from jaxsync._norm.linen_norm import synchronizing
from jaxsync._norm.statistics import Moments, moments, sum_over_peers
from jaxsync._norm.sync_check import refuse_plain_batch_norm, refusing_plain_linen_batch_norm
from jaxsync._norm.torch_style_norm import (
    SynchronizedBatchNorm1d,
    SynchronizedBatchNorm2d,
    SynchronizedBatchNorm3d,
)
