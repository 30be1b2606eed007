"""Training steps of this checkout beside those of an earlier commit, taking turns in one run."""

import argparse
import statistics

from benchmarks.support.timing import interleave, spread
from benchmarks.support.worker import RELEASE, Worker, checkout
from benchmarks.support.workloads import ROWS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)} (default: all)")
    parser.add_argument("--commit", default=RELEASE, help="default: the last release")
    parser.add_argument("--rounds", type=int, default=8, help="turns of 2 timed steps (default: 8)")
    args = parser.parse_args()
    if unknown := [row for row in args.rows if row not in ROWS]:
        parser.error(f"no row {unknown[0]!r}; choose from {', '.join(ROWS)}")
    with checkout(args.commit) as folder:
        for row in args.rows or ROWS:
            workers = {
                "now": Worker("jaxsync", row),
                args.commit: Worker("jaxsync", row, code=folder),
            }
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
