"""Passes losses, metrics and learning rates to a writer, such as TensorBoard's."""

from collections import deque
from collections.abc import Mapping
from typing import Protocol

import jax

from jaxsync._fit.history import Figure, scalars_in
from jaxsync._optimizers import Rate
from jaxsync._step import LAG, StepResult


class Writer(Protocol):
    def add_scalar(self, name: str, value: float, step: int, /) -> object: ...


def require_writer(writer: object) -> None:
    if writer is not None and not callable(getattr(writer, "add_scalar", None)):
        raise TypeError(
            "`writer` must have a method `add_scalar(name, value, step)`, as TensorBoard's "
            f"`SummaryWriter` does, but is a {type(writer).__name__}."
        )


class ScalarLog:
    """Writes each step's figures a few steps late, when the devices have finished them."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._waiting: deque[tuple[StepResult, Mapping[str, Rate]]] = deque()

    def add_step(self, result: StepResult, rates: Mapping[str, Rate]) -> None:
        self._waiting.append((result, rates))
        self._write_steps(leaving=LAG)

    def add_epoch(self, figures: Mapping[str, Figure], averaged: set[str], step: int) -> None:
        """The `averaged` figures were also written for each step, so they get another name."""
        self._write_steps()
        self._write({f"epoch_{n}" if n in averaged else n: x for n, x in figures.items()}, step)
        self.flush()

    def flush(self) -> None:
        self._write_steps()
        if flush := getattr(self._writer, "flush", None):
            flush()

    def _write_steps(self, leaving: int = 0) -> None:
        while len(self._waiting) > leaving:
            result, rates = self._waiting.popleft()
            self._write({"loss": result.loss, **result.metrics, **rates}, result.step)

    def _write(self, figures: Mapping[str, Figure | jax.Array], step: int) -> None:
        for name, value in scalars_in(figures).items():
            self._writer.add_scalar(name, value, step)
