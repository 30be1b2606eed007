"""Runs the model in eval mode over a loader, for `evaluate` and `predict`."""

import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxsync._core import Devices
from jaxsync._parallel import (
    Batch,
    Body,
    DeviceCall,
    Mean,
    Outputs,
    Program,
    Programs,
    Result,
    gather,
    objective,
    run_forward,
    unpad,
)
from jaxsync._run import LAG, Averages, Hosts, require_loader
from jaxsync._training.state import StateStore


class Inference:
    def __init__(self, store: StateStore, hosts: Hosts, devices: Devices) -> None:
        self._store, self._hosts, self._devices = store, hosts, devices

    def averages(self, losses: Programs, loader: Iterable[object]) -> dict[str, float]:
        averages = Averages()
        for _, result, _ in self._results(losses, _means, loader):
            averages.add(result.replicated)
        return averages.values()

    def outputs(self, programs: Programs, loader: Iterable[object]) -> object:
        joined = Outputs()
        for program, result, batch in self._results(programs, run_forward, loader):
            outputs = unpad(program, result, batch, jax.device_get)
            joined += outputs
            joined.layouts = outputs.layouts
        return gather(joined, 0) if joined else None

    def _results(
        self, programs: Programs, body: Body, loader: Iterable[object]
    ) -> Iterator[tuple[Program, Result, Batch]]:
        """Yields each batch's result a few batches late, so that the devices stay busy."""
        require_loader(loader, "loader")
        store, hosts = self._store, self._hosts
        store.take_edits()
        skeleton, seed = store.live.eval_skeleton(), store.counters().seed
        running: deque[tuple[Program, Result, Batch]] = deque()
        for number, (batch, rows_by_host) in enumerate(hosts.batches(loader)):
            program = programs.find(skeleton, batch, self._devices)
            result = program.run(
                body,
                batch,
                hosts.counts(rows_by_host),
                donated=None,
                shared=(store.arrays.model, [np.uint32(seed), np.uint32(number)]),
                may_resplit=not hosts.are_several,
            )
            running.append((program, result, batch))
            if len(running) > LAG:
                yield running.popleft()
        if not running:
            raise ValueError("The loader has no batches. If it is an iterator, it may be used up.")
        yield from running


def _means(
    call: DeviceCall, _: None, inputs: tuple[list[jax.Array], list[jax.Array]]
) -> tuple[dict[str, Mean], None]:
    terms = objective(call, call.forward(*inputs))[1]
    return terms.summed().means(), None


def call_model(model: Any, batch: Any) -> object:
    """A tuple or a list gives positional arguments, and a mapping keywords if they fit."""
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
