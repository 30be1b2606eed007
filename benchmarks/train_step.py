"""Times whole training steps in jaxsync and its peers, taking turns in one run.

JAX runs on every accelerator, or else on two CPU devices.
"""

import argparse
import statistics

import jax
import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import jaxsync
from benchmarks.steps import STEPS, torch_step
from benchmarks.timing import describe_machine, interleave, spread
from benchmarks.worker import Worker, is_pytorch
from benchmarks.workloads import ROWS


def matrix_product_rate(size: int = 2048) -> float:
    """The best of JAX's and PyTorch's, in operations per second."""
    matrices = np.ones((jax.local_device_count(), size, size), np.float32)
    ours, multiply = jax.pmap(lambda a: a)(matrices), jax.pmap(lambda a: a @ a)
    theirs = torch.tensor(matrices, device="cuda" if torch.cuda.is_available() else "cpu")
    runs = {
        "jax": lambda: multiply(ours).block_until_ready(),
        "torch": lambda: (theirs @ theirs)[0, 0, 0].item(),
    }
    return 2 * size * matrices.size / min(map(min, interleave(runs, 2, 3).values()))


def compare(row: str, libraries: list[str], rounds: int, rate: float) -> None:
    work = ROWS[row]()
    with FlopCounterMode(display=False) as counter:
        torch_step(work)()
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

    times = interleave(workers, rounds, repeats=2)
    medians = {library: statistics.median(seconds) for library, seconds in times.items()}
    print(f"{'':20}{'ms (quartiles)':>24}{'of matmul rate':>16}{'peak MB':>9}{'first step':>12}")
    for library, worker in workers.items():
        share = counter.get_total_flops() / medians[library] / rate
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
    rate = matrix_product_rate()
    print(f"{describe_machine()}; matrix products at {rate / 1e9:.0f} GFLOP/s")
    for row in args.rows or ROWS:
        compare(row, list(STEPS)[: 3 if args.quick else None], args.rounds, rate)


if __name__ == "__main__":
    main()
