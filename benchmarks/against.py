"""Training steps of this checkout beside those of an earlier commit, taking turns in one run."""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.support.timing import interleave, spread
from benchmarks.support.worker import Worker
from benchmarks.support.workloads import ROWS

RELEASE = "a0de3e8"


def worker_with(code: str, row: str) -> Worker:
    """A worker whose process imports the two packages from the folder `code`."""
    sys.path.insert(0, code)
    try:
        return Worker("jaxsync", row)
    finally:
        sys.path.remove(code)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)} (default: all)")
    parser.add_argument("--commit", default=RELEASE, help="default: the last release")
    parser.add_argument("--rounds", type=int, default=8, help="turns of 2 timed steps (default: 8)")
    args = parser.parse_args()
    if unknown := [row for row in args.rows if row not in ROWS]:
        parser.error(f"no row {unknown[0]!r}; choose from {', '.join(ROWS)}")
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "code.tar")
        command = ["git", "archive", "-o", archive, args.commit, "jaxsync", "torch_bridge"]
        subprocess.run(command, check=True)
        shutil.unpack_archive(archive, folder)
        for row in args.rows or ROWS:
            workers = {"now": Worker("jaxsync", row), args.commit: worker_with(folder, row)}
            times = interleave(workers, args.rounds, repeats=2)
            for name, worker in workers.items():
                print(
                    f"{row:10}{name:10}{spread(times[name]):>24} ms, first step "
                    f"{worker.first_seconds:.1f} s, peak {worker.finish():.0f} MB"
                )
            now, then = map(statistics.median, times.values())
            first, first_then = (worker.first_seconds for worker in workers.values())
            print(f"Ratios: step {now / then:.2f}, first step {first / first_then:.2f}", flush=True)


if __name__ == "__main__":
    main()
