"""Layers for Flax Linen."""

from jaxsync._linen_norm import SyncBatchNorm

__all__ = ["SyncBatchNorm"]
