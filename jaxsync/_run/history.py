"""What `fit` returns."""

from collections.abc import Mapping
from typing import Any


class History(dict[str, list[float]]):
    """One float per epoch for `"loss"`, each metric, and their `"val_"` counterparts.

    It is a dict, so `pandas.DataFrame(history)` has a row for each epoch.
    """

    @property
    def epochs(self) -> int:
        return max(map(len, self.values()), default=0)

    def append(self, figures: Mapping[str, float]) -> None:
        """Adds an epoch. A figure that some epochs lack is NaN there."""
        epochs = self.epochs
        for name in {**self, **figures}:
            self.setdefault(name, [float("nan")] * epochs).append(figures.get(name, float("nan")))

    def plot(self) -> Any:
        """Draws one panel for each figure, training beside validation. Needs Matplotlib."""
        try:
            from matplotlib import pyplot, ticker
        except ImportError:
            raise ImportError(
                "`History.plot` needs Matplotlib: `pip install matplotlib`."
            ) from None

        names = list(dict.fromkeys(name.removeprefix("val_") for name in self))
        size = (4.2 * len(names), 3.2)
        _, panels = pyplot.subplots(
            1, len(names), figsize=size, squeeze=False, layout="constrained"
        )
        for name, panel in zip(names, panels[0], strict=True):
            for key, label in [(name, "training"), (f"val_{name}", "validation")]:
                if key in self:
                    panel.plot(range(1, self.epochs + 1), self[key], marker="o", label=label)
            panel.set(xlabel="epoch", ylabel=name)
            panel.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
            panel.legend()
        return panels[0]

    def __repr__(self) -> str:
        rows = [["epoch", *self]]
        rows += [[str(i + 1), *(f"{v[i]:.4g}" for v in self.values())] for i in range(self.epochs)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)
