"""The name of a program's entry: a digest of the program and of all that it is compiled with."""

import functools
import importlib.util
import logging
import os
import platform
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import jax

from jaxsync._cache.digests import digest
from jaxsync._cache.directory import SUFFIX, cache_directory

#: Their Python code runs while a program is traced, and their binaries compile it.
_PACKAGES = "jax", "jaxlib", "jax_plugins", "flax", "optax", "jaxsync", "torch_bridge"
_DISTRIBUTIONS = re.compile(r"(jax|flax|optax|libtpu|ml_dtypes|numpy|nvidia|torch).*\.dist-info")
_VARIABLES = "XLA_", "LIBTPU_", "TF_", "NVIDIA_TF32"
_IMPORTED_AT = time.time()

_log = logging.getLogger("jaxsync.compile")


def entry_for(
    describe: Callable[[], object], devices: Sequence[jax.Device], names_code: bool = True
) -> Path | None:
    """None if the cache is off, or if the description is None or has no digest.

    Args:
        names_code: Whether the description stands for code of the libraries that is yet to run.
    """
    # Hosts may compile together, so one that skipped its part would leave the others waiting.
    is_local = all(device.process_index == jax.process_index() for device in devices)
    try:
        if is_local and (directory := cache_directory()) and (description := describe()):
            # After an edit under a running notebook, the code is no longer what the files say.
            if names_code and any(modified > _IMPORTED_AT for _, _, modified in _files()):
                raise RuntimeError("a library has changed since it was imported")
            key = digest((description, _installation(), _settings(), _hardware(devices)))
            return directory / (key[1:] + SUFFIX)
    except Exception as error:
        _log.debug("A key of the cache cannot be made: %r", error)
    return None


def _settings() -> object:
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    config = sorted(jax.config.values.items())
    return repr((variables, config, jax.sharding.get_abstract_mesh(), jax.default_backend()))


def _hardware(devices: Sequence[jax.Device]) -> object:
    client = devices[0].client
    details = "device_kind", "compute_capability", "core_count"
    each = [(repr(one), *(str(getattr(one, name, "")) for name in details)) for one in devices]
    return each, client.platform_version, client.device_count(), jax.process_index(), _processor()


@functools.cache
def _processor() -> object:
    """XLA uses every instruction that the CPU has, and a home directory may serve many machines."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    info = Path("/proc/cpuinfo").read_text() if os.path.exists("/proc/cpuinfo") else ""
    lines = re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", info, re.MULTILINE)
    return cores, set(lines) or tuple(platform.uname())


@functools.cache
def _installation() -> str:
    """Versions do not do, since an editable install changes without one."""
    names = os.listdir(Path(jax.__file__).parents[1])
    return repr((platform.python_version(), sorted(filter(_DISTRIBUTIONS.match, names)), _files()))


@functools.cache
def _files() -> list[tuple[str, int, float]]:
    specs = filter(None, map(importlib.util.find_spec, _PACKAGES))
    paths = (
        os.path.join(folder, name)
        for root in [root for spec in specs for root in spec.submodule_search_locations or ()]
        for folder, _, names in os.walk(root)
        for name in names
        if name.endswith((".py", ".so"))
    )
    return sorted((path, (found := os.stat(path)).st_size, found.st_mtime) for path in paths)
