"""Synchronized batch norm and data-parallel training for JAX, Flax and PyTorch models."""

from jaxsync import linen
from jaxsync._batch_norm import batch_norm
from jaxsync._collectives import batch_mask, batch_mean, batch_sum
from jaxsync._conv import conv_general_dilated
from jaxsync._flax_norm import SyncBatchNorm
from jaxsync._moments import Moments
from jaxsync._torch_style_norm import (
    SynchronizedBatchNorm1d,
    SynchronizedBatchNorm2d,
    SynchronizedBatchNorm3d,
)
