"""Chooses the parts of a model that a trainer leaves as they are."""

import fnmatch
from collections.abc import Iterable, Iterator

from flax import nnx

from jaxsync._model.model_state import ModelState
from jaxsync._model.snapshot import Path, dotted, put, walk


class Freezing:
    def __init__(self, patterns: str | Iterable[str], batch_norm: bool) -> None:
        self._patterns = (patterns,) if isinstance(patterns, str) else tuple(patterns)
        self._batch_norm = batch_norm

    def frozen_paths(self, model: nnx.Module, state: ModelState) -> set[Path]:
        paths = {slot.path for slot in state.skeleton.slots}
        frozen: set[Path] = set()
        for pattern in self._patterns:
            matches = {path for path in paths if _matches(path, pattern)}
            if not matches:
                raise ValueError(
                    f"`freeze` names {pattern!r}, which matches nothing in the model. Its paths "
                    f"start with {sorted({str(path[0]) for path in paths})}."
                )
            frozen |= matches
        layers = {dotted(path) for path, _ in self._layers(model)}
        return frozen | {path for path in paths if dotted(path[:-1]) in layers}

    def hold_statistics(self, model: nnx.Module) -> None:
        """Puts frozen batch norms in eval mode. Every trace does, so `train()` cannot undo it."""
        for _, layer in self._layers(model):
            put(layer, "use_running_average", True)

    def _layers(self, model: nnx.Module) -> Iterator[tuple[Path, nnx.Pytree]]:
        nodes = walk(model) if self._batch_norm else ()
        return ((path, node) for path, node in nodes if _is_batch_norm(node))


def _is_batch_norm(node: nnx.Pytree) -> bool:
    return "use_running_average" in vars(node) and hasattr(node, "num_features")


def _matches(path: Path, pattern: str) -> bool:
    return any(fnmatch.fnmatchcase(dotted(path[:end]), pattern) for end in range(1, len(path) + 1))
