"""The cache's files. Whatever goes wrong with them costs a compilation, and nothing else.

An entry is `<key>.jaxsync`: a SHA-256 of the key and the data, and then the data. That is a pickle
with machine code in it, so it is read only from a file and a directory that nobody else can write.
"""

import contextlib
import hashlib
import io
import logging
import os
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from jaxsync._cache.reports import note_cache_hit

T = TypeVar("T")

#: Past either limit, the entries that were used longest ago are deleted.
MAX_BYTES, MAX_ENTRIES = 2 << 30, 1000
SUFFIX = ".jaxsync"

_log = logging.getLogger("jaxsync.compile")


def cache_directory() -> Path | None:
    """None if the cache is off, or if the user has turned JAX's own on or off."""
    settings, chosen = jax.config.values, os.environ.get("JAXSYNC_CACHE", "on")
    is_off = chosen.lower() in ("off", "0", "false", "no", "")
    is_jaxs = settings["jax_compilation_cache_dir"] is not None
    if is_off or is_jaxs or not settings["jax_enable_compilation_cache"]:
        return None
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxsync")
    return (default if chosen.lower() in ("on", "1", "true", "yes") else Path(chosen)).expanduser()


def read(entry: Path | None) -> Any:
    """None unless the entry is there and whole."""
    if entry and os.path.exists(entry):
        with _forgiving("read"), open(entry, "rb") as file:
            _require_private(entry.parent.stat(), os.fstat(file.fileno()))
            checksum, data = file.read(32), file.read()
            if checksum != _checksum(entry, data):
                raise ValueError(f"{entry} is damaged")
            with contextlib.suppress(OSError):  # a read-only cache still serves
                os.utime(entry)
            return pickle.loads(data)
    return None


def write(entry: Path | None, value: T, devices: Sequence[jax.Device]) -> T:
    """Returns `value`. Another process sees the whole entry or none."""
    if entry:
        with _forgiving("write"):
            entry.parent.mkdir(0o700, parents=True, exist_ok=True)
            _require_private(entry.parent.stat())
            pickler = pickle.Pickler(buffer := io.BytesIO())
            pickler.dispatch_table = {
                jax.Device: lambda one: (_device, (one.platform, one.id)),
                jax.stages.Compiled: lambda one: (_program, (serialize(one), devices)),
            }
            pickler.dump(value)
            # With the suffix, so that what a killed process leaves is deleted in its turn.
            handle, temporary = tempfile.mkstemp(SUFFIX, dir=entry.parent)
            try:
                with open(handle, "wb") as file:
                    file.writelines([_checksum(entry, data := buffer.getvalue()), data])
                os.replace(temporary, entry)
            finally:
                Path(temporary).unlink(missing_ok=True)
            _evict(entry.parent)
    return value


def _program(serialized: tuple[Any, Any, Any], devices: list[jax.Device]) -> jax.stages.Compiled:
    note_cache_hit()
    return deserialize_and_load(*serialized, devices[0].client, devices)


def _device(platform: str, number: int) -> jax.Device:
    return next(device for device in jax.devices(platform) if device.id == number)


def _checksum(entry: Path, data: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + hashlib.sha256(data).digest()).digest()


def _require_private(*found: os.stat_result) -> None:
    if os.name == "posix" and any(x.st_uid != os.geteuid() or x.st_mode & 0o022 for x in found):
        raise PermissionError("other users can write to it")


def _evict(directory: Path) -> None:
    limit = jax.config.values["jax_compilation_cache_max_size"]
    room = MAX_BYTES if limit < 0 else limit
    entries = [(path.stat(), path) for path in directory.glob("*" + SUFFIX)]
    for count, (found, path) in enumerate(sorted(entries, key=lambda x: -x[0].st_mtime), 1):
        if found.st_size > room or count > MAX_ENTRIES:
            path.unlink(missing_ok=True)
        else:
            room -= found.st_size


@contextlib.contextmanager
def _forgiving(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _log.info("Could not %s an entry of the cache: %r", action, error)
