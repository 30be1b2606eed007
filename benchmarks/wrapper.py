"""Times a PyTorch loop's whole step, with `torch.optim.SGD`, around `torch_bridge.nn.DataParallel`.

It takes turns with PyTorch's own ways to run the model. RetinaNet has only the eager one.
"""

import argparse
import copy
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torchvision

import jaxsync
from benchmarks.support.steps import LEARNING_RATE, MOMENTUM, STEPS, Step
from benchmarks.support.timing import describe_machine, interleave, spread
from benchmarks.support.workloads import CLASSES, ROWS, Work
from torch_bridge.nn import DataParallel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IMAGES, PIXELS = 4, 256
OURS, PEERS = "the wrapper", ("torch eager", "torch channels-last", "torch.compile")
DEFAULT_ROWS = "resnet18", "resnet50", "mobilenet", "retinanet"


def torch_loop(model: torch.nn.Module, loss_of: Callable[[Any], torch.Tensor]) -> Step:
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), LEARNING_RATE, MOMENTUM)

    def step() -> float:
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def classifier_loop(model: torch.nn.Module, work: Work) -> Step:
    def loss_of(model: torch.nn.Module) -> torch.Tensor:
        logits = work.logits(model(work.inputs))
        return torch.nn.functional.cross_entropy(logits, work.labels.to(DEVICE))

    return torch_loop(model, loss_of)


def classifier(row: str, peers: Sequence[str]) -> dict[str, Step]:
    work = ROWS[row]()
    print(f"\n{work.title}", flush=True)
    ours = classifier_loop(DataParallel(copy.deepcopy(work.net), strict=True), work)
    return {OURS: ours} | {name: STEPS[name](work) for name in peers}


def retinanet() -> dict[str, Step]:
    print(f"\nretinanet_resnet50_fpn, batch {IMAGES}, {PIXELS} px", flush=True)
    net = torchvision.models.detection.retinanet_resnet50_fpn(
        weights_backbone=None, num_classes=CLASSES, min_size=PIXELS, max_size=PIXELS
    )
    images, targets = list(torch.rand(IMAGES, 3, PIXELS, PIXELS, device=DEVICE)), []
    for count in range(1, IMAGES + 1):
        corners = torch.rand(count, 2, device=DEVICE) * PIXELS / 2
        boxes = torch.cat([corners, corners + PIXELS / 3], 1)
        targets.append({"boxes": boxes, "labels": torch.arange(count, device=DEVICE)})

    def loss_of(model: torch.nn.Module) -> torch.Tensor:
        return torch.stack(list(model(images, targets).values())).sum()

    model = DataParallel(copy.deepcopy(net))
    return {OURS: torch_loop(model, loss_of), "torch eager": torch_loop(net, loss_of)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    rows = [*(row for row in ROWS if row != "bert"), "retinanet"]
    parser.add_argument("rows", nargs="*", default=DEFAULT_ROWS, help=f"of {', '.join(rows)}")
    parser.add_argument("--quick", action="store_true", help="without `torch.compile`")
    parser.add_argument("--rounds", type=int, default=8, help="turns of 2 timed steps (default: 8)")
    args = parser.parse_args()
    if unknown := [row for row in args.rows if row not in rows]:
        parser.error(f"no row {unknown[0]!r}; choose from {', '.join(rows)}")
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, but is {args.rounds}")

    jaxsync.use_cpu_devices(2)
    print(describe_machine())
    for row in args.rows:
        torch.manual_seed(0)
        peers = PEERS[: 2 if args.quick else None]
        runs = retinanet() if row == "retinanet" else classifier(row, peers)
        times = interleave(runs, args.rounds, repeats=2)
        for name, seconds in times.items():
            print(f"{name}: {spread(seconds)} ms")
        ours, *others = map(statistics.median, times.values())
        print(f"The wrapper takes {ours / min(others):.2f} times the best PyTorch's time")


if __name__ == "__main__":
    main()
