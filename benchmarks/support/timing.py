"""Timing that is fair on a noisy machine."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping

import jax
import torch


def interleave(
    runs: Mapping[str, Callable[[], object]], rounds: int, repeats: int
) -> dict[str, list[float]]:
    """The seconds of each call. The runs take turns, so a slow spell hits all of them alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            run()  # Untimed: the previous library's threads still spin, and it holds the caches.
            for _ in range(repeats):
                start = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - start)
    return times


def spread(seconds: list[float]) -> str:
    """The median in milliseconds, with the quartiles."""
    low, median, high = (1e3 * value for value in statistics.quantiles(seconds, n=4))
    digits = 0 if median >= 100 else 1
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def compare_two(runs: Mapping[str, Callable[[], object]], rounds: int, repeats: int) -> None:
    """Prints the times of both, and the first's over the second's."""
    times = interleave(runs, rounds, repeats)
    for name, seconds in times.items():
        print(f"{name}: {spread(seconds)} ms")
    first, second = map(statistics.median, times.values())
    print(f"Ratio: {first / second:.2f}")


def describe_machine() -> str:
    where = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    return (
        f"{platform.machine()}, {os.cpu_count()} cores; "
        f"JAX {jax.__version__} on {jax.device_count()} x {jax.devices()[0].device_kind}; "
        f"torch {torch.__version__} on {where}, {torch.get_num_threads()} threads"
    )
