"""Hashable summaries of Python values, which show whether one has changed."""

import enum
import functools
import hashlib
import logging
import random
import types
import weakref
from collections import deque
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from torch_bridge._graph import Traced, digest

IMMUTABLE = (
    *(type(None), bool, int, float, complex, str, bytes, type, enum.Enum, range, np.generic),
    *(torch.dtype, torch.device, types.FunctionType, types.BuiltinFunctionType, types.ModuleType),
)
_COMPARED_BY_IDENTITY = (torch.nn.Module, types.MethodType, functools.partial, logging.Logger)


def is_immutable(value: object) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(is_immutable, value))
    return isinstance(value, IMMUTABLE)


class Fingerprints:
    """Summarizes values at one moment, and each shared object only once."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, Any]] = {}

    def __call__(self, value: object) -> Hashable:
        if isinstance(value, float):
            return float, repr(value)
        if isinstance(value, IMMUTABLE):
            return type(value), value
        if id(value) not in self._known:
            self._known[id(value)] = value, "cycle"
            self._known[id(value)] = value, (type(value), self._contents(value))
        return self._known[id(value)][1]

    def _contents(self, value: object) -> Hashable:
        if isinstance(value, Traced):
            return value.cell.read()
        if isinstance(value, torch.Tensor):
            return id(value) if value.is_meta else digest(value)
        if isinstance(value, np.ndarray):
            return value.shape, value.dtype, hashlib.blake2b(value.tobytes()).digest()
        if isinstance(value, dict):
            return tuple([(self(key), self(item)) for key, item in value.items()])
        if isinstance(value, list | tuple | deque):
            return tuple([self(item) for item in value])
        if isinstance(value, set | frozenset):
            return frozenset(map(self, value))
        if isinstance(value, np.random.Generator):
            return self(value.bit_generator.state)
        if isinstance(value, np.random.RandomState):
            return self(value.get_state())
        if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            return value.getstate()
        if isinstance(value, weakref.ref):
            return None
        if hasattr(value, "__dict__") and not isinstance(value, _COMPARED_BY_IDENTITY):
            return self(vars(value))
        return value if isinstance(value, Hashable) else repr(value)


def fingerprint(value: object) -> Hashable:
    return Fingerprints()(value)
