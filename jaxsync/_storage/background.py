"""Runs the work on checkpoints in the background, one job after the other.

Signals reach only the main thread, so they never cut a job short.
"""

import threading
from collections.abc import Callable


class Job:
    def __init__(self, work: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self.is_done = threading.Event()
        self.error: BaseException | None = None

    def run(self, after: "Job | None") -> None:
        try:
            if after:
                after.is_done.wait()
            if self._work:
                self._work()
        except BaseException as error:
            self.error = error
        finally:
            self._work = None  # which holds a copy of the weights
            self.is_done.set()


_last: Job | None = None
_lock = threading.RLock()


def start_job(work: Callable[[], None]) -> Job:
    """The caller must look at the job's `error` once it is done."""
    global _last
    job = Job(work)
    if is_exiting():  # then Python may refuse to start a thread
        job.run(_last)
        return job
    with _lock:
        threading.Thread(target=job.run, args=(_last,), name="jaxsync checkpoint").start()
        _last = job
    return job


def wait_for_jobs() -> None:
    if _last:
        _last.is_done.wait()


def is_exiting() -> bool:
    """True in the functions of `atexit`."""
    return not threading.main_thread().is_alive()
