"""A converted copy that follows a torch module which its owner goes on using."""

import functools
from typing import Any

from flax import nnx

from jaxsync._core import bridge, tensor_like
from jaxsync._model import Watch


class TorchMirror:
    """New weights are loaded into the copy. Any other change makes a new copy."""

    def __init__(self) -> None:
        self._source: Any = None
        self._conversions = 0

    def read(self, source: Any) -> nnx.Module:
        trained = [parameter.requires_grad for parameter in source.parameters()]
        if source is self._source and trained == self._trained and not self._watch.changed():
            bridge().load_state_dict(self._copy, source.state_dict())
        else:
            # With another seed, or dropout would repeat its masks.
            self._copy: nnx.Module = bridge().convert(source, seed=self._conversions)
            self._source, self._conversions = source, self._conversions + 1
            self._trained: list[bool] = trained
            self._watch: Watch = self._new_watch()
        return self._copy

    def write_buffers(self) -> None:
        for path, buffer in self._source.named_buffers():
            held: Any = functools.reduce(getattr, path.split("."), self._copy)
            if held.shape == buffer.shape:  # else it is a cache, which the copy does without
                buffer.copy_(tensor_like(held[...], buffer))
        if self._watch.changed():  # by that, if a buffer is not in the state dict
            self._watch = self._new_watch()

    def _new_watch(self) -> Watch:
        loaded = self._source.state_dict(keep_vars=True).values()
        return Watch({"model": self._source}, ignored=loaded)
