"""What a piece of Python code may read, and whose code it is."""

import dis
import functools
import sys
import types
from typing import NamedTuple

#: The state of these does not change under a running program, or is JAX's to watch.
_FRAMEWORKS = {"jax", "jaxlib", "flax", "optax", "numpy", "scipy", "torch", "transformers"}
_OURS = {"jaxsync", "torch_bridge"}


class Reads(NamedTuple):
    globals: frozenset[str]
    #: Attribute names, and the strings that `getattr` might be given.
    attributes: frozenset[str]


@functools.lru_cache(4096)
def reads_of(code: types.CodeType) -> Reads:
    """Covers the functions and comprehensions that are defined inside `code`."""
    names, attributes = set[str](), {text for text in code.co_consts if isinstance(text, str)}
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.add(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            attributes.add(instruction.argval)
    for inner in (reads_of(c) for c in code.co_consts if isinstance(c, types.CodeType)):
        names |= inner.globals
        attributes |= inner.attributes
    return Reads(frozenset(names), frozenset(attributes))


def is_ours(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _OURS


def is_library(module_name: object) -> bool:
    package = str(module_name).partition(".")[0]
    return package in _FRAMEWORKS or package in _OURS or package in sys.stdlib_module_names
