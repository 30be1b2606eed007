"""What becomes of the things that a converted model's Python does, beside calling operators.

| The code | What happens |
|---|---|
| Assigns a plain value to a module | It is assigned to the converted module too |
| Counts, draws or logs, anywhere else | That has happened. The next call runs the code again. |
| Keeps a tensor in the model, the same each time | It is a cache, and is dropped |
| Keeps a tensor that is made of the input | An error, once anyone wants its values |

A cache is dropped with the values that describe it. Take

    if self.length != len(x):
        self.length, self.table = len(x), self.weight[: len(x)].cos()
    self.calls += 1

The table has no values. If `length` were kept without it, the next call would not make it again.
A second run tells `length` from `calls`: only state changes again.
"""

import io
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from jaxsync.extend import MISSING, Place, Structure, is_watched
from torch_bridge._base import CaptureError, leaves_in
from torch_bridge._capture import Change, Report, traced_in
from torch_bridge._graph import Range, Source, Traced, Value, evaluate
from torch_bridge._record import KEPT
from torch_bridge._state import MODULE_INTERNALS, Boxed, Copier, fingerprint

_HOOK_TABLES = {name for name in MODULE_INTERNALS if "_hooks" in name}


class Run(NamedTuple):
    report: Report
    #: The result and the edits of the arguments: their leaves, with a `Value` for each array.
    leaves: list[object]
    structure: Structure
    #: The weights' new values, by position.
    updates: dict[int, Value]
    ranges: dict[Range, None]

    def values(self) -> list[Value]:
        return [*(x for x in self.leaves if isinstance(x, Value)), *self.updates.values()]


def settle(run: Run, run_again: Callable[[], Run], title: str, has_arrays: bool) -> list[Change]:
    """The assignments to repeat on the converted model. Raises for what would be lost.

    The code runs a second time if it has kept a tensor, or if a `jit` would never run it again.
    What changes in both runs is state. What changes only in the first belongs to a cache.
    """
    changes, watch = run.report.changes, run.report.watch
    _release_tensors(run.report.writes)
    writes = watch.writes()
    caches = {change.path: _with_values(change.value) for change in changes if _is_cache(change)}
    stored = {
        p.path: fingerprint(p.read()) for p in writes if _is_models(p) and traced_in(p.read())
    }
    has_effects = has_arrays and bool(changes or writes or watch.gap)
    runs_once = has_effects and not is_watched() and is_under_jit()
    if not (caches or stored or runs_once):
        return [_as_plain(change, change.value) for change in changes]

    second = run_again()
    state = {change.path for change in second.report.changes} | {
        p.path for p in second.report.writes if stored.get(p.path) != fingerprint(p.read())
    }
    second.report.watch.undo()
    second.report.watch.accept()
    outside = [p for p in second.report.writes if not (_is_models(p) or p.path.startswith("args"))]
    for path in state:
        if path in stored or caches.get(path) is MISSING:
            raise _lost(path, "`{}` changes on every call, and holds a tensor or a layer")

    # A cache's flags are in its own module. Those of a hook or a shared dict may be in any.
    nodes = {change.node for change in changes if change.path in caches}
    is_anywhere = stored or any(change.name in _HOOK_TABLES for change in changes)
    dropped = [
        change
        for change in changes
        if (is_anywhere or change.node in nodes)
        and change.path not in state
        and change.name != "training"
    ]
    undone = [place for place in writes if (caches or stored) and place.path not in state]
    _take_back(undone)

    is_alike = (run.values(), list(run.updates)) == (second.values(), list(second.updates))
    if runs_once:
        own = [p.path for p in writes if p.key is None or (_is_models(p) and p.path in state)]
        own = [*(change.path for change in changes if change.path in state), *own]
        _refuse_under_jit(title, own or _read_back(outside, second, run_again), is_alike)
    is_explained = (state or watch.gap) and list(run.updates) == list(second.updates)
    has_dropped_flags = len(dropped) + len(undone) > len(caches) + len(stored)
    if not is_alike and (watch.has_iterator or (has_dropped_flags and not is_explained)):
        raise CaptureError(
            f"`{title}` keeps a tensor between calls, and computes something else on its second "
            "call than on its first. Keep that tensor in a buffer. If the first call only "
            "initializes the module, make that call before `convert`."
        )
    gone = {change.path for change in dropped}
    return [_as_plain(c, caches.get(c.path, c.value)) for c in changes if c.path not in gone]


def is_under_jit() -> bool:
    return isinstance(jax.lax.full((), 0) + 0, jax.core.Tracer)


def _refuse_under_jit(title: str, state: list[str], is_alike: bool) -> None:
    if state or not is_alike:
        what = f"changes `{state[0]}` on every call" if state else "depends on Python state"
        raise CaptureError(
            f"`{title}` {what}, but under a `jit` of your own, or a `scan` or `remat`, its Python "
            "code runs only once. Call it outside those: `jaxsync.Trainer` and `DataParallel` "
            "compile it. Or keep state in buffers, and keep torch's random numbers in tensors."
        )


class _WriteOnly:
    """Takes the place of a counter, a log or an iterator. Whatever asks for its value raises."""

    def __add__(self, other: object) -> "_WriteOnly":
        return self

    def append(self, value: object) -> None:
        pass

    __radd__, __sub__, extend = __add__, __add__, append
    __eq__ = __bool__ = None  # type: ignore[assignment]


def _read_back(writes: list[Place], run: Run, run_again: Callable[[], Run]) -> list[str]:
    """The paths of the counters, logs and iterators, if the code does more than add to them.

    With `if state["calls"] > 100`, two runs agree, and the hundredth would not.
    """
    watch = run.report.watch
    logs = [p.holder for p in writes if type(p.holder) is list and p.value is MISSING]
    places = [p for p in writes if isinstance(p.value, int | float | torch.Tensor | np.number)]
    for place in watch.places() if logs or watch.has_iterator else ():
        is_iterator = isinstance(place.value, Iterator) and not isinstance(place.value, io.IOBase)
        places += [place] * (is_iterator or any(place.value is log for log in logs))
    places = [p for p in places if p.can_be_assigned and not traced_in(p.value)]
    try:
        for place in places:
            place.assign(_WriteOnly())
        if places:
            run_again().report.watch.undo()
    except Exception:  # the same code has just run twice with the real values
        return [place.path for place in places]
    finally:
        _take_back(places)
    return []


def _release_tensors(writes: list[Place]) -> None:
    """Takes the tensors without values out of the places that are not the model's."""
    for place in (place for place in writes if traced_in(place.read())):
        value = place.read()
        if place.path.startswith("args"):  # the replay writes its arrays there
            _take_back([other for other in writes if other.path.startswith("args")])
        elif _is_models(place):
            _require_constant(place.path, value)
        elif (real := _with_values(value)) is not MISSING and place.can_be_assigned:
            place.assign(place.value if fingerprint(real) == fingerprint(place.value) else real)
        elif isinstance(value, Traced):
            place.assign(KEPT)


def _is_cache(change: Change) -> bool:
    """True for a cache, False for a plain value. Any other change of a module raises."""
    module, name = change.module, change.name
    if name in module._modules or change.value is MISSING or name == "__class__":
        raise CaptureError(
            f"The call replaces the submodule `{change.path}`, or deletes it. "
            "Do that before `convert`, or assign a torch module to the converted one."
        )
    saved = {*module._parameters, *module._buffers} - module._non_persistent_buffers_set
    if name in saved and change.value is not None and change.value is not change.old:
        raise CaptureError(
            f"The call creates or resizes `{change.path}`. "
            "Weights keep their shapes, so make that call before `convert`."
        )
    _require_constant(change.path, change.value)
    return name in _HOOK_TABLES or bool(traced_in(change.value)) or _holds_layer(change.value)


def _is_models(place: Place) -> bool:
    """Whether it lies in an attribute of the model, and not in the closure of a hook."""
    return place.path.startswith("self.") and ".<" not in place.path


def _holds_layer(value: object) -> bool:
    owners = (x.__self__ if isinstance(x, types.MethodType) else x for x in leaves_in(value))
    return any(isinstance(owner, torch.nn.Module) for owner in owners)


def _with_values(value: object) -> Any:
    """A copy with real tensors. `MISSING` if any of them is no constant."""
    if _holds_layer(value) or any(x.cell.read().sources for x in traced_in(value)):
        return MISSING
    return Copier(_evaluated)(value)


def _evaluated(x: Any) -> Any:
    return evaluate(x.cell.read()).to(x.device) if isinstance(x, Traced) else x  # type: ignore[union-attr]


def _as_plain(change: Change, value: object) -> Change:
    """An array must stay a Python value, or the converted module would take it for a weight."""
    is_array = isinstance(value, np.ndarray | torch.Tensor)
    return change._replace(value=Boxed(value) if is_array else value)


def _require_constant(path: str, value: object) -> None:
    if any(x.cell.read().sources & (Source.ARGUMENT | Source.RANDOM) for x in traced_in(value)):
        raise _lost(path, "The call stores a tensor in `{}`, where it would be lost")


def _take_back(places: list[Place]) -> None:
    for place in reversed(places):  # the end of a list first
        if place.can_be_assigned:
            place.assign(place.value)


def _lost(path: str, problem: str) -> CaptureError:
    path = path.removeprefix("self.")
    name = path.partition("[")[0].rpartition(".")[2]
    return CaptureError(
        f"{problem.format(path)}. Return it, or keep it in a buffer of a fixed shape. If no one "
        f"reads it afterwards, convert with `scratch=[{name!r}]`."
    )
