"""Tells the user what a long wait is for."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar

from tqdm import tqdm

PATIENCE_SECONDS = 3.0

_log = logging.getLogger("jaxsync.compile")
_timer: ContextVar[threading.Timer | None] = ContextVar("timer", default=None)


@contextlib.contextmanager
def compiling(what: str, why: str) -> Iterator[list[float]]:
    """Logs "Compiling `what`, since `why`" if the block goes on for more than a few seconds.

    Inside another such block it logs nothing. The list gains the block's seconds when it ends.

    Examples:
        >>> with compiling("the model", "this is its first call") as seconds:
        ...     pass
        >>> len(seconds)
        1
    """
    start, seconds, said = time.perf_counter(), list[float](), threading.Event()

    def announce() -> None:
        said.set()
        _say("Compiling %s, since %s.", what, why)

    timer = threading.Timer(PATIENCE_SECONDS, announce)
    if _timer.get() is None and os.environ.get("JAXSYNC_QUIET_COMPILE", "0") in ("0", ""):
        timer.start()
    token = _timer.set(_timer.get() or timer)
    try:
        yield seconds
    finally:
        timer.cancel()
        _timer.reset(token)
        seconds.append(time.perf_counter() - start)
    if said.is_set():
        _say("Compiled %s in %.0f s.", what, seconds[0])


def note_cache_hit() -> None:
    if timer := _timer.get():
        timer.cancel()


def _say(*message: object) -> None:
    """As a warning, which Python shows without any setup. A progress bar makes room for it."""
    with tqdm.external_write_mode():
        _log.warning(*message)
