"""What a checkpoint holds, and which checkpoints a run keeps."""

import math
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxsync._core import require_int
from jaxsync._run import checkpoint_store as store
from jaxsync._run.checkpoint_store import CheckpointError
from jaxsync._run.learner import LearnerState, Run
from jaxsync._run.position import Position


@dataclass(frozen=True)
class Checkpoints:
    """Where and how often `fit` saves. It always saves at the end of an epoch.

    Attributes:
        directory: Shared by all hosts.
        every_steps: Also save each time that the trainer's steps are a multiple of this.
        keep: How many of the newest to keep. Those made by `Trainer.save` are never removed.
        monitor: The figure of an epoch by which one more, the best, is kept. By default
            `"val_loss"`, or `"loss"` without a validation loader.
        mode: Whether the best has the `"min"` or the `"max"` of that figure.
    """

    directory: str | os.PathLike[str]
    _: KW_ONLY
    every_steps: int | None = None
    keep: int = 3
    monitor: str | None = None
    mode: Literal["min", "max"] = "min"

    def __post_init__(self) -> None:
        require_int(self.keep, "keep", least=1)
        if self.every_steps is not None:
            require_int(self.every_steps, "every_steps", least=1)
        if self.mode not in ("min", "max"):
            raise ValueError(f"`mode` must be 'min' or 'max', but is {self.mode!r}.")

    def best(self) -> Path:
        """The best checkpoint's path, for `Trainer.restore`."""
        if (best := _best(self, _made_by_fit(Path(self.directory)))) is None:
            raise FileNotFoundError(f"No finished epoch is saved in {str(self.directory)!r}.")
        return best


def save(directory: Path, run: Run, figures: Mapping[str, float] | None = None) -> None:
    """`figures` marks a checkpoint as one of `fit`'s. They are empty in the middle of an epoch."""
    run.learner.settle()
    state = run.learner.export_state()
    details = {
        "counters": state.counters,
        "position": run.position.to_json(),
        "figures": figures,
        **({"extras": state.extras} if state.extras else {}),
    }

    def write() -> None:
        store.write(directory, {name: np.asarray(a) for name, a in state.arrays.items()}, details)

    run.hosts.on_first(write, "to save")


def restore(directory: Path, run: Run) -> None:
    def read() -> tuple[LearnerState, Position]:
        path = store.newest(directory)
        manifest = store.read_manifest(path)
        table, extras = manifest["arrays"], manifest.get("extras", {})
        types = {
            name: jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))
            for name, (dtype, shape, _) in table.items()
        }
        _refuse_mismatches(path, run.learner.mismatches(types, extras))
        state = LearnerState(store.read_arrays(path, table), manifest["counters"], extras)
        return state, Position.from_json(manifest["position"])

    state, position = run.hosts.together(read, "to restore")
    if len({str(counters) for counters in run.hosts.gather(state.counters)}) > 1:
        raise CheckpointError(
            f"The hosts see different checkpoints in {str(directory)!r}. Share it."
        )
    run.learner.load_state(state)
    run.position = position


def saved_steps(directory: Path) -> int | None:
    """The steps of the newest checkpoint, if there is one."""
    found = store.checkpoints_in(directory)
    return store.read_manifest(found[-1])["counters"]["steps"] if found else None


def prune(checkpoints: Checkpoints) -> None:
    saved = _made_by_fit(Path(checkpoints.directory))
    best = _best(checkpoints, saved)
    for path in list(saved)[: -checkpoints.keep]:
        if path != best:
            store.remove(path)


def _made_by_fit(directory: Path) -> dict[Path, dict[str, float]]:
    saved = {}
    for path in store.checkpoints_in(directory):
        try:
            figures = store.read_manifest(path)["figures"]
        except CheckpointError:
            continue  # a damaged checkpoint is left for the user to inspect
        if figures is not None:
            saved[path] = figures
    return saved


def _best(checkpoints: Checkpoints, saved: Mapping[Path, Mapping[str, float]]) -> Path | None:
    scores = {}
    for path, figures in saved.items():
        name = checkpoints.monitor or ("val_loss" if "val_loss" in figures else "loss")
        if figures and name not in figures:
            raise ValueError(f"`monitor` is {name!r}, but an epoch's figures are {list(figures)}.")
        if math.isfinite(figures.get(name, math.nan)):
            scores[path] = figures[name] if checkpoints.mode == "min" else -figures[name]
    return min(scores, key=scores.__getitem__, default=None)


def _refuse_mismatches(path: Path, problems: list[str]) -> None:
    if problems:
        more = f", and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise CheckpointError(
            f"The checkpoint {str(path)!r} does not fit this trainer: {'; '.join(problems[:5])}"
            f"{more}. Build the trainer with the model, optimizer and frozen paths that were saved."
        )
