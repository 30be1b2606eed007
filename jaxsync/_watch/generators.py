"""The states of Python's, NumPy's and torch's random generators, as JSON and NumPy arrays."""

import random
import sys
from typing import Any

import numpy as np

from jaxsync._core import is_torch


def is_generator(value: object) -> bool:
    if isinstance(value, random.Random):
        return not isinstance(value, random.SystemRandom)  # which has no state
    kinds = np.random.Generator | np.random.RandomState
    return isinstance(value, kinds) or is_torch(value, "Generator")


def global_generators() -> dict[str, Any]:
    """Those behind `random.random()`, `np.random.rand()` and `torch.rand()`."""
    found = {"python": random.random.__self__, "numpy": np.random.rand.__self__}  # type: ignore[attr-defined]
    if (torch := sys.modules.get("torch")) is not None:
        found["torch"] = torch.default_generator
    return found


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state().numpy()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        version, words, gauss = state  # JSON has made a list of the words
        generator.setstate((version, tuple(words), gauss))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.set_state(generator.get_state().new_tensor(state))
