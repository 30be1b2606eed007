"""One progress bar for a whole `fit`. In a log file it is one line for each epoch."""

import sys
from collections.abc import Mapping
from typing import Self

from tqdm import tqdm

from jaxsync._fit.history import Figure, scalars_in


class ProgressBar:
    def __init__(self, steps: int | None, done: int, visible: bool) -> None:
        self._visible = visible
        # Jupyter redraws a line after a carriage return, as a terminal does: no widgets needed.
        self._stream = sys.stdout if "ipykernel" in sys.modules else sys.stderr
        self._redraws = "ipykernel" in sys.modules or self._stream.isatty()
        self._bar = tqdm(
            total=steps,
            initial=done,
            unit="step",
            file=self._stream,
            disable=not (visible and self._redraws),
            mininterval=0.5,
            dynamic_ncols=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def step(self, label: str, figures: Mapping[str, Figure]) -> None:
        self._describe(label, figures)
        self._bar.update()

    def end_epoch(self, label: str, figures: Mapping[str, Figure]) -> None:
        self._describe(label, figures)
        if self._visible and not self._redraws:
            print(f"{label}: {_listed(figures)}", file=self._stream, flush=True)

    def _describe(self, label: str, figures: Mapping[str, Figure]) -> None:
        if not self._bar.disable:
            self._bar.set_description(label, refresh=False)
            self._bar.set_postfix_str(_listed(figures), refresh=False)


def _listed(figures: Mapping[str, Figure]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in scalars_in(figures).items())
