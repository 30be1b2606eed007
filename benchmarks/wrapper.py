"""Times a PyTorch loop's whole step, with `torch.optim.SGD`, around `torch_bridge.nn.DataParallel`.

ResNets are compared with `Trainer`, and RetinaNet, which only the wrapper can run, with PyTorch.
"""

import argparse
import copy
from collections.abc import Callable
from typing import Any

import torch
import torchvision

import jaxsync
from benchmarks.support.steps import LEARNING_RATE, MOMENTUM, Step, jaxsync_step
from benchmarks.support.timing import compare_two, describe_machine
from benchmarks.support.workloads import CLASSES, ROWS
from torch_bridge.nn import DataParallel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IMAGES, PIXELS = 4, 256


def torch_loop(model: torch.nn.Module, loss_of: Callable[[Any], torch.Tensor]) -> Step:
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), LEARNING_RATE, MOMENTUM)

    def step() -> float:
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def resnet(row: str) -> dict[str, Step]:
    work = ROWS[row]()
    print(f"\n{work.title}", flush=True)

    def loss_of(model: torch.nn.Module) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(model(work.inputs), work.labels.to(DEVICE))

    model = DataParallel(copy.deepcopy(work.net))
    return {"The wrapper": torch_loop(model, loss_of), "Trainer": jaxsync_step(work)}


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
    return {"The wrapper": torch_loop(model, loss_of), "PyTorch": torch_loop(net, loss_of)}


COMPARISONS: dict[str, Callable[[], dict[str, Step]]] = {
    "resnet18": lambda: resnet("resnet18"),
    "resnet50": lambda: resnet("resnet50"),
    "retinanet": retinanet,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(COMPARISONS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=8, help="turns of 2 timed steps (default: 8)")
    args = parser.parse_args()
    if unknown := [row for row in args.rows if row not in COMPARISONS]:
        parser.error(f"no row {unknown[0]!r}; choose from {', '.join(COMPARISONS)}")
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, but is {args.rounds}")

    jaxsync.use_cpu_devices(2)
    print(describe_machine())
    for row in args.rows or COMPARISONS:
        torch.manual_seed(0)
        compare_two(COMPARISONS[row](), args.rounds, repeats=2)


if __name__ == "__main__":
    main()
