"""Decides where `fit` with checkpoints goes on from."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path

from jaxsync import _storage as storage
from jaxsync._fit import checkpoint
from jaxsync._fit.checkpoint import Checkpoints
from jaxsync._fit.history import scalars_in
from jaxsync._fit.run import Run

_log = logging.getLogger("jaxsync")


def resume(
    checkpoints: Checkpoints, run: Run, epochs: int, on_epoch: Callable[..., object] | None
) -> bool:
    """Restores the newest checkpoint, if that undoes nothing that the program has done.

    Returns whether there is more to train.
    """
    directory = storage.as_directory(checkpoints.directory)
    is_wanted = run.hosts.together(
        lambda: run.hosts.index == 0 and _is_newest_wanted(directory, run), "to find a checkpoint"
    )
    if run.hosts.gather(is_wanted)[0]:
        checkpoint.restore(directory, run)
    elif run.restored and not _is_in(directory, run.restored.path):
        run.position.started_from = run.restored.steps
    stays = any(run.hosts.gather(_stays_stopped(run, epochs, on_epoch)))
    if is_over := stays or run.position.history.epochs >= epochs:
        _end_without_training(checkpoints, run, 0 if stays else epochs)
    run.restored = None
    run.directories.add(directory)
    return not is_over


def _stays_stopped(run: Run, epochs: int, on_epoch: Callable[..., object] | None) -> bool:
    """Whether the same call was ended by its `on_epoch` before."""
    if (stop := run.position.early_stop) is None or run.position.history.epochs >= epochs:
        return False
    stays = on_epoch is not None and name_of(on_epoch) == stop.callback and epochs <= stop.epochs
    if run.hosts.index == 0:
        _log.warning(
            "`on_epoch` stopped this run after epoch %d. %s",
            run.position.history.epochs,
            f"To train on, ask for more than {stop.epochs} epochs, or leave that callback out."
            if stays
            else "It goes on, since `fit` now has more epochs or another callback.",
        )
    return stays


def _end_without_training(checkpoints: Checkpoints, run: Run, epochs: int) -> None:
    """Makes up for a save that failed, or says why nothing is left to do.

    `epochs` is what `fit` was asked for, or 0 if the reason has been given.
    """
    directory, history = storage.as_directory(checkpoints.directory), run.position.history
    saved_in, owes_save = run.hosts.gather((run.saved_in, run.owes_save))[0]
    reason = (
        f"This run already has {history.epochs} epochs, and with `checkpoints`, `epochs` counts "
        f"those too. For {epochs} more, pass `epochs={history.epochs + epochs}`."
    )
    if owes_save:
        figures = scalars_in({name: values[-1] for name, values in history.items()})
        checkpoint.save(directory, run, checkpoint.ByFit(checkpoints, figures))
    elif epochs and not (saved_in and saved_in.resolve() == directory.resolve()):
        raise ValueError(f"`fit` would neither train nor save to {str(directory)!r}. {reason}")
    elif epochs and run.hosts.index == 0:
        _log.warning("There is nothing left to train. %s", reason)


def name_of(callback: Callable[..., object]) -> str:
    while isinstance(callback, functools.partial):
        callback = callback.func
    return getattr(callback, "__qualname__", type(callback).__qualname__)


def _is_newest_wanted(directory: Path, run: Run) -> bool:
    checkpoint.wait_for_save(run)
    storage.wait_for_jobs()
    found = storage.checkpoints_in(directory)
    if not found or (run.restored and _is_in(directory, run.restored.path)):
        return False
    manifest = storage.read_manifest(found[-1])
    if manifest.content["counters"]["steps"] <= run.engine.steps:
        return False
    if run.restored is None or manifest.format == 1:
        return True
    # A script that starts its run from a checkpoint elsewhere restores that one each time it runs.
    started_from = manifest.content["position"]["started_from"]
    return started_from == run.restored.steps and directory not in run.directories


def _is_in(directory: Path, checkpoint_path: Path) -> bool:
    return checkpoint_path.parent.resolve() == directory.resolve()
