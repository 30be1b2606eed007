"""Decides which of a batch's Python values a trace is made for, and which it serves any of.

A batch may hold file names, or a number such as `Shared(0.3)`, that are new at each step. The
function runs with the real values first, which is always right. If it turns out that it need not
run at each step anyway, it is tried again with stand-ins for text and with tracers for numbers.
That trace then serves all values, but for those that the function reads as Python values.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable

from jaxsync._batch import Batch, DeviceArray, Opaque
from jaxsync._core import Fixed, StandIn
from jaxsync._parallel.trace import Forward, Trace, plan_of, without_kept_calls
from jaxsync._partition import fingerprint
from jaxsync._watch import MISSING, Watch

Tracer = Callable[[Forward, Watch], Trace]


def specialize(
    forward: Forward, batch: Batch, trace: Tracer, was_read: Collection[int], spans_hosts: bool
) -> tuple[Trace, dict[int, Fixed]]:
    """The trace, and the leaves of the batch that it serves only these values of.

    Of all the runs that this makes, one takes effect. `was_read` are the leaves that an earlier
    trace needed. Raises if the program depends on a value that differs between devices.
    """
    specs = dict(enumerate(batch.signature.specs))
    opaque = {i: spec for i, spec in specs.items() if isinstance(spec, Opaque)}
    numbers = {i for i, spec in specs.items() if isinstance(spec, DeviceArray) and spec.is_number}
    flexible, read = {*opaque, *numbers}, set[int]()
    varying = {i for i in flexible if len(set(map(Fixed, batch.values[i]))) > 1}

    partial = {i for i, spec in opaque.items() if spec.has_rows and spans_hosts}

    def given(fixed: Collection[int], device: int = 0, moved: Collection[int] = ()) -> Forward:
        others: dict[int, object] = {i: StandIn(batch.values[i][0], i, read) for i in opaque}
        others.update((i, batch.values[i][device if i in moved else 0]) for i in fixed)
        return forward._replace(others=others)

    def attempt(*choice: Collection[int] | int) -> Trace | Exception:
        try:
            return trace(given(*choice), watch := Watch({}))  # type: ignore[arg-type]
        except Exception as error:
            return error
        finally:
            watch.undo()

    if not varying:
        try:
            real = trace(given(flexible - partial), watch := Watch({}))
        except Exception:
            _refuse_reading(read & partial, batch, watch)
            # It may take a shared number for an array, as in `number.astype(...)`.
            if not numbers or watch.has_iterator:
                raise
        else:
            _refuse_reading(read & partial, batch, watch)
            if watch.gap or watch.written:
                return real, {}
            if flexible <= set(was_read):
                return real, {i: Fixed(batch.values[i]) for i in flexible}

    # No stand-in notices `is None` or `hasattr`.
    fixed = {i for i, spec in opaque.items() if {type(None), type(MISSING)} & set(spec.types)}
    result = attempt(fixed)
    while not read <= fixed:
        fixed |= read
        result = attempt(fixed)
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

    for group in _by_name(fixed & varying, batch):
        values = batch.values[min(group)]
        for device in range(1, len(values)):
            if summary(attempt(fixed, device, group)) != summary(result):
                raise ValueError(
                    f"`{batch.signature.paths[min(group)]}` is {values[0]!r} on device 0 of this "
                    f"call and {values[device]!r} on device {device}, and the program depends on "
                    "which. One program runs on all devices, so only arrays and numbers may "
                    "differ, and only in arithmetic: use `where` in place of `if`."
                )
    if result.watch.written:
        result = trace(given(fixed), Watch({}))
    return result, {i: Fixed(batch.values[i]) for i in fixed}


def _refuse_reading(text: Collection[int], batch: Batch, watch: Watch) -> None:
    if text:
        watch.undo()
        raise ValueError(
            f"The function reads `{batch.signature.paths[min(text)]}`, of which each host has only "
            "its own entries, so the hosts would run different programs. Turn the strings into an "
            "array in the loader."
        )


def summary(trace: Trace | Exception) -> Hashable:
    """Equal for traces of the same program."""
    if isinstance(trace, Exception):
        return None
    return fingerprint(plan_of(without_kept_calls(trace))), trace.form, trace.assigned


def _by_name(leaves: Iterable[int], batch: Batch) -> list[set[int]]:
    """A hook sets one attribute on many layers, and each attempt costs a trace."""
    groups = defaultdict(set)
    for index in sorted(leaves):
        groups[batch.signature.paths[index].rpartition(".")[2]].add(index)
    return list(groups.values())
