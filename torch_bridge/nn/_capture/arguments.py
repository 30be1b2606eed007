"""Two habits of code that takes its batch as a dict, which need not keep a call out of JAX.

    def forward(self, batch):  # {"image": ..., "label": ..., "path": ["17.png", "4.png"]}
        batch["label"] = batch["label"].long()

The assignment is taken back in the twin, and becomes a result that each replay stores in the
caller's dict. The paths are new at each step, but a graph that never reads them serves for any.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from jaxsync.extend import MISSING, flatten

Arguments = tuple[tuple[object, ...], dict[str, object]]
#: By the position among `dicts_in`: the keys that a dict ends with, and the entries that are new.
Edits = dict[int, tuple[list[object], dict[object, object]]]


def dicts_in(arguments: Arguments) -> list[dict[object, object]]:
    return [x for x in (*arguments[0], *arguments[1].values()) if type(x) is dict]


def take_back_edits(arguments: Arguments, before: list[dict[object, object]]) -> Edits:
    """Gives each dict the contents that it had `before`."""
    edits: Edits = {}
    for position, (held, old) in enumerate(zip(dicts_in(arguments), before, strict=True)):
        new = {key: x for key, x in held.items() if x is not old.get(key, MISSING)}
        if new or list(held) != list(old):
            edits[position] = list(held), new
            _refill(held, old)
    return edits


def repeat_edits(arguments: Arguments, edits: Edits) -> None:
    for position, (keys, new) in edits.items():
        held = dicts_in(arguments)[position]
        _refill(held, {key: (new if key in new else held)[key] for key in keys})


def _refill(held: dict[object, object], contents: dict[object, object]) -> None:
    held.clear()
    held.update(contents)


def with_names_replaced(arguments: Arguments, replace: Callable[[str], object]) -> Any:
    """Names are the strings in a list or tuple of nothing else. Returns None if there are none."""

    def are_names(x: Any) -> bool:
        return type(x) in (list, tuple) and set(map(type, x)) == {str}

    with contextlib.suppress(ValueError, TypeError):  # a cycle, or a container that cannot be made
        leaves, _, structure = flatten(arguments, "input", are_names)
        if any(map(are_names, leaves)):
            return structure.unflatten(
                type(x)(map(replace, x)) if are_names(x) else x for x in leaves
            )
    return None
