"""Layers for Flax Linen."""

from jaxsync._core import publish as _publish
from jaxsync._norm import LinenSyncBatchNorm as SyncBatchNorm

__all__ = ["SyncBatchNorm"]

_publish(__name__)
