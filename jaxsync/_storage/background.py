"""Runs the work on checkpoints in the background, one job after the other.

Signals reach only the main thread, so they never cut a job short.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

_last: Future[None] | None = None
_lock = threading.RLock()


def start_job(work: Callable[[], None]) -> Future[None] | None:
    """The caller must ask for the job's result. None if it is done already."""
    global _last
    if is_exiting():  # then Python refuses to start a thread, and has waited for all others
        work()
        return None

    def run(before: Future[None] | None) -> None:
        if before:
            before.exception()
        work()

    # A pool that lasted would have no thread in a forked child.
    with _lock:
        _last = ThreadPoolExecutor(1, "jaxsync checkpoint").submit(run, _last)
        return _last


def wait_for_jobs() -> None:
    if _last:
        _last.exception()


def is_exiting() -> bool:
    """True in the functions of `atexit`."""
    return not threading.main_thread().is_alive()
