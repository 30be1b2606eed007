"""Passes small messages between hosts through JAX's coordination service.

A collective would queue behind the steps that are under way, and so wait for the devices.
"""

import functools
import pickle
import time
from typing import NamedTuple

import jax

from jaxsync._hosts.interrupts import signals_held

#: Python handles signals only between two waits.
_WAIT_MILLISECONDS = 1000
#: Marks an exception of which all hosts know, with the series that began after it.
_ENDS_SERIES = "_jaxsync_series"


class _Failure(NamedTuple):
    """What a host sends in place of the message that the others expect."""

    description: str


class Exchange:
    """Goes in rounds, in each of which every host sends one message and reads them all.

    A failure may leave the hosts a round apart, so after one they all begin a new series of rounds.
    """

    def __init__(self) -> None:
        # JAX has no public name for the client that `jax.distributed.initialize` makes.
        import orbax.checkpoint as ocp

        self._client = ocp.multihost.get_jax_distributed_client()
        self._host, self._hosts = jax.process_index(), jax.process_count()
        self._series = self._round = 0

    def gather(self, message: object, patience: float | None) -> list[object]:
        """Every host's message. Raises `TimeoutError` after `patience` seconds."""
        messages = self._receive(self._send(message), patience)
        for host, received in enumerate(messages):
            if isinstance(received, _Failure):
                error = RuntimeError(
                    f"Process {host} failed {received.description}. Its own traceback gives the "
                    "cause."
                )
                self._begin_series(error)
                raise error
        return messages

    def announce(self, error: BaseException, doing: str) -> None:
        """Makes the next `gather` of the other hosts raise, unless they know of this failure."""
        cause: BaseException | None = error
        while cause is not None and self._round == 0:
            if getattr(cause, _ENDS_SERIES, None) == self._series:
                return
            cause = cause.__context__
        with signals_held():
            self._send(_Failure(f"{doing} ({type(error).__name__}: {error})"))
            self._begin_series(error)

    def _begin_series(self, error: BaseException) -> None:
        self._series, self._round = self._series + 1, 0
        setattr(error, _ENDS_SERIES, self._series)

    def _send(self, message: object) -> int:
        """Returns the round's number."""
        with signals_held():
            key = f"{self._directory(self._round)}/{self._host}"
            self._client.key_value_set_bytes(key, pickle.dumps(message))
            self._round += 1
        return self._round - 1

    def _receive(self, number: int, patience: float | None) -> list[object]:
        directory, start = self._directory(number), time.monotonic()
        keys = [f"{directory}/{host}" for host in range(self._hosts)]
        while True:
            found = dict(self._client.key_value_dir_get_bytes(directory))
            if not (missing := [key for key in keys if key not in found]):
                break
            if patience is not None and time.monotonic() - start > patience:
                raise TimeoutError(f"Process {keys.index(missing[0])} does not answer.")
            self._wait_for(missing[-1])
        if number and self._host == 0:  # every host has left the round before, to send in this one
            self._client.key_value_delete(self._directory(number - 1))
        return [pickle.loads(found[key]) for key in keys]

    def _directory(self, number: int) -> str:
        return f"jaxsync/{self._series}/{number}"

    def _wait_for(self, key: str) -> None:
        try:
            self._client.blocking_key_value_get_bytes(key, _WAIT_MILLISECONDS)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise


@functools.cache
def exchange() -> Exchange:
    """All trainers of a process share one, as they do the order of their calls."""
    return Exchange()
