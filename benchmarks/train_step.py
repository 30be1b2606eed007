"""Time a whole training step in jaxsync and in PyTorch, interleaved in one run.

A step takes a batch from host memory through forward, backward and SGD with momentum.
jaxsync runs on every accelerator, or else on two CPU devices.
"""

import argparse
import copy
import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
import torch
import torchvision
from _timing import describe_machine, interleave, spread
from torch.utils.flop_counter import FlopCounterMode

import jaxsync
import torch_bridge

CLASSES = 10
LEARNING_RATE = 0.001
MOMENTUM = 0.9

Step = Callable[[], float]


@dataclasses.dataclass
class Work:
    """A model, one batch, and how to find the logits (classes on axis 1) in the model's output."""

    title: str
    net: torch.nn.Module
    inputs: torch.Tensor
    labels: torch.Tensor
    logits: Callable[[Any], Any] = lambda output: output


def classifier(name: str, batch: int, pixels: int) -> Work:
    net = torchvision.models.get_model(name, num_classes=CLASSES)
    images, labels = torch.randn(batch, 3, pixels, pixels), torch.randint(CLASSES, (batch,))
    return Work(f"{name}, batch {batch}, {pixels} px", net, images, labels)


def deeplab() -> Work:
    name = "deeplabv3_mobilenet_v3_large"
    net = torchvision.models.get_model(name, num_classes=CLASSES, weights_backbone=None)
    images, labels = torch.randn(4, 3, 256, 256), torch.randint(CLASSES, (4, 256, 256))
    return Work(f"{name}, batch 4, 256 px", net, images, labels, lambda output: output["out"])


def bert() -> Work:
    import transformers

    config = transformers.BertConfig(
        num_hidden_layers=4,
        hidden_size=256,
        num_attention_heads=4,
        intermediate_size=1024,
        num_labels=CLASSES,
    )
    net = transformers.BertForSequenceClassification(config)
    tokens, labels = torch.randint(config.vocab_size, (16, 128)), torch.randint(CLASSES, (16,))
    title = "BERT, 4 layers of width 256, batch 16, 128 tokens"
    return Work(title, net, tokens, labels, lambda output: output.logits)


ROWS: dict[str, Callable[[], Work]] = {
    "resnet18": lambda: classifier("resnet18", 32, 64),
    "resnet50": lambda: classifier("resnet50", 8, 224),
    "mobilenet": lambda: classifier("mobilenet_v2", 32, 64),
    "deeplab": deeplab,
    "bert": bert,
}


def jaxsync_step(work: Work) -> Step:
    def loss_fn(model: Any, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
        inputs, labels = batch
        logits = jnp.moveaxis(work.logits(model(inputs)), 1, -1)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.reshape(len(losses), -1).mean(1)

    model = torch_bridge.convert(work.net)
    trainer = jaxsync.Trainer(model, optax.sgd(LEARNING_RATE, MOMENTUM), loss_fn)
    # The loss comes from the same program as the update, so it is ready when that is.
    return lambda: float(trainer.step((work.inputs, work.labels)).loss)


def torch_step(work: Work, *, channels_last: bool = False, compiled: bool = False) -> Step:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layout = torch.channels_last if channels_last else torch.preserve_format
    net = copy.deepcopy(work.net).to(device, memory_format=layout)
    optimizer = torch.optim.SGD(net.parameters(), LEARNING_RATE, MOMENTUM)
    forward = torch.compile(net) if compiled else net

    def step() -> float:
        optimizer.zero_grad()
        logits = work.logits(forward(work.inputs.to(device, memory_format=layout)))
        loss = torch.nn.functional.cross_entropy(logits, work.labels.to(device))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def compare(work: Work, rounds: int, compiled: bool) -> None:
    images = work.inputs.ndim == 4
    builders = {"jaxsync": lambda: jaxsync_step(work), "torch eager": lambda: torch_step(work)}
    if images:
        builders["torch channels-last"] = lambda: torch_step(work, channels_last=True)
    if compiled:
        builders["torch.compile"] = lambda: torch_step(work, channels_last=images, compiled=True)

    print(f"\n{work.title}", flush=True)
    steps, first_seconds, first_loss = {}, {}, {}
    for name, build in builders.items():
        start = time.perf_counter()
        steps[name] = build()
        first_loss[name] = steps[name]()
        first_seconds[name] = time.perf_counter() - start
    with FlopCounterMode(display=False) as counter:
        torch_step(work)()

    times = interleave(steps, rounds, repeats=3)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    print(f"{'':20}{'ms (quartiles)':>24}{'GFLOP/s':>9}{'first step':>12}{'first loss':>12}")
    for name, seconds in times.items():
        rate = counter.get_total_flops() / medians[name] / 1e9
        first = f"{first_seconds[name]:10.1f} s{first_loss[name]:12.4f}"
        print(f"{name:20}{spread(seconds):>24}{rate:9.0f}{first}")
    ours = medians.pop("jaxsync")
    print(f"jaxsync takes {ours / min(medians.values()):.2f} times the best PyTorch's time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", nargs="*", help=f"of {', '.join(ROWS)}, or all (default: resnet18)")
    parser.add_argument("--rounds", type=int, default=8, help="turns of 3 timed steps (default: 8)")
    parser.add_argument("--compile", action="store_true", help="time torch.compile too (slow)")
    args = parser.parse_args()
    rows = list(ROWS) if args.row == ["all"] else args.row or ["resnet18"]
    if unknown := [row for row in rows if row not in ROWS]:
        parser.error(f"no row {unknown[0]!r}; choose from {', '.join(ROWS)}, or all")
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, but is {args.rounds}")

    jax.config.update("jax_num_cpu_devices", 2)
    print(describe_machine())
    for row in rows:
        torch.manual_seed(0)
        compare(ROWS[row](), args.rounds, args.compile)


if __name__ == "__main__":
    main()
