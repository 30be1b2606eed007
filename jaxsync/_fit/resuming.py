"""Decides where `fit` goes on from, and whether it has anything to do."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path

from jaxsync import _storage as storage
from jaxsync._fit import checkpoint
from jaxsync._fit.checkpoint import Checkpoints
from jaxsync._fit.goal import Goal
from jaxsync._fit.history import scalars_in
from jaxsync._fit.run import Run

_log = logging.getLogger("jaxsync")


def resume(
    checkpoints: Checkpoints | None, run: Run, goal: Goal, on_epoch: Callable[..., object] | None
) -> bool:
    """Restores the newest checkpoint, if that undoes nothing that the program has done.

    Returns whether there is more to train.
    """
    if checkpoints is None:
        if is_over := goal.is_reached(run):
            _say(run, f"There is nothing left to train. {_how_to_go_on(run, goal)}")
        return not is_over
    directory = storage.as_directory(checkpoints.directory)
    is_wanted = run.hosts.together(
        lambda: run.hosts.index == 0 and _is_newest_wanted(directory, run), "to find a checkpoint"
    )
    if run.hosts.gather(is_wanted)[0]:
        checkpoint.restore(directory, run, by_hand=False)
    elif run.restored and not _is_in(directory, run.restored.path):
        run.position.started_from = run.restored.steps
    is_reached = goal.is_reached(run)
    is_over = is_reached or any(run.hosts.gather(_stays_stopped(run, goal, on_epoch)))
    saved_in, owes_save = run.hosts.gather((run.saved_in, run.owes_save))[0]
    if is_over and owes_save:  # the last save failed
        figures = scalars_in({name: values[-1] for name, values in run.position.history.items()})
        checkpoint.save(directory, run, checkpoint.ByFit(checkpoints, figures))
    elif is_reached and goal.length:
        reason = _how_to_go_on(run, goal)
        if not (saved_in and saved_in.resolve() == directory.resolve()):
            raise ValueError(f"`fit` would neither train nor save to {str(directory)!r}. {reason}")
        _say(run, f"There is nothing left to train. {reason}")
    run.restored = None
    run.directories.add(directory)
    return not is_over


def _stays_stopped(run: Run, goal: Goal, on_epoch: Callable[..., object] | None) -> bool:
    """Whether the same call was ended by its `on_epoch` before."""
    if (stop := run.position.early_stop) is None:
        return False
    is_no_longer = goal.unit == stop.unit and goal.length <= stop.length
    stays = on_epoch is not None and name_of(on_epoch) == stop.callback and is_no_longer
    outcome = (
        f"To train on, ask for more than {stop.length} {stop.unit}, or leave that callback out."
        if stays
        else f"It goes on, since `fit` now has more {goal.unit} or another callback."
    )
    _say(run, f"`on_epoch` stopped this run after {goal.unit[:-1]} {goal.progress(run)}. {outcome}")
    return stays


def _how_to_go_on(run: Run, goal: Goal) -> str:
    unit, done = goal.unit, goal.progress(run)
    return (
        f"This run already has {done} {unit}, and `{unit}` counts those too. For {goal.length} "
        f"more, pass `{unit}={done + goal.length}`. To begin a new run from a checkpoint's "
        "weights, call `restore(path, weights_only=True)`."
    )


def _say(run: Run, message: str) -> None:
    if run.hosts.index == 0:
        _log.warning("%s", message)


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
