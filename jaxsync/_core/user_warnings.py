"""Warnings that point at the user's own line, however deep in the library they arise."""

import inspect
import os
import sys
import warnings

_LIBRARIES = {"jaxsync", "torch_bridge", "jax", "flax", "optax", "torch", "contextlib"}


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def is_library_file(path: str) -> bool:
    folders = (getattr(sys.modules.get(name), "__path__", ()) for name in _LIBRARIES)
    return path.startswith(tuple(folder + os.sep for found in folders for folder in found))
