"""The one cache that forgets."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class LRU(OrderedDict[Key, Value]):
    """A dict of at most `limit` entries, which drops the one that was used longest ago.

    `get` and assignment count as a use. Iteration goes from the oldest entry to the newest.

    Examples:
        >>> cache = LRU(2)
        >>> cache["a"], cache["b"] = 1, 2
        >>> cache.get("a")
        1
        >>> cache["c"] = 3
        >>> list(cache)
        ['a', 'c']
    """

    #: No `Snapshot` looks inside, since what a cache holds changes no result.
    watched_attributes = ()

    def __init__(self, limit: int = 64, on_evict: Callable[[], object] | None = None) -> None:
        self._limit, self._on_evict = limit, on_evict

    def get(self, key: Key, default: Any = None) -> Any:
        if (value := super().get(key, default)) is not default:
            self.move_to_end(key)
        return value

    def __setitem__(self, key: Key, value: Value) -> None:
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > self._limit:
            self.popitem(last=False)
            if self._on_evict:
                self._on_evict()
