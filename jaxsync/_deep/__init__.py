"""Operations on every array in a tree of JAX, NumPy and torch arrays: move, cast, detach, chunk."""

from jaxsync._deep.chunk_detach import deep_chunk, deep_detach
from jaxsync._deep.to import deep_to
