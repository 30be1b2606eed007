"""How far a call of `fit` trains, and where its epochs end.

An *epoch* is what gets a row of the history, and ends with validation, `on_epoch` and a save. A
*pass* is one iteration over the loader. They are the same unless the run is counted in steps. Here
are `steps=7, validate_every=3` on a loader of 5 batches:

    steps    1  2  3  4  5  6  7
    passes  [.  .  .  .  .][.  .
    epochs  [.  .  .][.  .  .][.]
"""

from typing import Literal, NamedTuple

from jaxsync._core import require_int
from jaxsync._fit.run import Run


class Goal(NamedTuple):
    unit: Literal["epochs", "steps"]
    length: int
    #: The steps of an epoch. None if it is a pass.
    epoch_length: int | None = None
    #: The earlier epochs, if they do not count. That makes the call a run of its own.
    after: int | None = None

    @classmethod
    def of(cls, epochs: int | None, steps: int | None, validate_every: int | None) -> "Goal":
        if steps is None and validate_every is None:
            return cls("epochs", require_int(1 if epochs is None else epochs, "epochs", least=0))
        if steps is None or epochs is not None:
            raise ValueError(
                "`fit` takes either `epochs`, or `steps` and `validate_every`, but got "
                f"{epochs=}, {steps=} and {validate_every=}. Pass `steps=epochs * len(loader)`."
            )
        if validate_every is not None:
            validate_every = require_int(validate_every, "validate_every", least=1)
        return cls("steps", require_int(steps, "steps", least=0), validate_every)

    def progress(self, run: Run) -> int:
        """In its unit."""
        epochs = run.position.history.epochs - (self.after or 0)
        return run.steps if self.unit == "steps" else epochs

    def is_reached(self, run: Run) -> bool:
        """After the last step, its epoch has still to be closed."""
        is_open = self.unit == "steps" and run.position.batches > 0
        return self.progress(run) >= self.length + is_open

    def ends_epoch(self, run: Run, ends_pass: bool) -> bool:
        """Whether the epoch under way has all its steps."""
        is_due = run.steps % self.epoch_length == 0 if self.epoch_length else ends_pass
        return run.position.batches > 0 and (is_due or self.progress(run) >= self.length)
