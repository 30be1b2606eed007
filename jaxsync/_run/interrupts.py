"""Defers Ctrl-C while the old training state is donated and the new one is not yet stored."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax


@contextlib.contextmanager
def interruptible_until_donated(array: jax.Array) -> Iterator[None]:
    """Ctrl-C acts at once until `array` is donated, and from then on when the block ends."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[Any] = []

    def on_interrupt(*details: Any) -> None:
        if array.is_deleted():
            held[:] = details
        else:
            handler(*details)

    signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held)
