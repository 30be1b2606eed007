"""Data-parallel training."""

import math
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxsync._core import (
    DeviceLike,
    Devices,
    collector_paused,
    eagerly,
    in_parallel_call,
    on_own_devices,
    require_int,
)
from jaxsync._fit.checkpoint import Checkpoints, restore, save
from jaxsync._fit.goal import Goal
from jaxsync._fit.history import EpochFigures, History
from jaxsync._fit.loop import Recipe, fit
from jaxsync._fit.python_state import PythonState
from jaxsync._fit.run import Run
from jaxsync._fit.scalar_log import Writer, require_writer
from jaxsync._grad import LossFn
from jaxsync._hosts import Hosts
from jaxsync._loaders import has_persistent_workers, length_of, require_loader
from jaxsync._model import Freezing, check_compute_dtype
from jaxsync._step import (
    Engine,
    Inference,
    StateStore,
    StepOptions,
    StepResult,
    TrainerPrograms,
    as_model,
    ema_rates,
    read_phases,
    require_between,
)


@on_own_devices
class Trainer:
    """Trains a model on every device, with the result that one device gives on the whole batch.

    Args:
        model: An NNX module; a torch module, which is converted; or a Linen module bound to its
            variables. The trainer works on a copy, which is `trainer.model`. With a torch
            optimizer, the torch module itself is trained too.
        optimizer: An Optax transformation, whose parameters are `nnx.state(model, nnx.Param)`; or
            torch's SGD, Adam, AdamW, RMSprop or Adagrad over the torch module's parameters, whose
            `param_groups` are read before each step. A dict of optimizers makes phases, which
            run in order in each step. Each key is the path of the submodule that it trains.
        loss_fn: Takes the model and a batch. Returns `losses` or `(losses, metrics)`. Each is an
            array of shape `(rows, ...)`, whose mean is taken, or a scalar, or `Weighted`. With
            phases, a dict with the keys of `optimizer`.
        scheduler: A torch scheduler, or several in a list or a dict. Each is stepped after every
            step, not every epoch, and `ReduceLROnPlateau` with that step's loss.
        clip_grad_norm: Multiplies the gradients by `min(1, clip_grad_norm / (norm + 1e-6))`, where
            `norm` is the 2-norm of them all, as torch's `clip_grad_norm_` does. Under
            `optax.MultiSteps` it clips the accumulated gradient. Each step's `norm` is the metric
            `"grad_norm"`.
        ema: After each update, `average = ema * average + (1 - ema) * value`, for parameters and
            batch statistics, starting from the initial weights. See `ema_model`. For a warm-up,
            give a function of the number of steps so far, which is 0 in the first.
        devices: JAX devices or their ids. By default all, on every host.
        seed: Varies what random layers draw.
        micro_batches: Cuts each batch into this many parts, and adds up their gradients for one
            update. The gradient is exact, but batch norm sees one part at a time.
        compute_dtype: `jnp.bfloat16` computes in it, with weights and statistics as they are.
        remat: Recomputes activations in the backward pass, to save memory.
        shard_optimizer: Each device keeps and updates only its part of the optimizer's large
            arrays. The result is the same, also for updates that take norms.
        freeze: Paths, such as `"layer1"` or `"*.bias"`, whose parameters are not trained.
        freeze_batch_norm: Keeps the statistics and parameters of every batch norm, in any mode.
        max_skipped_steps: A step whose loss or gradient is not finite changes nothing. This many
            in a row raise `FloatingPointError`, at most 4 steps later.

    Examples:
        >>> import numpy as np, optax
        >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        >>> trainer = Trainer(model, optax.sgd(0.1), lambda m, batch: (m(batch[0]) - batch[1]) ** 2)
        >>> batch = np.ones((5, 2), np.float32), np.ones((5, 1), np.float32)
        >>> bool(trainer.step(batch).loss > trainer.step(batch).loss)
        True
    """

    #: A loss that can reach its trainer runs at every step.
    watched_attributes = None

    def __init__(
        self,
        model: object,
        optimizer: object,
        loss_fn: LossFn | Mapping[str, LossFn],
        *,
        scheduler: object = None,
        clip_grad_norm: float | None = None,
        ema: float | Callable[[int], ArrayLike] | None = None,
        devices: Iterable[DeviceLike] | None = None,
        seed: int = 0,
        micro_batches: int = 1,
        compute_dtype: DTypeLike | None = None,
        remat: bool = False,
        shard_optimizer: bool = True,
        freeze: str | Iterable[str] = (),
        freeze_batch_norm: bool = False,
        max_skipped_steps: int = 10,
    ) -> None:
        check_compute_dtype(compute_dtype)
        micro_batches = require_int(micro_batches, "micro_batches", least=1)
        seed = require_int(seed, "seed", least=0, most=2**32 - 1)
        max_skipped_steps = require_int(max_skipped_steps, "max_skipped_steps", least=1)
        if clip_grad_norm is not None:
            clip_grad_norm = require_between(clip_grad_norm, "clip_grad_norm", math.inf)
        options = StepOptions(remat, clip_grad_norm, ema_rates(ema), shard_optimizer)
        module = as_model(model)
        phases = read_phases(module, optimizer, loss_fn, scheduler, clip_grad_norm)
        freezing = Freezing(freeze, freeze_batch_norm)
        chosen = Devices.choose(devices, "devices")
        hosts = Hosts(chosen)

        self._programs = TrainerPrograms(phases, freezing, compute_dtype is not None)
        with collector_paused():
            self._store = StateStore(module, phases, freezing, options, hosts, chosen, seed)
        engine = Engine(self._store, self._programs.losses, hosts, micro_batches, max_skipped_steps)
        self._run = Run(engine, hosts, PythonState(self._store, loss_fn, optimizer))
        self._inference = Inference(self._store, hosts)
        if not hosts.are_several:  # where a step may wait for a host that has gone
            weakref.finalize(self, engine.pending.without_launches().settle)

    @property
    def model(self) -> Any:
        """The model with its present weights. Edits to it apply from the next step.

        You may keep it. So once this has been read, the weights are copied into it after each
        `step`, and before each callback of `fit`.
        """
        self._store.is_model_kept = True
        return self._settled().model()

    @property
    def ema_model(self) -> Any:
        """A copy of the model with the moving averages as its weights, in the model's own mode.

        It is the same object until the trainer changes. Edits to it do not reach the trainer.
        """
        return self._settled().copy_for_evaluation(ema=True)

    @property
    def eval_model(self) -> Any:
        """Like `ema_model`, with the weights that `evaluate` and `predict` use.

        They differ from those of `model` only under a schedule-free optimizer, Lookahead or SAM.
        """
        return self._settled().copy_for_evaluation(ema=False)

    @property
    @eagerly()
    def optimizer_state(self) -> Any:
        """A copy of the optimizer's state, or with phases a dict of them.

        It is Optax's own tree, or the state dict that a torch optimizer's `load_state_dict` takes.
        """
        states = {
            phase.name: phase.optimizer.readable_state(self._settled().fitted(number))
            for number, phase in enumerate(self._store.phases)
        }
        return states.get(None, states)

    @property
    def devices(self) -> list[jax.Device]:
        return list(self._store.devices.all)

    @property
    def steps(self) -> int:
        """The steps taken so far, skipped ones included."""
        return self._run.engine.steps

    @property
    def skipped_steps(self) -> int:
        """The steps that changed nothing, because a value was not finite."""
        return self._settled().counters().skipped

    @property
    def epochs(self) -> int:
        """The epochs that `fit` has finished."""
        return self._run.position.history.epochs

    @property
    def history(self) -> History:
        """The figures of those epochs, also of the ones before a resume."""
        return self._run.position.history.since(0)

    def step(self, batch: object) -> StepResult:
        """One update on a whole batch: any tree of NumPy, JAX or torch arrays with rows first.

        It returns without waiting for the devices. On several hosts, each passes its own rows.
        """
        if self._run.python.missing:
            self._run.python.require_missing()
        for shared in self._run.hosts.batches([batch]):
            result = self._run.engine.step(shared)
            self._store.refresh_model()
            return result
        raise ValueError("`batch` has zero rows on every host. A batch needs at least one.")

    def fit(
        self,
        loader: Iterable[object],
        epochs: int | None = None,
        *,
        steps: int | None = None,
        validate_every: int | None = None,
        val_loader: Iterable[object] | None = None,
        validate_ema: bool = False,
        progress: bool = True,
        on_step: Callable[["Trainer", StepResult], object] | None = None,
        on_epoch: Callable[["Trainer", EpochFigures], object] | None = None,
        checkpoints: Checkpoints | str | os.PathLike[str] | None = None,
        writer: Writer | None = None,
    ) -> History:
        """Trains for a number of epochs or of steps, and returns each epoch's averages.

        Args:
            loader: A torch DataLoader, or any iterable of batches.
            epochs: How many more to train, 1 by default. With `checkpoints`, how many the whole
                run has.
            steps: In place of `epochs`, the step at which the whole run ends. `loader` may be
                endless, or is gone through as often as it takes.
            validate_every: With `steps`, an epoch ends every so many steps, and at the last. By
                default it ends with the loader, or if that has no length, at each of
                `Checkpoints.every_steps`.
            val_loader: Evaluated after each epoch.
            validate_ema: Also evaluates the moving average, as `"val_ema_loss"` and so on. A
                `monitor` with such a name turns it on.
            progress: Whether to show progress.
            on_step: Called with the trainer and each step's result. Return True to stop.
            on_epoch: Called with the trainer and a dict of each epoch's figures. What it adds to
                the dict, or returns as one, enters the history. Return True to end the run.
            checkpoints: A directory, or `Checkpoints`. The run is saved there as it goes, and
                resumes from there, in the middle of an epoch too. SIGTERM saves it, and raises
                `SystemExit`.
            writer: Anything with `add_scalar(name, value, step)`, such as TensorBoard's
                `SummaryWriter`. It gets losses, metrics and learning rates, on the first host.
        """
        if not isinstance(checkpoints, Checkpoints | None):
            checkpoints = Checkpoints(checkpoints)
        goal, length = Goal.of(epochs, steps, validate_every), length_of(loader)
        if goal.unit == "epochs" and not checkpoints:
            goal = goal._replace(after=self.epochs)
        elif goal.unit == "steps" and checkpoints and not (goal.epoch_length or length):
            goal = goal._replace(epoch_length=checkpoints.every_steps)
        validate_ema |= str(checkpoints and checkpoints.monitor).startswith("val_ema_")
        if validate_ema and not (self._store.update.options.ema and val_loader is not None):
            raise ValueError(
                "To validate the average, give `Trainer` an `ema`, and `fit` a `val_loader`."
            )
        require_loader(loader, "loader", goal.length if goal.unit == "epochs" else 1)
        if val_loader is not None:
            each = 1 if goal.unit == "epochs" else goal.epoch_length or length or goal.length or 1
            require_loader(val_loader, "val_loader", -(-goal.length // each) * (1 + validate_ema))
        if goal.epoch_length and val_loader is loader and has_persistent_workers(loader):
            raise ValueError(
                "`val_loader` is `loader`, whose persistent workers serve one iteration at a time. "
                "Give validation a DataLoader of its own."
            )
        require_writer(writer)
        loaders = loader, val_loader, bool(validate_ema)
        recipe = Recipe(goal, *loaders, self, on_step, on_epoch, checkpoints, writer, progress)
        return fit(self._run, recipe)

    def evaluate(self, loader: Iterable[object], *, ema: bool = False) -> dict[str, float]:
        """The loss and each metric over every row of `loader`, as `eval()` leaves the model.

        The trainer stays as it is. With `ema`, the moving averages are the weights.
        """
        self._settled()
        return self._inference.averages(self._programs.losses, loader, ema)

    def predict(
        self, loader: Iterable[object], function: LossFn | None = None, *, ema: bool = False
    ) -> Any:
        """The model's outputs in eval mode for all batches, joined in order, as NumPy arrays.

        On several hosts, each gets the outputs for its own rows.

        Args:
            loader: A torch DataLoader, or any iterable of batches.
            function: Takes the model and a batch, and returns any tree of arrays. Without it, a
                batch that is a tuple or a list gives the model's positional arguments, and a
                mapping its keywords if it takes them.
            ema: Whether the moving averages are the weights.
        """
        self._settled()
        return self._inference.outputs(self._programs.predictions(function), loader, ema)

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Adds a checkpoint of the whole training state to `directory`, beside any earlier ones."""
        save(directory, self._run)

    def restore(self, directory: str | os.PathLike[str], *, weights_only: bool = False) -> None:
        """Continues from the newest complete checkpoint in `directory`, on any number of devices.

        `directory` may also be one checkpoint in it. If anything is wrong, nothing is changed.
        With `weights_only`, a new run starts at step 0 from its weights and buffers, whatever its
        optimizer was.
        """
        restore(directory, self._run, weights_only)

    def _settled(self) -> StateStore:
        """Reports the last steps of a loop over `step`, which no later step would report."""
        if not (self._run.is_fitting or in_parallel_call()):
            self._run.engine.pending.settle()
        return self._store

    def __repr__(self) -> str:
        slots = {slot for phase in self._store.update.phases for slot in phase.slots}
        values = sum(self._store.arrays.model[slot].size for slot in slots)
        return (
            f"Trainer({values:,} trained values on {len(self.devices)} "
            f"{self.devices[0].platform} device(s), {self.steps} steps, {self.epochs} epochs)"
        )
