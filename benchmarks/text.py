"""Trains a small BERT on 30 batches of 4 to 200 tokens, with `deep_pad`, compilation included."""

import argparse
import functools
import tempfile

import torch

import jaxsync
from benchmarks.first_step import LIBRARIES
from benchmarks.support.worker import RELEASE, Worker, checkout
from benchmarks.support.workloads import Work, texts

unpadded = functools.partial(texts, torch.clone)


def padded() -> Work:
    return texts(jaxsync.deep_pad)


def report(name: str, worker: Worker) -> None:
    worker.finish()
    print(f"{name}: {worker.first_seconds:.1f} s, {worker.compilations} compilations", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=LIBRARIES, help="default: both")
    parser.add_argument("--release", action="store_true", help="the last one too, which cannot pad")
    args = parser.parse_args()
    report("torch eager, unpadded", Worker("torch eager", unpadded))
    print("The wrapper compiles each shape's forward and backward pass apart.")
    for name in [args.only] if args.only else LIBRARIES:
        with tempfile.TemporaryDirectory() as cache:
            for run in ("nothing cached", "run again"):
                report(f"{name}, {run}", Worker(LIBRARIES[name], padded, cache=cache))
        if args.release:
            with checkout(RELEASE) as code:
                report(f"{name}, {RELEASE}", Worker(LIBRARIES[name], unpadded, code=code))


if __name__ == "__main__":
    main()
