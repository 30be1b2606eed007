"""Tells the user's code from that of the libraries that jaxsync stands on."""

import functools
import inspect
import os
import sys
import sysconfig
import warnings
from collections.abc import Iterable

#: What these compute follows from their arguments, and from settings that are part of a trace's
#: signature. Any other package, such as transformers or einops, counts as the user's own code.
FRAMEWORKS = frozenset(
    {"jax", "jaxlib", "ml_dtypes", "opt_einsum", "flax", "optax", "numpy", "torch"}
    | {"typing_extensions", "jaxsync", "torch_bridge"}
)


def package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def is_library(module_name: object) -> bool:
    """Whether this names a module of the standard library, of a framework, or of ours."""
    package = package_of(module_name)
    return package in FRAMEWORKS or _is_standard(package) or package.startswith("namedtuple_")


@functools.cache
def _is_standard(package: str) -> bool:
    """A user's `statistics.py` hides the standard one, so the name does not settle it."""
    path = getattr(sys.modules.get(package), "__file__", None)
    homes = sysconfig.get_path("stdlib"), sys.base_exec_prefix
    return package in sys.stdlib_module_names and (path is None or path.startswith(homes))


def is_file_of(path: str, packages: Iterable[str]) -> bool:
    folders = (getattr(sys.modules.get(name), "__path__", ()) for name in packages)
    return path.startswith(tuple(folder + os.sep for found in folders for folder in found))


def is_library_file(path: str) -> bool:
    return is_file_of(path, FRAMEWORKS) or os.path.dirname(path) == os.path.dirname(
        functools.__file__
    )


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    """Points at the user's own line, however deep in the library the warning arises."""
    frame, level = inspect.currentframe(), 1
    while frame and is_library(frame.f_globals.get("__name__")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
