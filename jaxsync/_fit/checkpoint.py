"""What a checkpoint holds, and which checkpoints a run keeps."""

import copy
import math
import os
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from flax import nnx

from jaxsync import _storage as storage
from jaxsync._core import require_int
from jaxsync._fit.old_formats import upgraded
from jaxsync._fit.position import Position
from jaxsync._fit.run import Restored, Run
from jaxsync._fit.saved_state import (
    SavedState,
    export_state,
    load_state,
    load_weights,
    mismatches,
    restart,
    weight_mismatches,
    weights_in,
)
from jaxsync._hosts import signals_held
from jaxsync._model import ModelState
from jaxsync._storage import CheckpointError, Manifest

_LOSS = re.compile(r"(?<![a-z])loss(es)?(?![a-z])", re.IGNORECASE)
_WHOLE_STATE = "model, optimizer and frozen paths, or pass `weights_only=True` to start a new run"


@dataclass(frozen=True)
class Checkpoints:
    """Where and how often `fit` saves.

    It always saves at the end of an epoch, which with `validate_every` comes every so many steps.

    Attributes:
        directory: On a local or mounted file system, and shared by all hosts.
        every_steps: Also save each time that the trainer's steps are a multiple of this.
        keep: How many of the newest to keep. Those made by `Trainer.save` are never removed.
        monitor: The figure of an epoch by which one more, the best, is kept. It may be one that
            `on_epoch` adds. By default `"val_loss"`, or `"loss"` without a validation loader.
        mode: Whether the best has the `"min"` or the `"max"` of that figure. It must be given
            unless that is a loss, such as `"val_loss"` or `"kl_loss"`.
    """

    directory: str | os.PathLike[str]
    _: KW_ONLY
    every_steps: int | None = None
    keep: int = 3
    monitor: str | None = None
    mode: Literal["min", "max"] | None = None

    def __post_init__(self) -> None:
        storage.as_directory(self.directory)
        require_int(self.keep, "keep", least=1)
        if self.every_steps is not None:
            require_int(self.every_steps, "every_steps", least=1)
        if self.mode not in ("min", "max", None):
            raise ValueError(f"`mode` must be 'min' or 'max', but is {self.mode!r}.")
        if self.mode is None and not _LOSS.search(self.monitor or "loss"):
            raise ValueError(
                f"`monitor` is {self.monitor!r}, which is no loss. Say which is better, with "
                "`mode='max'` or `mode='min'`."
            )

    def best(self) -> Path:
        """The best checkpoint's path, for `Trainer.restore`."""
        storage.wait_for_jobs()
        saved = _made_by_fit(storage.as_directory(self.directory))
        if (best := _best(self, saved)) is not None:
            return Path(self.directory).expanduser() / best.name
        names = sorted({name for figures in saved.values() for name in figures})
        if names and self.monitor not in (None, *names):
            raise unknown_monitor(self.monitor, names)
        raise FileNotFoundError(f"No finished epoch is saved in {str(self.directory)!r}.")


class ByFit(NamedTuple):
    """Marks a checkpoint as one of `fit`'s, which `checkpoints` may remove later."""

    checkpoints: Checkpoints
    #: What `monitor` may name. Empty in the middle of an epoch.
    figures: Mapping[str, float]


def unknown_monitor(monitor: str | None, names: list[str]) -> ValueError:
    return ValueError(
        f"`monitor` is {monitor!r}, but an epoch's figures that are one number are {names}."
    )


def save(directory: str | os.PathLike[str], run: Run, by_fit: ByFit | None = None) -> None:
    path = storage.as_directory(directory)
    try:
        with run.hosts.failing_together("to save"):
            start_save(path, run, by_fit)
    finally:
        wait_for_save(run)
    run.hosts.gather(None)


def start_save(directory: Path, run: Run, by_fit: ByFit | None = None) -> None:
    """Copies the state, and leaves the writing to the first host's background thread."""
    wait_for_save(run)  # so that only one copy is held
    with signals_held():
        run.engine.pending.settle()
        bookmarks = run.hosts.gather(run.position.own_bookmark())
        python = run.hosts.gather(run.python.to_json())
        state = export_state(run.engine.store)
        if run.hosts.index != 0:
            return
        packed = storage.pack(state.arrays, run.last_copy)
        run.last_copy = packed if run.is_fitting else None
        details = {
            "counters": dict(state.counters),
            "extras": copy.deepcopy(state.extras),
            "python": python,
            "padding": [programs.padding() for programs in run.engine.losses],
            "position": run.position.to_json(bookmarks),
            "figures": by_fit and dict(by_fit.figures),
        }

        def write() -> None:
            known = run.newest.get(directory) if by_fit else None
            run.newest[directory] = storage.write(directory, packed, details, known)
            if by_fit:
                run.saved_in, run.owes_save = directory, False
                _prune(directory, by_fit.checkpoints)

        run.saving = storage.start_job(write)


def wait_for_save(run: Run, blocking: bool = True) -> None:
    """Raises, once, what the last save raised. Only a second Ctrl-C ends the wait for it."""
    if (job := run.saving) is None or not (blocking or job.done()):
        return
    with run.hosts.failing_together("to save"):
        try:
            job.exception()
        finally:
            job.exception()
            run.saving = None
            job.result()


def restore(
    directory: str | os.PathLike[str], run: Run, weights_only: bool = False, by_hand: bool = True
) -> None:
    directory, hosts = storage.as_directory(directory), run.hosts
    hosts.together(lambda: wait_for_save(run), "to save")

    def read() -> tuple[Path, Manifest, dict[str, Any], SavedState]:
        storage.wait_for_jobs()
        manifest = storage.read_manifest(path := storage.newest(directory))
        arrays, content = storage.read_arrays(path, manifest), upgraded(manifest)
        return path, manifest, content, SavedState(arrays, content["counters"], content["extras"])

    path, manifest, content, state = hosts.together(read, "to restore")
    if len({str(counters) for counters in hosts.gather(state.counters)}) > 1:
        raise CheckpointError(
            f"The hosts see different checkpoints in {str(directory)!r}. Share it."
        )
    if weights_only:
        return _start_from(path, state.arrays, run)
    position = Position.from_json(content["position"], hosts.index)
    python = content["python"][hosts.index % len(content["python"])]
    with signals_held(), run.python.restoring(python, by_hand):
        problems = mismatches(run.engine.store, manifest.types, state.extras)
        hosts.together(lambda: _refuse_mismatches(path, problems, _WHOLE_STATE), "to restore")
        steps = run.steps
        load_state(run.engine.store, state)
        run.engine.pending.clear()
        for programs, padding in zip(run.engine.losses, content.get("padding", []), strict=False):
            programs.inherit_padding(padding)
        if run.is_fitting:  # a callback goes back to earlier weights, not to an earlier batch
            run.position.taken_back = steps - run.engine.steps
        else:
            run.position, run.restored = position, Restored(path, state.counters["steps"])
            run.saved_in, run.owes_save = path.parent, False


def stored_weights(
    directory: str | os.PathLike[str], model: nnx.Module, ema: bool = False
) -> dict[str, Any] | None:
    """The weights and buffers of a trainer's checkpoint, by their paths, to be loaded into `model`.

    `directory` is a checkpoint, or holds some, of which the newest is read. None if it is neither.
    With `ema`, the moving averages take the place of the weights.
    """
    storage.wait_for_jobs()
    directory = Path(directory).absolute()
    path = [directory, *storage.checkpoints_in(directory)][-1]
    if not ((path / storage.FILE_NAME).exists() and any(path.glob("arrays*"))):
        return None  # transformers has folders named `checkpoint-500` too
    arrays = storage.read_arrays(path, storage.read_manifest(path))
    if ema and not any(name.startswith("ema.") for name in arrays):
        raise CheckpointError(f"{str(path)!r} has no average, since its trainer had no `ema`.")
    return weights_in(arrays, ModelState.of(model).skeleton, ema)


def _start_from(path: Path, arrays: Mapping[str, Any], run: Run) -> None:
    """Makes this a new run, with the weights in `arrays`. A callback changes only the weights."""
    store = run.engine.store
    store.take_edits()
    weights = weights_in(arrays, store.skeleton)
    problems = weight_mismatches(store, weights)
    run.hosts.together(lambda: _refuse_mismatches(path, problems, "model"), "to restore")
    with signals_held():
        load_weights(store, weights)
        if not run.is_fitting:
            restart(store)
            run.engine.pending.clear()
            run.python.forget_restore()
            run.position, run.restored = Position(), Restored(path, 0)
            run.saved_in, run.owes_save = None, False


def _prune(directory: Path, checkpoints: Checkpoints) -> None:
    saved = _made_by_fit(directory)
    best = _best(checkpoints, saved)
    for path in list(saved)[: -checkpoints.keep]:
        if path != best:
            storage.remove(path)


def _made_by_fit(directory: Path) -> dict[Path, dict[str, float]]:
    saved = {}
    for path in storage.checkpoints_in(directory):
        try:
            figures = storage.read_manifest(path).content["figures"]
        except CheckpointError:
            continue  # a damaged checkpoint is left for the user to inspect
        if figures is not None:
            saved[path] = figures
    return saved


def _best(checkpoints: Checkpoints, saved: Mapping[Path, Mapping[str, float]]) -> Path | None:
    is_validated = any("val_loss" in figures for figures in saved.values())
    name = checkpoints.monitor or ("val_loss" if is_validated else "loss")
    sign = -1 if checkpoints.mode == "max" else 1
    scores = {
        path: sign * figures[name]
        for path, figures in saved.items()
        if math.isfinite(figures.get(name, math.nan))
    }
    return min(scores, key=scores.__getitem__, default=None)


def _refuse_mismatches(path: Path, problems: list[str], what: str) -> None:
    if problems:
        more = f", and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise CheckpointError(
            f"The checkpoint {str(path)!r} does not fit this trainer: {'; '.join(problems[:5])}"
            f"{more}. Build the trainer with the same {what}."
        )
