"""A checkpoint's `manifest.json`: its format, its table of arrays, and everything that is small."""

import base64
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsync._storage.packing import Types, types_of

FORMAT = 3
FILE_NAME = "manifest.json"

_ARRAY = "__ndarray__"


class CheckpointError(Exception):
    """A checkpoint could not be written or read. The trainer is as it was."""


class Manifest(NamedTuple):
    format: int
    content: dict[str, Any]

    @property
    def types(self) -> Types:
        return types_of(self.content["arrays"])


def write_manifest(path: Path, content: Mapping[str, object]) -> None:
    """`content` is JSON, and may hold NumPy arrays too."""
    text = json.dumps(content, default=_encode)
    checksum = zlib.crc32(text.encode())
    manifest = f'{{"format": {FORMAT}, "checksum": {checksum}, "content": {text}}}'
    (path / FILE_NAME).write_text(manifest)


def read_manifest(path: Path) -> Manifest:
    try:
        manifest = json.loads((path / FILE_NAME).read_bytes())
        if (version := manifest["format"]) > FORMAT:
            raise CheckpointError(
                f"{str(path)!r} has format {version}, and this jaxsync reads formats up to "
                f"{FORMAT}. Upgrade jaxsync."
            )
        text = json.dumps(manifest["content"])
        if manifest["checksum"] != zlib.crc32(text.encode()):
            raise ValueError(f"{FILE_NAME} does not match its checksum")
        return Manifest(version, json.loads(text, object_hook=_decode))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise damaged(path, error) from error


def damaged(path: Path, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint {str(path)!r} is damaged. Restore an earlier one by its own path, or move "
        f"this one away. The cause: {brief(error)}"
    )


def brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(' [source locations')[0][:500]}"


def _encode(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray) or value.dtype.hasobject:
        raise TypeError(f"A {type(value).__name__} cannot be written as JSON.")
    return {_ARRAY: [value.dtype.name, value.shape, base64.b64encode(value.tobytes()).decode()]}


def _decode(entries: dict[str, Any]) -> object:
    if _ARRAY not in entries:
        return entries
    dtype, shape, data = entries[_ARRAY]
    return np.frombuffer(base64.b64decode(data), jnp.dtype(dtype)).reshape(shape).copy()
