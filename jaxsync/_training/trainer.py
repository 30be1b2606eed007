"""Data-parallel training."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import optax
from flax import nnx
from jax.typing import DTypeLike

from jaxsync._core import DeviceLike, Devices, as_nnx, require_int
from jaxsync._model import Freezing, check_compute_dtype, computing_in_bfloat16
from jaxsync._parallel import LossFn, Programs, with_named_terms
from jaxsync._run import (
    Checkpoints,
    Fit,
    History,
    Hosts,
    Run,
    StepResult,
    require_loader,
    restore,
    save,
)
from jaxsync._training.engine import Engine
from jaxsync._training.inference import Inference, call_model
from jaxsync._training.state import StateStore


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
        model: object,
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

        def prepared(function: LossFn) -> LossFn:
            def call(model: nnx.Module, batch: object) -> object:
                freezing.hold_statistics(model)
                with computing_in_bfloat16(model) if compute_dtype else contextlib.nullcontext():
                    return function(model, batch)

            return call

        self._losses = Programs(
            prepared(with_named_terms(loss_fn)), gathers=False, is_outermost=True
        )
        self._predictions = Programs(prepared(call_model), gathers=True, is_outermost=True)
        micro_batches = require_int(micro_batches, "micro_batches", least=1)
        seed = require_int(seed, "seed", least=0, most=2**32 - 1)
        max_skipped_steps = require_int(max_skipped_steps, "max_skipped_steps", least=1)
        self._devices = chosen = Devices.choose(devices, "devices")
        hosts = Hosts(chosen)
        self._store = StateStore(
            as_nnx(model, "model"), optimizer, freezing, hosts, chosen, seed, remat
        )
        engine = Engine(self._store, self._losses, hosts, chosen, micro_batches, max_skipped_steps)
        self._run = Run(engine, hosts)
        self._inference = Inference(self._store, hosts, chosen)

    @property
    def model(self) -> Any:
        """The model, brought up to date at each read. Edits to it apply from the next step."""
        return self._store.model()

    @property
    def devices(self) -> list[jax.Device]:
        return list(self._devices.all)

    @property
    def steps(self) -> int:
        """The steps taken so far, skipped ones included."""
        return self._run.learner.steps

    @property
    def skipped_steps(self) -> int:
        """The steps that changed nothing, because a value was not finite."""
        return self._store.counters().skipped

    @property
    def epochs(self) -> int:
        """The epochs that `fit` has finished."""
        return self._run.position.history.epochs

    def step(self, batch: object) -> StepResult:
        """One update on a whole batch: any tree of NumPy, JAX or torch arrays with rows first.

        It returns without waiting for the devices. On several hosts, each passes its own rows.
        """
        for shared in self._run.hosts.batches([batch]):
            return self._run.learner.step(shared)
        raise ValueError("`batch` has zero rows on every host. A batch needs at least one.")

    def fit(
        self,
        loader: Iterable[object],
        epochs: int = 1,
        *,
        val_loader: Iterable[object] | None = None,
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
            self._run,
            loader,
            None if val_loader is None else functools.partial(self.evaluate, val_loader),
            on_step and functools.partial(on_step, self),
            on_epoch and functools.partial(on_epoch, self),
            checkpoints,
        ).until(epochs, progress)

    def evaluate(self, loader: Iterable[object]) -> dict[str, float]:
        """The loss and each metric over every row of `loader`, in eval mode."""
        return self._inference.averages(self._losses, loader)

    def predict(self, loader: Iterable[object]) -> Any:
        """The model's outputs in eval mode for all batches, joined in order, as NumPy arrays.

        A batch that is a tuple or a list gives the model's positional arguments, and a mapping its
        keywords if it takes them. On several hosts, each gets the outputs for its own rows.
        """
        return self._inference.outputs(self._predictions, loader)

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Adds a checkpoint of the whole training state to `directory`, beside any earlier ones."""
        save(Path(directory), self._run)

    def restore(self, directory: str | os.PathLike[str]) -> None:
        """Continues from the newest complete checkpoint in `directory`, on any number of devices.

        `directory` may also be one checkpoint in it. If anything is wrong, nothing is changed.
        """
        restore(Path(directory), self._run)

    def __repr__(self) -> str:
        values = sum(array.size for array in self._store.update.parameters.plain)
        return (
            f"Trainer({values:,} trained values on {len(self.devices)} "
            f"{self.devices[0].platform} device(s), {self.steps} steps, {self.epochs} epochs)"
        )
