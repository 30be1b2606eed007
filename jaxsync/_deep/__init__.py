"""Moves, casts, detaches, chunks or pads every array in a tree of JAX, NumPy and torch arrays."""

from jaxsync._deep.chunk_detach import deep_chunk, deep_detach
from jaxsync._deep.pad import deep_pad, padded_length
from jaxsync._deep.to import deep_to
