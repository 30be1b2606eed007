"""Decides which Python values a program must be compiled for, and which it may ignore."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from jaxsync._core import Fixed, Watched
from jaxsync._model import MISSING
from jaxsync._parallel.batch import Batch, DeviceArray, Opaque
from jaxsync._parallel.forward import Forward
from jaxsync._parallel.survey import Survey


class Specialized(NamedTuple):
    forward: Forward
    survey: Survey
    #: The leaves of the batch that the program serves only these values of.
    fixed: dict[int, Fixed]
    #: If any are fixed, what tells whether other values make the same program.
    fingerprint: Any = None


def specialize(forward: Forward, batch: Batch, survey: Callable[[Forward], Survey]) -> Specialized:
    """Text is first tried as unread and numbers as traced, so that new values compile nothing.

    What the program turns out to need as a Python value is fixed. If that value differs between
    devices and the program differs with it, `pmap` cannot run it, and this raises.
    """
    specs = dict(enumerate(batch.signature.specs))
    opaque = {i: spec for i, spec in specs.items() if isinstance(spec, Opaque)}
    numbers = {i for i, spec in specs.items() if isinstance(spec, DeviceArray) and spec.is_number}
    read: set[int] = set()

    def attempt(
        fixed: Collection[int], device: int = 0, moved: Collection[int] = ()
    ) -> Specialized:
        others: dict[int, Any] = {i: Watched(batch.values[i][0], i, read) for i in opaque}
        others.update((i, batch.values[i][device if i in moved else 0]) for i in fixed)
        candidate = dataclasses.replace(forward, others=others)
        return Specialized(candidate, survey(candidate), {i: Fixed(batch.values[i]) for i in fixed})

    # No stand-in notices `is None` or `hasattr`.
    fixed = {i for i, spec in opaque.items() if {type(None), type(MISSING)} & set(spec.types)}
    result = attempt(fixed)
    while not read <= fixed:
        fixed |= read
        result = attempt(fixed)

    flexible = {*opaque, *numbers}
    if result.survey.error and flexible != fixed and not attempt(flexible).survey.error:
        for group in _by_name(flexible - fixed, batch):
            if attempt(flexible - group).survey.error:
                fixed |= group
        fixed |= read
        result = attempt(fixed)

    varying = (
        i for i in fixed if any(Fixed(v) != Fixed(batch.values[i][0]) for v in batch.values[i])
    )
    for group in _by_name(varying, batch):
        values = batch.values[min(group)]
        for device in range(1, len(values)):
            if attempt(fixed, device, group).survey.fingerprint() != result.survey.fingerprint():
                raise ValueError(
                    f"`{batch.signature.paths[min(group)]}` is {values[0]!r} on device 0 of this "
                    f"call and {values[device]!r} on device {device}, and the program depends on "
                    "which. One program runs on all devices, so only arrays and numbers may "
                    "differ, and only in arithmetic: use `where` in place of `if`."
                )
    fingerprint = result.survey.fingerprint() if fixed and result.survey.traced else None
    return result._replace(
        survey=dataclasses.replace(result.survey, traced=None), fingerprint=fingerprint
    )


def _by_name(leaves: Iterable[int], batch: Batch) -> list[set[int]]:
    """A hook sets one attribute on many layers, and each attempt costs a trace."""
    groups = defaultdict(set)
    for index in sorted(leaves):
        groups[batch.signature.paths[index].rpartition(".")[2]].add(index)
    return list(groups.values())
