"""Times a step of `DistributedDataParallel` on two ranks, ours and torch's, and of `DataParallel`.

All take the same batch and the same cores, in turns. On a CPU torch's class cannot
synchronize batch norm, so there it does less.
"""

import argparse
import copy
import dataclasses
import multiprocessing
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist
from torch import nn

import jaxsync
from benchmarks.support.steps import Step
from benchmarks.support.timing import interleave, spread
from benchmarks.support.workloads import ROWS, Work, stack
from benchmarks.wrapper import DEVICE, classifier_loop
from torch_bridge.nn import DataParallel, DistributedDataParallel

RANKS = 2
WORK = ROWS | {"tiny": lambda: stack(2, True)}

_one_process: list[Step] = []


def step_in_one_process(row: str) -> float:
    if not _one_process:
        jaxsync.use_cpu_devices(RANKS)
        torch.set_num_threads(RANKS)
        work = WORK[row]()
        _one_process.append(classifier_loop(DataParallel(work.net, range(RANKS)), work))
    return _one_process[0]()


def own_share(work: Work) -> Work:
    inputs, labels = (x.chunk(RANKS)[dist.get_rank()] for x in (work.inputs, work.labels))
    return dataclasses.replace(
        work, net=work.net.to(DEVICE), inputs=inputs.to(DEVICE), labels=labels
    )


def on_each_rank(row: str, rounds: int) -> None:
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    on_hosts, work = dist.new_group(backend="gloo"), own_share(WORK[row]())
    net = copy.deepcopy(work.net)
    net = nn.SyncBatchNorm.convert_sync_batchnorm(net) if DEVICE == "cuda" else net
    with_views = DistributedDataParallel(copy.deepcopy(work.net), gradient_as_bucket_view=True)
    ours = DistributedDataParallel(work.net, strict=True)
    theirs = nn.parallel.DistributedDataParallel(net)

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:

        def alone() -> None:
            if dist.get_rank() == 0:
                pool.submit(step_in_one_process, row).result()
            dist.barrier(on_hosts)

        runs = {
            "Ours": classifier_loop(ours, work),
            "Torch's": classifier_loop(theirs, work),
            "Our DataParallel, in one process": alone,
            "Ours, with gradient_as_bucket_view": classifier_loop(with_views, work),
        }
        times = interleave(runs, rounds, repeats=2)
    if dist.get_rank() == 0:
        print(f"{work.title}\n{ours.explain().splitlines()[-1]}")
        for name, seconds in times.items():
            print(f"{name}: {spread(seconds)} ms")
        own, torchs, single, _ = map(statistics.median, times.values())
        print(f"Ours takes {own / single:.2f} times one process's time, {own / torchs:.2f} torch's")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", nargs="?", default="resnet18", choices=WORK)
    parser.add_argument("--rounds", type=int, default=8, help="turns of 2 timed steps (default: 8)")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, but is {args.rounds}")
    if DEVICE == "cuda" and torch.cuda.device_count() < RANKS:
        print(f"NOT RUN: it needs {RANKS} GPUs, or none.")
    elif dist.is_torchelastic_launched():
        on_each_rank(args.row, args.rounds)
    else:
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
        torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command = [*torchrun, "-m", "benchmarks.ranks", *sys.argv[1:]]
        os.execve(sys.executable, command, os.environ | {"OMP_NUM_THREADS": "1"})


if __name__ == "__main__":
    main()
