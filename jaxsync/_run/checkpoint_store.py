"""Checkpoints on disk: each appears whole or not at all, and is checked when it is read."""

import json
import os
import re
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

FORMAT = 1

_MANIFEST = "manifest.json"
_COMPLETE = re.compile(r"checkpoint-(\d+)")
_INCOMPLETE = ".incomplete-"


class CheckpointError(Exception):
    """A checkpoint could not be written or read. The trainer is as it was."""


def checkpoints_in(directory: Path) -> list[Path]:
    """The complete ones, oldest first."""
    found = (path for path in directory.glob("checkpoint-*") if _COMPLETE.fullmatch(path.name))
    return sorted(found, key=_number)


def newest(directory: Path) -> Path:
    """The newest complete checkpoint in `directory`, or `directory` if it is one."""
    if (directory / _MANIFEST).exists():
        return directory
    if found := checkpoints_in(directory):
        return found[-1]
    raise FileNotFoundError(f"There is no complete checkpoint in {str(directory)!r}.")


def write(directory: Path, arrays: Mapping[str, np.ndarray], details: Mapping[str, Any]) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for leftover in directory.glob(f"{_INCOMPLETE}*"):
            shutil.rmtree(leftover)
        name = f"checkpoint-{max(map(_number, checkpoints_in(directory)), default=0) + 1:06d}"
        _write(directory / f"{_INCOMPLETE}{name}", arrays, details).rename(directory / name)
        _flush(directory)
    except Exception as error:
        for leftover in directory.glob(f"{_INCOMPLETE}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        raise CheckpointError(
            f"No checkpoint could be written to {str(directory)!r}. Earlier ones are intact. Check "
            f"its free space and permissions. The cause: {_brief(error)}"
        ) from error


def _write(path: Path, arrays: Mapping[str, np.ndarray], details: Mapping[str, Any]) -> Path:
    path.mkdir()
    # By number, since names hold characters that Orbax reads as paths. It refuses empty arrays.
    stored = {str(i): array for i, array in enumerate(arrays.values()) if array.size}
    with _orbax() as orbax:
        orbax.save(path.absolute() / "arrays", stored)
    table = {name: [a.dtype.name, a.shape, zlib.crc32(a.tobytes())] for name, a in arrays.items()}
    content = {"arrays": table, **details}
    manifest = {"format": FORMAT, "checksum": _checksum(content), "content": content}
    (path / _MANIFEST).write_text(json.dumps(manifest))
    for written in [*path.rglob("*"), path]:
        _flush(written)
    return path


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / _MANIFEST).read_bytes())
        if (version := manifest["format"]) > FORMAT:
            raise CheckpointError(
                f"{str(path)!r} has format {version}, and this jaxsync reads formats up to "
                f"{FORMAT}. Upgrade jaxsync."
            )
        if manifest["checksum"] != _checksum(manifest["content"]):
            raise ValueError(f"{_MANIFEST} does not match its checksum")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _damaged(path, error) from error
    return manifest["content"]


def read_arrays(path: Path, table: Mapping[str, Any]) -> dict[str, np.ndarray]:
    orbax = _orbax()  # outside the `try`: a broken install is no damage to the checkpoint
    try:
        with orbax:
            stored = orbax.restore(path.absolute() / "arrays")
        arrays = {}
        for number, (name, (dtype, shape, checksum)) in enumerate(table.items()):
            arrays[name] = np.asarray(stored.get(str(number), ()), jnp.dtype(dtype)).reshape(shape)
            if zlib.crc32(arrays[name].tobytes()) != checksum:
                raise ValueError(f"`{name}` does not match its checksum")
    except Exception as error:
        raise _damaged(path, error) from error
    return arrays


def remove(path: Path) -> None:
    """Renames first, so that a kill cannot leave half a checkpoint under a good name."""
    shutil.rmtree(path.rename(path.with_name(_INCOMPLETE + path.name)))


def _orbax() -> Any:
    from jaxsync._run.orbax import checkpointer  # slow to import, and many programs never save

    return checkpointer()


def _number(path: Path) -> int:
    return int(path.name.rpartition("-")[2])


def _checksum(content: Any) -> int:
    return zlib.crc32(json.dumps(content).encode())


def _flush(path: Path) -> None:
    if os.name == "posix":  # only there can a directory be opened
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _damaged(path: Path, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint {str(path)!r} is damaged. Restore an earlier one by its own path, or move "
        f"this one away. The cause: {_brief(error)}"
    )


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(' [source locations')[0][:500]}"
