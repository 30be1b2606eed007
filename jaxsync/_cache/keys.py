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

#: Their Python code runs while a program is traced, and their binaries compile it.
_PACKAGES = "jax", "jaxlib", "jax_plugins", "flax", "optax", "jaxsync", "torch_bridge"
_DISTRIBUTIONS = re.compile(r"(jax|libtpu|ml_dtypes|numpy|nvidia|torch).*\.dist-info")
_VARIABLES = "XLA_", "LIBTPU_", "TF_", "NVIDIA_TF32"
_IMPORTED_AT = time.time()

_log = logging.getLogger("jaxsync.compile")


def key_of(describe: Callable[[], object], devices: Sequence[jax.Device]) -> str | None:
    """None if the description is None, or has no digest."""
    try:
        if (description := describe()) is not None:
            return digest((description, _installation(), _settings(), _hardware(devices)))[1:]
    except Exception as error:
        _log.debug("A key of the cache cannot be made, since %r.", error)
    return None


def is_source_as_imported() -> bool:
    """Else the code that runs is no longer what the files say, as after an edit in a notebook."""
    return all(modified <= _IMPORTED_AT for _, _, modified in _files())


def _settings() -> object:
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    return variables, repr(sorted(jax.config.values.items())), str(jax.sharding.get_abstract_mesh())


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
