"""Which names a function's code uses, and which of them it only adds to.

That tells a log, which has no say in a run, from a history on which early stopping rests:

    log.append(loss)                   # only added to
    losses.append(loss); min(losses)   # read
"""

import dis
import functools
import re
import types
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from jaxsync._changes.reach import Slot

_LOADS = "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"
_ADDING = "append", "extend", "add", "update"


class Mentions(NamedTuple):
    """Names of variables and attributes."""

    named: set[str]
    read: set[str]
    added_to: set[str]

    @classmethod
    def under(cls, roots: tuple[str, ...], slots: Mapping[str, Slot]) -> "Mentions":
        """In the functions under those roots. A method counts once its name has come up."""
        codes, methods = list[types.CodeType](), defaultdict[str, list[types.CodeType]](list)
        for path, slot in slots.items():
            if path.startswith(roots) and type(slot.value) is types.FunctionType:
                is_method = isinstance(slot.holder, type) and slot.key != "__call__"
                (methods[slot.key] if is_method else codes).append(slot.value.__code__)
        found = cls(set(), set(), set())
        for code in codes:  # which grow meanwhile
            for names, more in zip(found, own := _mentions(code), strict=True):
                names |= more
            codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
            codes += [method for name in own.named for method in methods.pop(name, ())]
        return found

    def is_log(self, path: str) -> bool:
        return last_name(path) in self.added_to - self.read


def last_name(path: str) -> str:
    """Of an attribute or a variable.

    Examples:
        >>> last_name("on_epoch.<state>.losses['a.b'][0].__code__")
        'losses'
    """
    return re.findall(r"\w+", re.sub(r"\[.*?\]|\.__\w+__| of the class", "", path))[-1]


@functools.lru_cache(1024)
def _mentions(code: types.CodeType) -> Mentions:
    # `log[i] = x` and `log.append(x)` start at the same place in the source as their `log`.
    steps = [(x.opname, x.argval, x.positions[::2]) for x in dis.get_instructions(code)]  # type: ignore[index]
    adding = {
        at for op, name, at in steps if op == "STORE_SUBSCR" or (op in _LOADS and name in _ADDING)
    }
    loads = [(name, at) for op, name, at in steps if op in _LOADS]
    return Mentions(
        {*code.co_names, *code.co_freevars, *(x for x in code.co_consts if isinstance(x, str))},
        {name for name, at in loads if at not in adding},
        {name for name, at in loads if at in adding},
    )
