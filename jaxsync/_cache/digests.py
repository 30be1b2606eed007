"""A digest of Python values that is the same in every process, or an error.

It covers all that a value holds, as pickle would. The code of a library is covered by its name,
since `keys.py` adds the state of the libraries' files. The user's own code has no digest, because
nothing says what else it reads. So `optax.adam(optax.cosine_decay_schedule(0.1, 100))` has one,
which covers the 0.1 and the 100 in its closures, and `optax.adam(lambda step: args.lr)` has none.
A class of ours that holds such code can give a `description` to be digested in its place.
"""

import dataclasses
import functools
import hashlib
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive

from jaxsync._core import is_array, is_library, package_of

_PLAIN = frozenset({type(None), bool, int, float, complex, str})


def digest(value: object) -> str:
    """Raises for the user's code, for a cycle, and for an object that does not show its state."""
    known: dict[int, tuple[object, str | None]] = {}  # with the value, so that its id stays its own

    def visit(value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if type(value) is bytes:
            return "#" + hashlib.sha256(value).hexdigest()
        if id(value) not in known:
            known[id(value)] = value, None
            order: Any = sorted if type(value) in (set, frozenset) else list
            text = ",".join([type(value).__name__, *order(map(visit, _parts(value)))])
            known[id(value)] = value, "@" + hashlib.sha256(text.encode()).hexdigest()
        if (found := known[id(value)][1]) is None:
            raise TypeError(f"it holds a {type(value).__name__} that holds itself")
        return found

    return visit(value)


def _parts(value: Any) -> Iterable[object]:
    if type(value) in (tuple, list, set, frozenset):
        return value
    if type(value) is dict:
        return value.items()
    if isinstance(value, type):
        return _in_library(value.__module__), value.__qualname__
    if isinstance(value, types.FunctionType):  # not by its `__module__`, which `wraps` copies
        code, cells = value.__code__, [cell.cell_contents for cell in value.__closure__ or ()]
        place = _in_library(value.__globals__["__name__"]), code.co_firstlineno, code.co_linetable
        return place, code.co_qualname, cells, value.__defaults__, value.__kwdefaults__
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, Primitive):
        return [_name_of_primitive(value)]
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return getattr(value, "consts", ()), _equations(getattr(value, "jaxpr", value))
    if isinstance(value, np.dtype | jax.Device) or type(value).__module__ == "torch._ops":
        return [str(value)]
    if is_array(value):
        is_weak, array = getattr(value, "weak_type", False), np.asarray(value)
        return array.dtype, array.shape, is_weak, array.tobytes()
    if package_of(type(value).__module__) == "jaxsync" and hasattr(type(value), "description"):
        return type(value), value.description
    if dataclasses.is_dataclass(value):  # its `__dict__` may hold caches too
        fields = [getattr(value, one.name) for one in dataclasses.fields(value) if one.compare]
        return type(value), fields
    if isinstance(reduced := value.__reduce_ex__(2), str):  # a global, such as `math.sin`
        return type(value), _in_library(getattr(value, "__module__", "builtins")), reduced
    return type(value), *(list(x) if isinstance(x, Iterator) else x for x in reduced)


def _in_library(module: str) -> str:
    if not is_library(module):
        raise TypeError(f"it holds code of `{module}`")
    return module


def _name_of_primitive(primitive: Primitive) -> str:
    if not (primitive.name.startswith("jaxsync_") or primitive in _library_primitives()):
        raise TypeError(f"it holds the primitive `{primitive}`, whose rules are the user's code")
    return primitive.name


@functools.cache
def _library_primitives() -> set[Primitive]:
    modules = [
        m for name, m in sys.modules.copy().items() if package_of(name) in ("jax", "jaxsync")
    ]
    return {x for module in modules for x in vars(module).values() if Primitive in type(x).__mro__}


def _equations(jaxpr: Any) -> list[object]:
    """With each variable as the number of its first appearance."""
    numbers: dict[object, int] = {}

    def named(*atoms: Any) -> list[object]:
        return [
            (x.aval, [x.val] if isinstance(x, Literal) else numbers.setdefault(x, len(numbers)))
            for x in atoms
        ]

    return [
        named(*jaxpr.constvars, *jaxpr.invars),
        [(eqn.primitive, eqn.params, named(*eqn.invars, *eqn.outvars)) for eqn in jaxpr.eqns],
        named(*jaxpr.outvars),
    ]
