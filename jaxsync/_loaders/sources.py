"""What counts as a loader, how it is told the epoch, and how it is asked for its state."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from jaxsync._changes import Stored, decode, encode

#: Where loaders, samplers and datasets usually keep the ones that they wrap.
_INNER = ("batch_sampler", "sampler", "dataset", "datasets")


def require_loader(loader: object, name: str, passes: int = 1) -> None:
    if isinstance(loader, Mapping) or hasattr(loader, "shape") or not _is_iterable(loader):
        raise TypeError(
            f"`{name}` must be an iterable of batches, but is a {type(loader).__name__}. "
            "For a single batch, pass `[batch]`."
        )
    if passes > 1 and isinstance(loader, Iterator):
        raise ValueError(
            f"`{name}` is an iterator, which one pass uses up, and {passes} are needed. "
            "Pass a DataLoader, a list, or another object that can be iterated again."
        )


def length_of(loader: object) -> int | None:
    try:
        # Grain gives that length to a dataset that repeats for ever.
        return len(loader) if isinstance(loader, Sized) and len(loader) < sys.maxsize else None
    except TypeError:  # a DataLoader has `__len__` even when its dataset has none
        return None


def is_dataloader(value: object) -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(value, data.DataLoader)


def epoch_listeners(*sources: object) -> list[object]:
    """The sources, and their samplers and datasets, that have a `set_epoch` method.

    Inner ones come first, so that a wrapper which passes on an epoch of its own has the last word.
    """
    seen: set[int] = set()
    found = []

    def visit(source: object) -> None:
        if source is None or id(source) in seen:
            return
        seen.add(id(source))
        for name in _INNER:
            inner = getattr(source, "__dict__", {}).get(name)
            for part in inner if name == "datasets" and isinstance(inner, list) else [inner]:
                visit(part)
        if callable(getattr(source, "set_epoch", None)):
            found.append(source)

    for source in sources:
        visit(source)
    return found


def _is_iterable(value: object) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def own_state(loader: Any, iterator: Any) -> Stored | None:
    """What torchdata's `state_dict` or Grain's `get_state` says, if that is plain data."""
    with contextlib.suppress(TypeError, NotImplementedError):
        if hasattr(iterator, "get_state") and hasattr(iterator, "set_state"):
            return ["iterator", encode(iterator.get_state())]
        if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
            return ["loader", encode(loader.state_dict())]
    return None


def reopened(loader: Any, state: Stored) -> Iterator[object]:
    """An iterator that goes on from `own_state`."""
    owner, stored = state
    if owner == "loader":
        loader.load_state_dict(decode(stored))
    iterator = iter(loader)
    if owner == "iterator":
        iterator.set_state(decode(stored))
    return iterator
