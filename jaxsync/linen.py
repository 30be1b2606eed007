"""Layers for Flax Linen."""

from jaxsync._norm import LinenSyncBatchNorm as SyncBatchNorm

__all__ = ["SyncBatchNorm"]
