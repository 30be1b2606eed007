"""What `fit` returns."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from jaxsync._core import is_tensor, tensor_to_numpy, warn_user

#: A float, or a NumPy array such as a confusion matrix. Only the user's code knows which.
Figure: TypeAlias = Any
EpochFigures: TypeAlias = dict[str, Figure]


def scalars_in(figures: Mapping[str, Figure]) -> dict[str, float]:
    return {name: float(value) for name, value in figures.items() if np.ndim(value) == 0}


def as_figures(values: Mapping[str, object]) -> EpochFigures:
    """Floats and NumPy arrays of the numbers, arrays and tensors that a callback gives."""
    figures: EpochFigures = {}
    for name, value in values.items():
        if type(value) is float and isinstance(name, str):
            figures[name] = value
        elif (array := _as_numbers(value)) is not None and isinstance(name, str):
            figures[name] = array if array.ndim else float(array)
        else:
            warn_user(
                f"`on_epoch` added {name!r}, a {type(value).__name__}, which is left out of the "
                "history. A figure is a number or an array of numbers, under a string."
            )
    return figures


def _as_numbers(value: object) -> np.ndarray | None:
    try:
        array = np.array(tensor_to_numpy(value) if is_tensor(value) else value)
    except ValueError:  # a ragged list
        return None
    return array if np.can_cast(array.dtype, np.float64, "same_kind") else None


class History(dict[str, list[Figure]]):
    """One entry per epoch for `"loss"`, each metric, their `"val_"` counterparts, and each figure
    that `on_epoch` adds. An entry is a float, or a NumPy array such as a confusion matrix.

    It is a dict, so `pandas.DataFrame(history)` has a row for each epoch.
    """

    @property
    def epochs(self) -> int:
        return max(map(len, self.values()), default=0)

    def append(self, figures: Mapping[str, Figure]) -> None:
        """Adds an epoch. A figure that some epochs lack is NaN there."""
        epochs = self.epochs
        for name in {**self, **figures}:
            self.setdefault(name, [float("nan")] * epochs).append(figures.get(name, float("nan")))

    def update_last(self, figures: Mapping[str, Figure]) -> None:
        """Adds figures to the last epoch, or replaces them."""
        for name, value in figures.items():
            self.setdefault(name, [float("nan")] * self.epochs)[-1] = value

    def since(self, epoch: int) -> "History":
        """A copy without the first `epoch` epochs."""
        return History({name: values[epoch:] for name, values in self.items()})

    def scalar_names(self) -> list[str]:
        """The figures that are one number in every epoch."""
        return [name for name, values in self.items() if not any(map(np.ndim, values))]

    def plot(self) -> Any:
        """Draws one panel for each scalar figure, training beside validation. Needs Matplotlib."""
        try:
            from matplotlib import pyplot, ticker
        except ImportError:
            raise ImportError(
                "`History.plot` needs Matplotlib: `pip install matplotlib`."
            ) from None

        scalars = self.scalar_names()
        names = list(dict.fromkeys(name.removeprefix("val_") for name in scalars))
        size = (4.2 * len(names), 3.2)
        _, panels = pyplot.subplots(
            1, len(names), figsize=size, squeeze=False, layout="constrained"
        )
        for name, panel in zip(names, panels[0], strict=True):
            for key, label in [(name, "training"), (f"val_{name}", "validation")]:
                if key in scalars:
                    panel.plot(range(1, self.epochs + 1), self[key], marker="o", label=label)
            panel.set(xlabel="epoch", ylabel=name)
            panel.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
            panel.legend()
        return panels[0]

    def __repr__(self) -> str:
        rows = [["epoch", *self]]
        rows += [[str(i + 1), *(_shown(v[i]) for v in self.values())] for i in range(self.epochs)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def _shown(figure: Figure) -> str:
    return f"array{list(figure.shape)}" if np.ndim(figure) else f"{figure:.4g}"
