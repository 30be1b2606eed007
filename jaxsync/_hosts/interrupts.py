"""Holds back signals while the training state is half changed.

A handler runs between any two lines of the main thread. It may raise, as Ctrl-C and `sys.exit` do,
or it may save the trainer.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import TypeAlias

import jax

Handler: TypeAlias = Callable[[int, FrameType | None], object]

# Those that schedulers, terminals and timers send. A DataLoader raises from SIGCHLD.
_NAMES = "SIGINT SIGTERM SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGALRM SIGXCPU SIGCHLD SIGBREAK"
_SIGNALS = [getattr(signal, name) for name in _NAMES.split() if hasattr(signal, name)]


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def signals_held(when: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """A signal that arrives while `when()` is true is handled at the end of the block."""
    handlers: dict[int, Handler] = {}
    held: dict[int, FrameType | None] = {}
    is_open = True

    def on_signal(number: int, frame: FrameType | None) -> None:
        if is_open and when():
            held[number] = frame
        else:
            handlers[number](number, frame)

    try:
        for number in _SIGNALS if is_main_thread() else ():
            if callable(handler := signal.getsignal(number)):
                handlers[number] = handler
                signal.signal(number, on_signal)
        yield
    finally:
        is_open = False
        with contextlib.ExitStack() as calls:  # which makes each of them, even if one raises
            for number, frame in reversed(held.items()):
                calls.callback(handlers[number], number, frame)
            for number, handler in handlers.items():
                if signal.getsignal(number) is on_signal:
                    signal.signal(number, handler)


def interruptible_until_donated(array: jax.Array) -> AbstractContextManager[None]:
    """Signals act at once until `array` is donated, and from then on when the block ends."""
    return signals_held(array.is_deleted)
