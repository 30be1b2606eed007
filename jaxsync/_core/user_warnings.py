"""Warnings that point at the user's own line, however deep in the library they arise."""

import inspect
import warnings

from jaxsync._core.libraries import is_library


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and is_library(frame.f_globals.get("__name__")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
