"""The states of Python's, NumPy's and torch's random generators, as JSON and NumPy arrays."""

import random
import sys
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from jaxsync._core import is_torch

#: A generator, or one of the modules `random` and `numpy.random`, which act as one.
Generator: TypeAlias = Any
States: TypeAlias = dict[str, Any]


def is_generator(value: object) -> bool:
    if isinstance(value, random.Random):
        return not isinstance(value, random.SystemRandom)  # which has no state
    kinds = np.random.Generator | np.random.RandomState
    return isinstance(value, kinds) or is_torch(value, "Generator")


def global_generators() -> dict[str, Generator]:
    found = {"python": random, "numpy": np.random}
    if (torch := sys.modules.get("torch")) is not None:
        found["torch"] = torch.default_generator
    return found


def states_of(generators: Mapping[str, Generator]) -> States:
    return {name: _state(generator) for name, generator in generators.items()}


def set_states(generators: Mapping[str, Generator], states: States) -> None:
    for name in generators.keys() & states.keys():
        generator, state = generators[name], states[name]
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif hasattr(generator, "setstate"):
            version, words, gauss = state
            generator.setstate((version, tuple(words), gauss))
        elif is_torch(generator, "Generator"):
            generator.set_state(generator.get_state().new_tensor(state))
        else:
            generator.set_state(state)


def are_equal(first: object, second: object) -> bool:
    """Compares states. JSON has no tuples, so a tuple equals a list."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(are_equal(first[k], second[k]) for k in first)
    if isinstance(first, np.ndarray):
        return np.array_equal(first, np.asarray(second))
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(are_equal, first, second))
    return first == second


def _state(generator: Generator) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if is_torch(generator, "Generator"):
        return generator.get_state().numpy()
    return generator.get_state(legacy=False)
