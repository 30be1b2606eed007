"""Checks each model in a process of its own, which gives its memory back and may die alone."""

import gc
import logging
import multiprocessing
import traceback
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import Any

import jax

from conformance import hand_written, hugging_face, zoos
from conformance.case import Case
from conformance.check import DEVICES, check


def all_cases() -> list[Case]:
    return [*hand_written.cases(), *hugging_face.cases(), *zoos.cases()]


def find_case(key: str) -> Case:
    return next(case for case in all_cases() if case.key == key)


def check_apart(key: str, route: str, show_traceback: bool) -> dict[str, Any]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # the imports are then paid for once
    with ProcessPoolExecutor(1, context) as pool:
        try:
            return pool.submit(_check_here, key, route, show_traceback).result()
        except BrokenProcessPool:
            return {"status": "error", "reason": "Its process died, perhaps for lack of memory."}


def _check_here(key: str, route: str, show_traceback: bool) -> dict[str, Any]:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", len(DEVICES))
    jax.config.update("jax_traceback_in_locations_limit", 0)
    logging.getLogger("jaxsync").setLevel(logging.ERROR)  # the record tells of a fallback
    gc.disable()  # tracing makes millions of objects, and the process soon ends
    record = check(find_case(key), route)
    if (error := record.pop("error", None)) and show_traceback:
        traceback.print_exception(error)
    return record
