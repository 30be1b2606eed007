"""Times whole training steps in jaxsync and its peers, taking turns in one run.

JAX runs on every accelerator, or else on two CPU devices.
"""

import argparse
import statistics
from collections.abc import Callable

import jax
import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import jaxsync
from benchmarks.support.steps import STEPS
from benchmarks.support.timing import describe_machine, interleave, spread
from benchmarks.support.worker import Worker, is_pytorch
from benchmarks.support.workloads import ROWS, Work

#: The side of the matrices that measure the machine's rate.
SIDE = 2048


def matrix_products() -> dict[str, Callable[[], object]]:
    """One product for each device, in JAX and in PyTorch."""
    matrices = np.ones((jax.local_device_count(), SIDE, SIDE), np.float32)
    ours, multiply = jax.pmap(lambda a: a)(matrices), jax.pmap(lambda a: a @ a)
    theirs = torch.tensor(matrices, device="cuda" if torch.cuda.is_available() else "cpu")
    return {
        "JAX's product": lambda: multiply(ours).block_until_ready(),
        "PyTorch's product": lambda: (theirs @ theirs)[0, 0, 0].item(),
    }


def operations(work: Work) -> int:
    """Three times the forward pass's: torch's count of a backward pass ignores groups."""
    with FlopCounterMode(display=False) as counter:
        work.net(work.inputs)
    return 3 * counter.get_total_flops()


def compare(row: str, libraries: list[str], rounds: int) -> None:
    work = ROWS[row]()
    step_operations = operations(work)
    print(f"\n{work.title}", flush=True)
    workers = {}
    for library in libraries:
        if "channels-last" in library and work.inputs.ndim != 4:
            continue
        if "Flax" in library and not row.startswith("resnet"):
            continue
        try:
            workers[library] = Worker(library, row)
        except RuntimeError as error:
            if library == "jaxsync":
                raise
            print(f"{library} does not run: {error}")

    products = matrix_products()
    times = interleave(workers | products, rounds, repeats=2)
    rate = 2 * jax.local_device_count() * SIDE**3 / min(min(times.pop(name)) for name in products)
    print(f"Matrix products at {rate / 1e9:.0f} GFLOP/s")
    medians = {library: statistics.median(seconds) for library, seconds in times.items()}
    print(f"{'':20}{'ms (quartiles)':>24}{'of matmul rate':>16}{'peak MB':>9}{'first step':>12}")
    for library, worker in workers.items():
        share = step_operations / medians[library] / rate
        print(
            f"{library:20}{spread(times[library]):>24}{share:16.0%}{worker.finish():9.0f}"
            f"{worker.first_seconds:10.1f} s"
        )
    best = min(seconds for library, seconds in medians.items() if is_pytorch(library))
    print(
        f"jaxsync takes {medians['jaxsync'] / best:.2f} times the best PyTorch's time", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=8, help="turns of 2 timed steps (default: 8)")
    parser.add_argument("--quick", action="store_true", help="only the peers that do not compile")
    args = parser.parse_args()
    if unknown := [row for row in args.rows if row not in ROWS]:
        parser.error(f"no row {unknown[0]!r}; choose from {', '.join(ROWS)}")
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, but is {args.rounds}")

    jaxsync.use_cpu_devices(2)
    print(describe_machine())
    for row in args.rows or ROWS:
        compare(row, list(STEPS)[: 3 if args.quick else None], args.rounds)


if __name__ == "__main__":
    main()
