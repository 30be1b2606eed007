"""Says why a call is compiled, and warns of an input that makes that happen again and again."""

from typing import Any

from jaxsync._batch import RowArray, describe
from jaxsync._core import is_stand_in, warn_user
from jaxsync._deep import padded_length
from jaxsync._model import attributes, dotted, walk
from jaxsync._parallel.trace import Forward

#: A short last batch or a few length buckets are normal. This many values of one input are not.
MANY_VALUES = 5
#: And so are a few branches of Python code, each compiled twice, but not this many programs.
MANY_PROGRAMS = 16


class RecompilationWarning(UserWarning):
    """One input keeps changing, and each new value costs a compilation."""


#: The first few values that a function has been compiled for, by the name of each input.
Compilations = dict[str, list[Any]]


def note_compilation(
    seen: Compilations, what: str, forward: Forward, rows: int, reason: str | None
) -> str:
    """Returns why `what` is compiled. `reason` is why its Python ran again, if it did."""
    is_first, new, changing = what not in seen, [], []
    seen[what] = []
    for name, value in _inputs(forward, rows).items():
        if value not in (values := seen[name]):
            new.append((name, value))
            if len(values) < MANY_VALUES and not (values and _is_padded(value, values[0])):
                values.append(value)
                changing += [name] * (len(values) == MANY_VALUES)
    seen["reruns"] += [reason] if reason else []
    for name in changing[:1]:
        shown = ", ".join(describe(value)[:60] for value in seen[name])
        _warn(f"{name} keeps changing: {shown}. {_advice(seen[name])}")
    if reason and len(seen["reruns"]) == MANY_PROGRAMS:
        _warn(
            f"{reason}, and its Python then gives another program. Let a value that changes enter "
            "arithmetic only: no shape, no slice and no `if`."
        )
    if new and not is_first:
        return f"{new[0][0]} is now {describe(new[0][1])[:60]}"
    return "this is its first call" if is_first else reason or "a setting or the batch size is new"


def _warn(cause: str) -> None:
    warn_user(f"The call is compiled again and again, because {cause}", RecompilationWarning)


def _inputs(forward: Forward, rows: int) -> dict[str, object]:
    signature, skeleton = forward.signature, forward.skeleton
    leaves = zip(signature.paths, signature.specs, strict=True)
    return {
        "the list of inputs": list(signature.paths),
        # As text, so that no object of the user's is kept.
        **{f"`{path}`": x if isinstance(x, RowArray) else describe(x) for path, x in leaves},
        "the number of rows per device": rows,
        **{
            f"the model's `{dotted((*path, name))}`": repr(value)
            for path, node in walk(skeleton.build([slot.plain for slot in skeleton.slots]))
            for name, value in attributes(node).items()
            if isinstance(value, int | float | str)
        },
        **{
            f"the value of `{signature.paths[i]}`": repr(x)
            for i, x in forward.others.items()
            if not is_stand_in(x)
        },
    }


def _new_lengths(value: object, first: object) -> dict[int, int]:
    """By axis, where two arrays with rows differ."""
    if not (isinstance(value, RowArray) and isinstance(first, RowArray)):
        return {}
    pairs = enumerate(zip(value.row_shape, first.row_shape, strict=False))
    return {i + (i >= value.axis): length for i, (length, was) in pairs if length != was}


def _is_padded(value: object, first: object) -> bool:
    lengths = _new_lengths(value, first).values()
    return bool(lengths) and all(length == padded_length(length) for length in lengths)


def _advice(values: list[object]) -> str:
    if axes := tuple(sorted({axis for x in values for axis in _new_lengths(x, values[0])})):
        return (
            "Pad each batch to one of a few lengths, with `batch = jaxsync.deep_pad(batch, "
            f"axis={axes if axes[1:] else axes[0]})`. The model and the loss must ignore the "
            'padding: labels usually need `fill={"labels": -100}`.'
        )
    return (
        "Keep to a few values, and pass a number that changes as an array, or keep it in an "
        "`nnx.Variable`."
    )
