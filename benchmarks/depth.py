"""The first step of a stack of small layers, and of one that is ten times as deep."""

import argparse
import functools

from benchmarks.first_step import LIBRARIES, first_seconds
from benchmarks.support.workloads import stack

KINDS = "repeated", "distinct"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=KINDS, help="of the layers' shapes (default: both)")
    parser.add_argument("--layers", type=int, default=12, help="of the first stack (default: 12)")
    parser.add_argument("--library", choices=LIBRARIES, default="trainer")
    args = parser.parse_args()
    for kind in [args.kind] if args.kind else KINDS:
        seconds = []
        for depth in (args.layers, 10 * args.layers):
            work = functools.partial(stack, depth, kind == "repeated")
            seconds.append(first_seconds(LIBRARIES[args.library], work))
            print(f"{depth} {kind} layers: {seconds[-1]:.1f} s", flush=True)
        print(f"  ratio {seconds[1] / seconds[0]:.1f}", flush=True)


if __name__ == "__main__":
    main()
