"""Notices an input that makes a program compile again and again."""

import warnings

from jaxsync._core import is_stand_in
from jaxsync._model import Skeleton, attributes, dotted, walk
from jaxsync._parallel.trace import Forward

#: A short last batch or a few length buckets are normal. This many values of one input are not.
MANY_VALUES = 5
#: And so are a few branches of Python code, each compiled twice, but not this many programs.
MANY_PROGRAMS = 16


class RecompilationWarning(UserWarning):
    """One input keeps changing, and each new value costs a compilation."""


#: The first few values that a function has been compiled for, by the name of each input.
Compilations = dict[str, list[str]]


def note_compilation(seen: Compilations, forward: Forward, rows: int, reason: str | None) -> None:
    """`reason` is why the function's Python ran again, if that led here."""
    _, skeleton, signature, others, *_ = forward
    facts = {f"`{path}`": text for path, text in signature.descriptions().items()}
    facts |= {f"`{signature.paths[i]}`": repr(x) for i, x in others.items() if not is_stand_in(x)}
    facts["the list of inputs"] = str(list(signature.paths))
    facts["the number of rows per device"] = str(rows)
    facts |= _plain_attributes(skeleton)
    changing = []
    for name, value in facts.items():
        if len(values := seen[name]) < MANY_VALUES and value not in values:
            values.append(value)
            changing += [name] * (len(values) == MANY_VALUES)
    seen["reruns"] += [reason] if reason else []
    if changing:
        values = [value[:60] for value in seen[changing[0]]]
        cause = (
            f"{changing[0]} keeps changing: {', '.join(values)}. Pad arrays to a few fixed sizes, "
            "and pass a number that changes as an array, or keep it in an `nnx.Variable`."
        )
    elif reason and len(seen["reruns"]) == MANY_PROGRAMS:
        cause = (
            f"{reason}, and its Python then gives another program. Let a value that changes enter "
            "arithmetic only: no shape, no slice and no `if`."
        )
    else:
        return
    message = f"The call is compiled again and again, because {cause}"
    warnings.warn(message, RecompilationWarning, stacklevel=2)


def _plain_attributes(skeleton: Skeleton) -> dict[str, str]:
    model = skeleton.build([slot.plain for slot in skeleton.slots])
    return {
        f"the model's `{dotted((*path, name))}`": repr(value)
        for path, node in walk(model)
        for name, value in attributes(node).items()
        if isinstance(value, int | float | str)
    }
