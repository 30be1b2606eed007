"""A directory of numbered checkpoints."""

import os
import re
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

import numpy as np

from jaxsync._storage.background import is_exiting
from jaxsync._storage.manifest import (
    FILE_NAME,
    CheckpointError,
    Manifest,
    brief,
    damaged,
    write_manifest,
)
from jaxsync._storage.packing import Packed, checksum

_COMPLETE = re.compile(r"checkpoint-(\d+)")
_INCOMPLETE = ".incomplete-"
#: `Path` makes one slash of a URL's two. A single letter is a drive.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")


def as_directory(directory: str | os.PathLike[str]) -> Path:
    """An absolute path, since the working directory may change while a save is under way."""
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(f"A directory for checkpoints must be a path, but is {directory!r}.")
    if _URL.match(name := os.fspath(directory)):
        raise ValueError(
            f"{name!r} is a URL, but checkpoints need a directory on a local or mounted file "
            "system. Mount the bucket, or save locally and copy the result."
        )
    return Path(name).expanduser().absolute()


def prepare(directory: Path) -> int:
    """Finds out before any training whether checkpoints can be written. Returns the last number."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        _scratch_path(directory).mkdir()
        _remove_leftovers(directory)
    except OSError as error:
        raise _not_written(directory, error) from error
    return _last_number(directory)


def checkpoints_in(directory: Path) -> list[Path]:
    """The complete ones, oldest first."""
    found = (path for path in directory.glob("checkpoint-*") if _COMPLETE.fullmatch(path.name))
    return sorted(found, key=_number)


def newest(directory: Path) -> Path:
    """The newest complete checkpoint in `directory`, or `directory` if it is one."""
    if (directory / FILE_NAME).exists():
        return directory
    if found := checkpoints_in(directory):
        return found[-1]
    raise FileNotFoundError(f"There is no complete checkpoint in {str(directory)!r}.")


def write(directory: Path, packed: Packed, details: Mapping[str, object], known: int | None) -> int:
    """Returns its number. One above `known` is another run's, which must be left alone."""
    if known is not None and _last_number(directory) > known:
        raise CheckpointError(
            f"Another run is saving to {str(directory)!r}. Give each run a directory of its own."
        )
    try:
        directory.mkdir(parents=True, exist_ok=True)
        _remove_leftovers(directory)
        _write(scratch := _scratch_path(directory), packed, details)
        number = _last_number(directory) + 1
        scratch.rename(directory / f"checkpoint-{number:06d}")
        _flush(directory)
    except Exception as error:
        _remove_leftovers(directory)
        raise _not_written(directory, error) from error
    return number


def read_arrays(path: Path, manifest: Manifest) -> dict[str, np.ndarray]:
    orbax = _orbax()  # outside the `try`: a broken install is no damage to the checkpoint
    try:
        if (plain := path / "arrays.npy").exists():
            arrays = Packed(manifest.types, np.load(plain)).arrays()
        elif manifest.format > 1:
            arrays = Packed(manifest.types, orbax.restore(path / "arrays")["packed"]).arrays()
        else:  # each array under its number, but for the empty ones
            stored = orbax.restore(path / "arrays")
            arrays = {
                name: np.asarray(stored.get(str(number), ()), kind.dtype).reshape(kind.shape)
                for number, (name, kind) in enumerate(manifest.types.items())
            }
        for name, (*_, expected) in manifest.content["arrays"].items():
            if checksum(arrays[name]) != expected:
                raise ValueError(f"`{name}` does not match its checksum")
    except Exception as error:
        raise damaged(path, error) from error
    return arrays


def remove(path: Path) -> None:
    """Renames first, so that a kill cannot leave half a checkpoint under a good name."""
    try:
        shutil.rmtree(path.rename(_scratch_path(path.parent)))
    except OSError as error:
        raise CheckpointError(
            f"The old checkpoint {str(path)!r} could not be removed. The cause: {brief(error)}"
        ) from error


def _write(path: Path, packed: Packed, details: Mapping[str, object]) -> None:
    path.mkdir()
    if is_exiting():  # Orbax needs thread pools, which Python has closed by then
        np.save(path / "arrays.npy", packed.buffer)
    else:
        _orbax().save(path / "arrays", {"packed": packed.buffer})
    table = {name: [a.dtype.name, a.shape, checksum(a)] for name, a in packed.arrays().items()}
    write_manifest(path, {"arrays": table, **details})
    for written in [*path.rglob("*"), path]:
        _flush(written)


def _orbax() -> ModuleType:
    import jaxsync._storage.orbax as orbax  # slow to import, and many programs never save

    return orbax


def _scratch_path(directory: Path) -> Path:
    """A new name each time, so that a failed save's late writes cannot land in the next one."""
    return directory / f"{_INCOMPLETE}{uuid.uuid4().hex}"


def _remove_leftovers(directory: Path) -> None:
    for leftover in directory.glob(f"{_INCOMPLETE}*"):
        shutil.rmtree(leftover, ignore_errors=True)


def _last_number(directory: Path) -> int:
    return max(map(_number, checkpoints_in(directory)), default=0)


def _number(path: Path) -> int:
    return int(path.name.rpartition("-")[2])


def _flush(path: Path) -> None:
    if os.name == "posix":  # only there can a directory be opened
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _not_written(directory: Path, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"No checkpoint could be written to {str(directory)!r}. Earlier ones are intact. Check "
        f"its free space and permissions. The cause: {brief(error)}"
    )
