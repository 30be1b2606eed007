"""Peak memory over three steps, less that of the imports, beside eager PyTorch's."""

import argparse
import tempfile

from benchmarks.first_step import LIBRARIES
from benchmarks.support.worker import RELEASE, Worker, checkout
from benchmarks.support.workloads import ROWS


def peak(worker: Worker) -> float:
    worker(), worker()
    return worker.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", nargs="?", choices=ROWS, default="resnet50")
    parser.add_argument("--library", choices=LIBRARIES, default="trainer")
    parser.add_argument("--release", action="store_true", help="the last one too")
    args = parser.parse_args()
    theirs = peak(Worker("torch eager", args.row))
    print(f"torch eager: {theirs:.0f} MB", flush=True)
    with tempfile.TemporaryDirectory() as cache, checkout(RELEASE) as code:
        runs = {"nothing cached": {"cache": cache}, "run again": {"cache": cache}}
        for name, options in (runs | {RELEASE: {"code": code}} if args.release else runs).items():
            ours = peak(Worker(LIBRARIES[args.library], args.row, **options))
            print(f"{name}: {ours:.0f} MB, ratio {ours / theirs:.2f}", flush=True)


if __name__ == "__main__":
    main()
