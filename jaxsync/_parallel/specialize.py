"""Decides which Python values a function must be traced for, and which it may ignore."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable

from jaxsync._batch import Batch, DeviceArray, Opaque
from jaxsync._core import Fixed, Watched
from jaxsync._model import MISSING
from jaxsync._parallel.forward import Forward
from jaxsync._parallel.rewriting import Trace


def specialize(
    forward: Forward, batch: Batch, trace: Callable[[Forward], Trace]
) -> tuple[Trace, dict[int, Fixed]]:
    """The trace, and the leaves of the batch that it serves only these values of.

    Text is first tried as unread and numbers as traced, so that new values cost nothing. What the
    function turns out to need as a Python value is fixed. If that value differs between devices
    and the program differs with it, `pmap` cannot run it, and this raises.
    """
    specs = dict(enumerate(batch.signature.specs))
    opaque = {i: spec for i, spec in specs.items() if isinstance(spec, Opaque)}
    numbers = {i for i, spec in specs.items() if isinstance(spec, DeviceArray) and spec.is_number}
    read: set[int] = set()

    def attempt(
        fixed: Collection[int], device: int = 0, moved: Collection[int] = ()
    ) -> Trace | Exception:
        others: dict[int, object] = {i: Watched(batch.values[i][0], i, read) for i in opaque}
        others.update((i, batch.values[i][device if i in moved else 0]) for i in fixed)
        try:
            return trace(dataclasses.replace(forward, others=others))
        except Exception as error:
            return error

    # No stand-in notices `is None` or `hasattr`.
    fixed = {i for i, spec in opaque.items() if {type(None), type(MISSING)} & set(spec.types)}
    result = attempt(fixed)
    while not read <= fixed:
        fixed |= read
        result = attempt(fixed)

    flexible = {*opaque, *numbers}
    if isinstance(result, Exception) and flexible != fixed:
        result = attempt(flexible)
        if isinstance(result, Trace):
            for group in _by_name(flexible - fixed, batch):
                if isinstance(attempt(flexible - group), Exception):
                    fixed |= group
            fixed |= read
            result = attempt(fixed)
    if isinstance(result, Exception):
        raise result

    varying = (
        i for i in fixed if any(Fixed(v) != Fixed(batch.values[i][0]) for v in batch.values[i])
    )
    for group in _by_name(varying, batch):
        values = batch.values[min(group)]
        for device in range(1, len(values)):
            if _summary(attempt(fixed, device, group)) != _summary(result):
                raise ValueError(
                    f"`{batch.signature.paths[min(group)]}` is {values[0]!r} on device 0 of this "
                    f"call and {values[device]!r} on device {device}, and the program depends on "
                    "which. One program runs on all devices, so only arrays and numbers may "
                    "differ, and only in arithmetic: use `where` in place of `if`."
                )
    return result, {i: Fixed(batch.values[i]) for i in fixed}


def _summary(trace: Trace | Exception) -> Hashable:
    return None if isinstance(trace, Exception) else trace.summary()


def _by_name(leaves: Iterable[int], batch: Batch) -> list[set[int]]:
    """A hook sets one attribute on many layers, and each attempt costs a trace."""
    groups = defaultdict(set)
    for index in sorted(leaves):
        groups[batch.signature.paths[index].rpartition(".")[2]].add(index)
    return list(groups.values())
