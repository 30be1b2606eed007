"""What a `Watch` must know about torch code in particular."""

import functools
import gc
import sys
import traceback
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from jaxsync.extend import Place, Watch
from torch_bridge._base import CaptureError, leaves_in
from torch_bridge._graph import Traced
from torch_bridge._record import Recorder

_LruCache: Any = type(functools.cache(int))
_SEEDING = {"manual_seed", "manual_seed_all", "seed", "set_rng_state", "fork_rng"}
_RANDOM_MODULES = "torch.random", "torch.cuda.random"


class TorchWatch(Watch):
    """Watches all that a run shares with the rest of the program.

    Args:
        own: The objects that were made for this run, and are thrown away after it.
        is_leaf: A method, which is shown each object before the code can read it.
    """

    def __init__(
        self, recorder: Recorder, own: Iterable[object], is_leaf: Callable[[Any], bool]
    ) -> None:
        # Weakly, since a watch lives as long as its graph, and must not keep a batch or weights.
        self.recorder, method = weakref.proxy(recorder), weakref.WeakMethod(is_leaf)
        caches = self._caches = list[Any]()

        def note(value: object) -> bool:
            if type(value) is _LruCache:
                caches.append(value)
            return (found := method()) is not None and found(value)

        super().__init__({}, is_leaf=note, ignored=own)
        recorder.watches.add(self)

    def on_gap(self, reason: str) -> None:
        """A notice that is given only once is no reason to run the code at every call."""
        callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        if not (reason.startswith("it calls") and any(map(_gives_notice_once, callers))):
            super().on_gap(reason)

    def on_call(self, frame: types.FrameType) -> None:
        name = frame.f_code.co_name
        if name in _SEEDING and frame.f_globals.get("__name__") in _RANDOM_MODULES:
            reason = (
                f"It calls `torch.{name}`. A graph's random numbers are drawn when it runs, so "
                "seed before the call, or draw from a `torch.Generator`."
            )
            self.recorder.refuse(CaptureError(reason))

    def writes(self) -> list[Place]:
        """What the code has changed. Filling an `lru_cache` does not count."""
        return [place for place in self.changes() if type(place.holder) is not _LruCache]

    def clear_caches(self) -> None:
        """A function under `functools.lru_cache` may have kept a tensor without values."""
        for cache in self._caches:
            held = [x for x in gc.get_referents(cache) if x is not vars(cache)]
            if any(isinstance(leaf, Traced) for leaf in leaves_in(held)):
                cache.cache_clear()


def _gives_notice_once(frame: types.FrameType) -> bool:
    name, home = frame.f_code.co_name, frame.f_globals.get("__name__")
    return name in ("warning_once", "info_once") or home in ("warnings", "_py_warnings")
