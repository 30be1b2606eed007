"""Replaces attributes of torch for the length of a capture."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

#: Patches are global, so one thread applies them at a time.
recording_lock = threading.RLock()


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    was_own, before = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_own:
            setattr(owner, name, before)
        else:
            delattr(owner, name)


def wrapped(
    owner: object, name: str, wrapper: Callable[..., object]
) -> contextlib.AbstractContextManager[None]:
    """In this thread, `owner.name(...)` becomes `wrapper(original, ...)`."""
    original, thread = getattr(owner, name), threading.get_ident()

    @functools.wraps(original)
    def choose(*args: object, **kwargs: object) -> object:
        if threading.get_ident() == thread:
            return wrapper(original, *args, **kwargs)
        return original(*args, **kwargs)

    return replaced(owner, name, choose)
