"""Notices SIGTERM, so that `fit` can save between two steps."""

import enum
import functools
import itertools
import os
import signal
import time
from types import FrameType
from typing import Self

import jax
from jax.experimental.multihost_utils import reached_preemption_sync_point

from jaxsync._hosts.hosts import Hosts
from jaxsync._hosts.interrupts import Handler, is_main_thread

#: What a shell reports for a process that SIGTERM ended.
EXIT_STATUS = 128 + signal.SIGTERM

#: JAX's service looks for the signal once a second.
_SERVICE_DELAY_SECONDS = 2.0
_PATIENCE_SECONDS = 20.0

#: The service agrees on one of these numbers. They never go back, as a trainer's steps may.
_polls = itertools.count()


class Notice(enum.IntEnum):
    NONE = 0
    SAVE = 1  # the user's handler decides whether the process ends
    SAVE_AND_END = 2


class Preemption:
    """Inside this block SIGTERM only leaves a notice, after the user's handler, if any, has run.

    A run that cannot be saved is left to Python's handlers. But JAX's service on several hosts
    takes the signal in any case, so it is always asked.
    """

    def __init__(self, can_save: bool) -> None:
        self._can_save, self._process = can_save, os.getpid()
        self._asks_service = _has_service()
        self._previous: Handler | int | None = None
        self.notice = Notice.NONE

    def __enter__(self) -> Self:
        current = signal.getsignal(signal.SIGTERM)
        # Python does not see the handler of JAX's service, and could not put it back.
        is_unhandled = current == signal.SIG_DFL and not self._asks_service
        if self._can_save and is_main_thread() and (callable(current) or is_unhandled):
            self._previous = current
            signal.signal(signal.SIGTERM, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        if self._previous is not None and signal.getsignal(signal.SIGTERM) == self._on_signal:
            signal.signal(signal.SIGTERM, self._previous)

    def poll(self) -> Notice:
        """This host's notice. All hosts must call it equally often."""
        if self._asks_service and reached_preemption_sync_point(next(_polls)):
            # It may be another host that got the signal, so this one's handler has no say.
            self.notice = Notice.SAVE_AND_END
        return self.notice

    def after_failure(self, hosts: Hosts, state: object) -> Notice:
        """The notice that came with an exception, if all hosts answer, and are in the same `state`.

        The user's handler may have raised it. And a scheduler signals a DataLoader's workers too,
        whose death is noticed first.
        """
        if not self._can_save:
            return Notice.NONE
        end = time.monotonic() + _SERVICE_DELAY_SECONDS * self._asks_service
        while True:
            try:
                answers = hosts.gather(
                    (self.poll(), time.monotonic() >= end, state), _PATIENCE_SECONDS
                )
            except (TimeoutError, RuntimeError):
                return Notice.NONE
            notices, have_waited, states = zip(*answers, strict=True)
            if len(set(states)) > 1:
                return Notice.NONE
            if any(notices) or all(have_waited):
                return max(notices)
            time.sleep(0.05)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if callable(self._previous):
            self.notice = max(self.notice, Notice.SAVE)
            self._previous(number, frame)
        elif os.getpid() == self._process:
            self.notice = Notice.SAVE_AND_END
        else:  # a forked child, such as a pool's worker, which its parent is ending
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


def expect_preemption() -> None:
    """JAX's service drops a signal that arrives before it was first asked, so ask it early."""
    if _has_service():
        _ask_once()


@functools.cache
def _ask_once() -> None:
    reached_preemption_sync_point(next(_polls))


def _has_service() -> bool:
    return jax.distributed.is_initialized() and jax.config.values["jax_enable_preemption_service"]
