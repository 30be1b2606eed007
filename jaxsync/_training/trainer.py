"""Data-parallel training."""

import contextlib
import functools
import inspect
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax.typing import DTypeLike

from jaxsync._core import DeviceLike, Devices, as_nnx, require_int
from jaxsync._model import Freezing, check_compute_dtype, computing_in_bfloat16
from jaxsync._parallel import (
    Batch,
    Body,
    LossFn,
    Outputs,
    Program,
    Programs,
    Result,
    gather,
    run_forward,
    unpad,
    with_named_terms,
)
from jaxsync._training import checkpoint, update
from jaxsync._training.checkpoint import Checkpoints
from jaxsync._training.engine import Engine, Recipe
from jaxsync._training.fit import Fit, require_loader
from jaxsync._training.history import History
from jaxsync._training.step_result import LAG, Averages, StepResult


class Trainer:
    """Trains a model on every device, with the result that one device gives on the whole batch.

    Args:
        model: An NNX module, or a torch module, which is converted. The trainer works on a copy.
        optimizer: Any Optax transformation. Its parameters are `nnx.state(model, nnx.Param)`.
        loss_fn: Takes the model and one device's share of a batch. Returns `losses` or
            `(losses, metrics)`, each with one entry per row, or a scalar, or `Weighted`.
        devices: JAX devices or their ids. By default all, on every host.
        seed: Varies what random layers draw.
        micro_batches: Cuts each batch into this many parts, and adds up their gradients for one
            update. The gradient is exact, but batch norm sees one part at a time.
        compute_dtype: `jnp.bfloat16` computes in it, with weights and statistics as they are.
        remat: Recomputes activations in the backward pass, to save memory.
        freeze: Paths, such as `"layer1"` or `"*.bias"`, whose parameters are not trained.
        freeze_batch_norm: Keeps the statistics and parameters of every batch norm, in any mode.
        max_skipped_steps: A step whose loss or gradient is not finite changes nothing. This many
            in a row raise `FloatingPointError`, at most 4 steps later.

    Examples:
        >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        >>> trainer = Trainer(model, optax.sgd(0.1), lambda m, batch: (m(batch[0]) - batch[1]) ** 2)
        >>> batch = np.ones((5, 2), np.float32), np.ones((5, 1), np.float32)
        >>> bool(trainer.step(batch).loss > trainer.step(batch).loss)
        True
    """

    def __init__(
        self,
        model: Any,
        optimizer: optax.GradientTransformation,
        loss_fn: LossFn,
        *,
        devices: Iterable[DeviceLike] | None = None,
        seed: int = 0,
        micro_batches: int = 1,
        compute_dtype: DTypeLike | None = None,
        remat: bool = False,
        freeze: str | Iterable[str] = (),
        freeze_batch_norm: bool = False,
        max_skipped_steps: int = 10,
    ) -> None:
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise TypeError(
                "`optimizer` must be an Optax transformation, such as `optax.adamw(1e-3)`, but is "
                f"{type(optimizer).__module__}.{type(optimizer).__name__}."
            )
        check_compute_dtype(compute_dtype)
        freezing = Freezing(freeze, freeze_batch_norm)

        def prepared(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
            def call(model: Any, batch: Any) -> Any:
                freezing.hold_statistics(model)
                with computing_in_bfloat16(model) if compute_dtype else contextlib.nullcontext():
                    return function(model, batch)

            return call

        recipe = Recipe(
            Programs(prepared(with_named_terms(loss_fn)), gathers=False, is_outermost=True),
            optimizer,
            freezing,
            require_int(micro_batches, "micro_batches", least=1),
            remat,
        )
        self._predictions = Programs(prepared(_call_model), gathers=True, is_outermost=True)
        self._engine = Engine(
            as_nnx(model, "model"),
            recipe,
            Devices.choose(devices, "devices"),
            require_int(seed, "seed", least=0, most=2**32 - 1),
            require_int(max_skipped_steps, "max_skipped_steps", least=1),
        )

    @property
    def model(self) -> Any:
        """The model, brought up to date at each read. Edits to it apply from the next step."""
        return self._engine.model()

    @property
    def devices(self) -> list[jax.Device]:
        return list(self._engine.devices.all)

    @property
    def steps(self) -> int:
        """The steps taken so far, skipped ones included."""
        return self._engine.steps

    @property
    def skipped_steps(self) -> int:
        """The steps that changed nothing, because a value was not finite."""
        return self._engine.counters().skipped

    @property
    def epochs(self) -> int:
        """The epochs that `fit` has finished."""
        return self._engine.position.history.epochs

    def step(self, batch: Any) -> StepResult:
        """One update on a whole batch: any tree of NumPy, JAX or torch arrays with rows first.

        It returns without waiting for the devices. On several hosts, each passes its own rows.
        """
        for shared in self._engine.hosts.batches([batch]):
            return self._engine.step(*shared)
        raise ValueError("`batch` has zero rows on every host. A batch needs at least one.")

    def fit(
        self,
        loader: Iterable[Any],
        epochs: int = 1,
        *,
        val_loader: Iterable[Any] | None = None,
        progress: bool = True,
        on_step: Callable[["Trainer", StepResult], bool | None] | None = None,
        on_epoch: Callable[["Trainer", dict[str, float]], bool | None] | None = None,
        checkpoints: Checkpoints | str | os.PathLike[str] | None = None,
    ) -> History:
        """Steps through `loader` once for each epoch, and returns each epoch's averages.

        Args:
            loader: A torch DataLoader, or any iterable of batches.
            epochs: How many more to train. With `checkpoints`, how many the whole run has.
            val_loader: Evaluated after each epoch.
            progress: Whether to show progress.
            on_step: Called with the trainer and each step's result. Return True to stop.
            on_epoch: Called with the trainer and each epoch's figures. Return True to stop.
            checkpoints: A directory, or `Checkpoints`. The run is saved there as it goes, and
                resumes from there, in the middle of an epoch too.
        """
        if not isinstance(checkpoints, Checkpoints | None):
            checkpoints = Checkpoints(checkpoints)
        require_loader(loader, "loader", require_int(epochs, "epochs", least=0))
        if val_loader is not None:
            require_loader(val_loader, "val_loader", epochs)
        return Fit(
            self._engine,
            loader,
            None if val_loader is None else functools.partial(self.evaluate, val_loader),
            on_step and functools.partial(on_step, self),
            on_epoch and functools.partial(on_epoch, self),
            checkpoints,
        ).run(epochs, progress)

    def evaluate(self, loader: Iterable[Any]) -> dict[str, float]:
        """The loss and each metric over every row of `loader`, in eval mode."""
        averages, losses = Averages(), self._engine.recipe.losses
        for _, result, _ in self._run_in_eval_mode(losses, update.evaluate, loader):
            averages.add(result.replicated)
        return averages.values()

    def predict(self, loader: Iterable[Any]) -> Any:
        """The model's outputs in eval mode for all batches, joined in order, as NumPy arrays.

        A batch that is a tuple or a list gives the model's positional arguments, and a mapping its
        keywords if it takes them. On several hosts, each gets the outputs for its own rows.
        """
        joined = Outputs()
        for program, result, batch in self._run_in_eval_mode(
            self._predictions, run_forward, loader
        ):
            outputs = unpad(program, result, batch, jax.device_get)
            joined += outputs
            joined.layouts = outputs.layouts
        return gather(joined, 0) if joined else None

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Adds a checkpoint of the whole training state to `directory`, beside any earlier ones."""
        checkpoint.save(Path(directory), self._engine)

    def restore(self, directory: str | os.PathLike[str]) -> None:
        """Continues from the newest complete checkpoint in `directory`, on any number of devices.

        `directory` may also be one checkpoint in it. If anything is wrong, nothing is changed.
        """
        checkpoint.restore(Path(directory), self._engine)

    def __repr__(self) -> str:
        engine = self._engine
        values = sum(array.size for array in engine.update.parameters.plain)
        return (
            f"Trainer({values:,} trained values on {len(engine.devices)} "
            f"{engine.devices.all[0].platform} device(s), {self.steps} steps, {self.epochs} epochs)"
        )

    def _run_in_eval_mode(
        self, programs: Programs, body: Body, loader: Iterable[Any]
    ) -> Iterator[tuple[Program, Result, Batch]]:
        """Yields each batch's result a few batches late, so that the devices stay busy."""
        require_loader(loader, "loader")
        engine = self._engine
        skeleton, seed = engine.eval_skeleton(), engine.counters().seed
        running: deque[tuple[Program, Result, Batch]] = deque()
        for number, (batch, rows) in enumerate(engine.hosts.batches(loader)):
            program = programs.find(skeleton, batch, engine.devices)
            inputs = engine.state.model, [np.uint32(seed), np.uint32(number)]
            running.append((program, engine.run(program, body, batch, rows, None, inputs), batch))
            if len(running) > LAG:
                yield running.popleft()
        if not running:
            raise ValueError("The loader has no batches. If it is an iterator, it may be used up.")
        yield from running


def _call_model(model: Any, batch: Any) -> Any:
    if type(batch) not in (tuple, list):
        return model(**batch) if _takes_keywords(model, batch) else model(batch)
    try:
        return model(*batch)
    except TypeError as error:
        error.add_note(
            f"`predict` gave the model all {len(batch)} parts of a batch. If some are labels, pass "
            "`(inputs for inputs, _ in loader)`."
        )
        raise


def _takes_keywords(model: Any, batch: Any) -> bool:
    try:
        inspect.signature(model).bind(**batch)
    except TypeError:  # also if the batch is no mapping
        return False
    return True
