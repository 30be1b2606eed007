"""Notices an input that makes a program compile again and again."""

import warnings
from collections import defaultdict
from collections.abc import Mapping

from jaxsync._batch import Signature
from jaxsync._core import Fixed
from jaxsync._model import Skeleton, attributes, dotted, walk

#: A short last batch or a few length buckets are normal. This many values of one input are not.
MANY_VALUES = 5


class RecompilationWarning(UserWarning):
    """One input keeps changing, and each new value costs a compilation."""


class Compilations:
    """What one function has been compiled for."""

    def __init__(self) -> None:
        self._seen: dict[str, list[str]] = defaultdict(list)

    def note(
        self, skeleton: Skeleton, signature: Signature, fixed: Mapping[int, Fixed], rows: int
    ) -> None:
        facts = {f"`{path}`": text for path, text in signature.descriptions().items()}
        facts |= {f"`{signature.paths[i]}`": repr(values.value[0]) for i, values in fixed.items()}
        facts["the list of inputs"] = str(list(signature.paths))
        facts["the number of rows per device"] = str(rows)
        facts |= _plain_attributes(skeleton)
        changing = []
        for name, value in facts.items():
            if len(values := self._seen[name]) < MANY_VALUES and value not in values:
                values.append(value)
                changing += [name] * (len(values) == MANY_VALUES)
        if changing:
            values = [value[:60] for value in self._seen[changing[0]]]
            warnings.warn(
                f"The call is compiled again and again, because {changing[0]} keeps changing: "
                f"{', '.join(values)}. Pad arrays to a few fixed sizes, and pass a number that "
                "changes as an array, or keep it in an `nnx.Variable`.",
                RecompilationWarning,
                stacklevel=2,
            )


def _plain_attributes(skeleton: Skeleton) -> dict[str, str]:
    model = skeleton.build([slot.plain for slot in skeleton.slots])
    return {
        f"the model's `{dotted((*path, name))}`": repr(value)
        for path, node in walk(model)
        for name, value in attributes(node).items()
        if isinstance(value, int | float | str)
    }
