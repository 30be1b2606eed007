"""A training step in which each device draws from a loader of its own."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxsync._batch import count_rows, flatten_batch, read_batch, without_rows
from jaxsync._core import LRU, DeviceLike, Devices, as_nnx, bridge, is_torch_module, on_own_devices
from jaxsync._grad import (
    LossFn,
    differentiate,
    partial_metrics,
    take_checks,
    terms_of,
    with_named_terms,
)
from jaxsync._model import ModelState, Parameters
from jaxsync._parallel import Checked, DeviceCall, Programs
from jaxsync._wrappers.apply import run_and_keep_state, state_lock


class Progress(NamedTuple):
    """Rows so far from this set of iterators, and their datasets' rows, if all have a length."""

    items_processed: int
    items_total: int | None


class DeviceOutput(NamedTuple):
    """What one device made of its batch."""

    device_id: int
    #: The mean over this device's rows, as is each metric. A scalar is the whole batch's. Those
    #: of a `Summed` metric add up to the whole batch's.
    loss: jax.Array
    metrics: dict[str, jax.Array]
    items: int
    #: Shaped as `nnx.grad`'s. Those of all devices add up to the gradient of the mean loss.
    grads: nnx.State


class MultiDeviceStepError(RuntimeError):
    """The loader of the device `device_id` failed. `__cause__` is its error."""

    def __init__(self, message: str, device_id: int) -> None:
        super().__init__(message, device_id)
        self.device_id = device_id

    def __str__(self) -> str:
        return self.args[0]


@dataclass(eq=False)
class _Loader:
    """One device's loader, and the batch drawn from it that no step has used yet."""

    iterator: Iterator[object]
    batch: object = None
    rows: int = 0


@dataclass
class _Epoch:
    sources: list[_Loader]
    rows_done: int = 0


# Sets of iterators may take turns. Older ones are forgotten, which lets their workers end.
_REMEMBERED_EPOCHS = 4


@on_own_devices
class MultiDevicesTrainStep:
    """Computes gradients from one loader per device, with batch norm synchronized across them.

    Loaders may differ in length and in batch size. A device whose loader has run out joins each
    collective with no weight.

    Args:
        loss_fn: As for `Trainer`.
        devices: JAX devices or their ids. By default all of this host's.
    """

    def __init__(self, loss_fn: LossFn, devices: Iterable[DeviceLike] | None = None) -> None:
        self._programs = Programs(with_named_terms(loss_fn, own_means=True))
        self._devices = Devices.choose_local(devices, "devices")
        self._epochs = LRU[tuple[int, ...], _Epoch](_REMEMBERED_EPOCHS)
        #: The latest torch module, its conversion, and what keeps the two equal.
        self._converted: tuple[Any, Any, Any] = None, None, None
        self._seeds = itertools.count()  # or dropout would repeat its masks
        self._body = functools.cache(lambda slots: functools.partial(_device_gradients, slots))

    def step(
        self, dataloaders: Sequence[Iterable[object]], model: object
    ) -> tuple[list[DeviceOutput], Progress]:
        """Draws a batch for each device, and updates the model's statistics, not its parameters.

        Args:
            dataloaders: One iterator for each device. Pass the same ones until the epoch is over.
            model: An NNX module, or a torch module, whose buffers are then updated.

        Returns:
            An output for each device that had a batch, which is none once the epoch is over, and
            the progress.

        Raises:
            MultiDeviceStepError: If a loader fails. Batches drawn from the others are kept for the
                next call.
        """
        with state_lock:
            epoch = self._epoch_of(list(dataloaders))
            self._draw(epoch.sources)
            outputs = []
            has_rows = any(source.rows for source in epoch.sources)
            if has_rows and is_torch_module(model):
                outputs = self._run_torch(epoch.sources, model)
            elif has_rows:
                outputs = self._run(epoch.sources, as_nnx(model, "model"))
            for source in epoch.sources:
                epoch.rows_done += source.rows
                source.batch, source.rows = None, 0
        return outputs, Progress(epoch.rows_done, _dataset_rows(epoch.sources))

    def _run_torch(self, sources: list[_Loader], module: object) -> list[DeviceOutput]:
        if self._converted[0] is not module:
            model = bridge().convert(module, seed=next(self._seeds))
            self._converted = module, model, bridge().SourceTwin(model)
        _, model, twin = self._converted
        twin.push()
        outputs = self._run(sources, model)
        twin.pull()
        return outputs

    def _epoch_of(self, iterators: list[Any]) -> _Epoch:
        if len(iterators) != len(self._devices):
            raise ValueError(
                f"There are {len(iterators)} loaders for {len(self._devices)} devices. Pass one "
                "for each device, or choose fewer `devices`."
            )
        sources = []
        for position, iterator in enumerate(iterators):
            if not hasattr(iterator, "__next__"):
                raise TypeError(
                    f"`dataloaders[{position}]` is a {type(iterator).__name__}, which would start "
                    "over at every step. Pass iterators, made once for each epoch: "
                    "`[iter(loader) for loader in loaders]`."
                )
            # Also from another set, so that replacing a failed loader loses no other's batch.
            known = (epoch.sources[position] for epoch in self._epochs.values())
            sources.append(next((s for s in known if s.iterator is iterator), _Loader(iterator)))
        key = tuple(map(id, sources))
        self._epochs[key] = epoch = self._epochs.get(key) or _Epoch(sources)
        return epoch

    def _draw(self, sources: list[_Loader]) -> None:
        for source, device in zip(sources, self._devices.all, strict=True):
            try:
                while not source.rows:
                    batch = next(source.iterator)
                    source.rows = count_rows(flatten_batch(batch, "batch"), "batch", 0)
                    source.batch = batch
            except StopIteration:
                continue
            except Exception as error:
                message = (
                    f"The loader of device {device.id} failed: {type(error).__name__}: {error}"
                )
                raise MultiDeviceStepError(message, device.id) from error

    def _run(self, sources: list[_Loader], model: nnx.Module) -> list[DeviceOutput]:
        nothing = without_rows(next(source.batch for source in sources if source.rows))
        batch = read_batch(
            [source.batch if source.rows else nothing for source in sources], "batch"
        )
        state = ModelState.of(model)
        parameters = Parameters.of(state)
        body = self._body(parameters.slots)
        result = run_and_keep_state(
            self._programs, body, model, state, batch, self._devices, batch.counts
        )

        # All on one device, so that they can be added as they are.
        grads, losses, metrics, checked = jax.device_put(result.per_device, self._devices.all[0])
        for one in checked:
            if error := Checked(one.checks, one.failure.sum(0)).error(float(losses.sum())):
                raise error
        if idle := [i for i, source in enumerate(sources) if not source.rows]:
            # They have no output, but did a part of any work on gathered rows or on weights.
            first = next(i for i, source in enumerate(sources) if source.rows)
            grads = [grad.at[first].add(grad[np.array(idle)].sum(0)) for grad in grads]
        return [
            DeviceOutput(
                device.id,
                losses[i],
                {name: values[i] for name, values in metrics.items()},
                source.rows,
                parameters.tree(grad[i] for grad in grads),
            )
            for i, (source, device) in enumerate(zip(sources, self._devices.all, strict=True))
            if source.rows
        ]


def _device_gradients(
    trained: tuple[int, ...], call: DeviceCall, _: None, inputs: tuple[list[jax.Array], tuple[()]]
) -> tuple[dict[int, jax.Array], object]:
    grads, outcome = differentiate(call, inputs[0], trained, inputs[1])
    sums = partial_metrics(call, outcome)
    terms = terms_of(outcome).items()
    metrics = {
        name: sums[name].value if term.own_mean is None else term.own_mean for name, term in terms
    }
    return call.agreed(outcome), (grads, metrics.pop("loss"), metrics, take_checks(sums))


def _dataset_rows(sources: list[_Loader]) -> int | None:
    # A DataLoader's iterator keeps its dataset under the second name.
    datasets = [
        getattr(s.iterator, "dataset", getattr(s.iterator, "_dataset", None)) for s in sources
    ]
    sized = [dataset for dataset in datasets if isinstance(dataset, Sized)]
    return sum(map(len, sized)) if len(sized) == len(datasets) else None
