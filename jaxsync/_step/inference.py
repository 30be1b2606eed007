"""Runs the model in eval mode over a loader, for `evaluate` and `predict`."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np

from jaxsync._core import first_copy
from jaxsync._grad import evaluate_metrics, take_checks
from jaxsync._hosts import Hosts
from jaxsync._loaders import require_loader
from jaxsync._model import ModelState, Skeleton
from jaxsync._optimizers import Arrays
from jaxsync._parallel import Body, Programs, Result, join_batches, run_forward, unpad
from jaxsync._step.diagnosis import faulty_operation, index_error
from jaxsync._step.phases import figure_name
from jaxsync._step.state import StateStore
from jaxsync._step.step_result import LAG, Averages


class Inference:
    """The training state is only read, so whatever `eval()` or a call changes is dropped."""

    def __init__(self, store: StateStore, hosts: Hosts) -> None:
        self._store, self._hosts = store, hosts
        #: The trainer's steps at the last call, and how many calls there were before it since.
        self._last_call = -1, 0

    def averages(
        self, losses: Sequence[Programs], loader: Iterable[object], ema: bool
    ) -> dict[str, float]:
        """`losses` has the programs of each phase."""
        phases = self._store.phases
        averages = [Averages() for _ in phases]
        for number, result in self._results(losses, evaluate_metrics, loader, ema):
            loss = float(result.replicated["loss"].value)
            errors = [checked.error(loss) for checked in take_checks(result.replicated)]
            if error := next(filter(None, errors), None) or (
                np.isnan(loss) and index_error(result.launch)
            ):
                raise error
            averages[number].add(result.replicated)
        figures = {
            figure_name(phase.name, name): value
            for phase, own in zip(phases, averages, strict=True)
            for name, value in own.values().items()
        }
        total = sum(figures[figure_name(phase.name, "loss")] for phase in phases)
        return {"loss": total, **figures}

    def outputs(self, programs: Programs, loader: Iterable[object], ema: bool) -> object:
        results = self._results([programs], run_forward, loader, ema)
        batches = [outputs for _, result in results if (outputs := unpad(result, jax.device_get))]
        return join_batches(batches) if batches else None

    def _results(
        self, functions: Sequence[Programs], body: Body, loader: Iterable[object], ema: bool
    ) -> Iterator[tuple[int, Result]]:
        """Yields each function's results a few batches late, so that the devices stay busy."""
        require_loader(loader, "loader")
        store, hosts = self._store, self._hosts
        skeleton, arrays = self._in_eval_mode(store.evaluation_weights(ema))
        call = self._next_call()
        running: deque[tuple[int, Result]] = deque()
        for position, (batch, rows_by_host) in enumerate(hosts.batches(loader)):
            for number, programs in enumerate(functions):
                salt = list(map(np.uint32, [*call, position, number]))
                counts = hosts.counts(rows_by_host)
                launch = programs.prepare(body, skeleton, batch, store.devices, counts)
                is_debugged = jax.debug_nans.value
                with jax.debug_nans(False):  # JAX cannot run a parallel call piece by piece
                    result = programs.run(launch, None, (arrays, salt), what="the evaluation")
                    has_nan = is_debugged and _has_nan(result)
                    if has_nan and (place := faulty_operation(launch, arrays, (), salt)):
                        raise FloatingPointError(
                            f"Batch {position} gave NaN, which began in {place}."
                        )
                skeleton = skeleton.with_assignments(launch.trace.assigned)
                running.append((number, result))
                if len(running) > LAG:
                    yield running.popleft()
        if not running:
            raise ValueError("The loader has no batches. If it is an iterator, it may be used up.")
        yield from running

    def _in_eval_mode(self, replicas: Arrays) -> tuple[Skeleton, Arrays]:
        """What `eval()` makes of a copy of the model. It may change weights, to fold an adapter."""
        store = self._store
        own = store.skeleton.wrap_keys(list(map(first_copy, replicas)))
        model = store.skeleton.build(own)
        model.eval()
        state = ModelState.of(model)
        unchanged = dict(zip(map(id, own), replicas, strict=True))
        return state.skeleton, [
            unchanged[id(array)] if id(array) in unchanged else store.devices.replicate(plain)
            for array, plain in zip(state.arrays, state.plain_arrays(), strict=True)
        ]

    def _next_call(self) -> tuple[int, int, int]:
        """Numbers that give this call noise of its own, and the same again in a resumed run."""
        steps, calls = self._last_call
        self._last_call = self._store.steps, calls + 1 if steps == self._store.steps else 0
        return self._store.counters().seed, *self._last_call


def _has_nan(result: Result) -> bool:
    arrays = jax.tree.leaves(result[:2])
    return any(np.isnan(part.data).any() for array in arrays for part in array.addressable_shards)
