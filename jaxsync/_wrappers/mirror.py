"""A converted copy that follows a torch module which its owner goes on using."""

import functools
from typing import Any

from flax import nnx

from jaxsync._core import bridge, tensor_like
from jaxsync._watch import Snapshot


class TorchMirror:
    """New weights are loaded into the copy. Any other change makes a new copy."""

    watched_attributes = ()

    def __init__(self) -> None:
        self._source: Any = None
        self._conversions = 0

    def read(self, source: Any) -> nnx.Module:
        trained = [parameter.requires_grad for parameter in source.parameters()]
        if source is self._source and trained == self._trained and not self._is_edited():
            bridge().load_state_dict(self._copy, source.state_dict())
        else:
            # With another seed, or dropout would repeat its masks.
            self._copy: nnx.Module = bridge().convert(source, seed=self._conversions)
            self._source, self._conversions = source, self._conversions + 1
            self._trained: list[bool] = trained
            self._remember()
        return self._copy

    def write_buffers(self) -> None:
        for path, buffer in self._source.named_buffers():
            held: Any = functools.reduce(getattr, path.split("."), self._copy)
            if held.shape == buffer.shape:  # else it is a cache, which the copy does without
                buffer.copy_(tensor_like(held[...], buffer))
        self._snapshot.accept()  # that is no edit, if a buffer is not in the state dict

    def _is_edited(self) -> bool:
        return bool(self._snapshot.gap or self._snapshot.changed())

    def _remember(self) -> None:
        loaded = self._source.state_dict(keep_vars=True).values()
        self._snapshot = Snapshot({"model": self._source}, ignored=loaded)
