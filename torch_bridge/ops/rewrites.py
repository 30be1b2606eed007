"""Torch functions that are replaced before capture."""

from collections.abc import Callable
from typing import Any

REWRITES: dict[Callable[..., Any], Callable[..., Any]] = {}
