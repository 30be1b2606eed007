"""Look for cliffs: time seeded random convolutions, all three passes, beside PyTorch on CPU."""

import argparse
import dataclasses
import math
import random
import statistics
from collections.abc import Callable

import jax
import numpy as np
import torch
from jax import lax

import jaxsync
from benchmarks.support.timing import describe_machine, interleave

DEVICES = 2
BATCH = 8
MULTIPLICATIONS = range(10**7, 10**9)  # Below, dispatch dominates; above, the sweep drags.
ELEMENTS = range(1 << 21)


@dataclasses.dataclass(frozen=True)
class Shape:
    rank: int
    size: int
    inputs: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    groups: int
    transposed: bool

    @property
    def padding(self) -> int:
        return self.taps // 2 * self.dilation

    @property
    def out(self) -> int:
        last = self.size - 1
        return (last * self.stride if self.transposed else last // self.stride) + 1

    @property
    def arrays(self) -> list[tuple[int, ...]]:
        """The shapes of input, kernel and output, channels first."""
        return [
            (BATCH, self.inputs, *[self.size] * self.rank),
            (self.outputs, self.inputs // self.groups, *[self.taps] * self.rank),
            (BATCH, self.outputs, *[self.out] * self.rank),
        ]

    def __str__(self) -> str:
        options = [f"{name} {getattr(self, name)}" for name in ("stride", "dilation", "groups")]
        return ", ".join(
            [
                f"{self.rank}d, map {self.size}, kernel {self.taps}",
                f"{self.inputs} to {self.outputs}",
                *(option for option in options if not option.endswith(" 1")),
                *["transposed"] * self.transposed,
            ]
        )


def draw(rng: random.Random) -> Shape:
    while True:
        rank = rng.choice([1, 2, 2, 2, 3])
        size = rng.choice({1: [64, 500, 4000], 2: [2, 4, 7, 14, 33, 56], 3: [4, 8, 16]}[rank])
        inputs, outputs = rng.choices([3, 16, 32, 64, 128, 256, 512], k=2)
        groups = rng.choice([1, 1, 1, math.gcd(inputs, outputs, rng.choice([2, 8, 32])), inputs])
        shape = Shape(
            rank,
            size,
            inputs,
            inputs if groups == inputs else outputs,
            taps=rng.choice([1, 3, 3, 5, 7]),
            stride=rng.choice([1, 1, 2]),
            dilation=rng.choice([1, 1, 1, 2, 4]),
            groups=groups,
            transposed=rng.random() < 0.15,
        )
        x, w, y = map(math.prod, shape.arrays)
        work = BATCH * min(shape.size, shape.out) ** rank * w
        if work in MULTIPLICATIONS and max(x, w, y) in ELEMENTS:
            return shape


def jax_passes(shape: Shape, convolve: Callable[..., jax.Array]) -> Callable[[], object]:
    """Channels-last activations and PyTorch's kernels, half of the batch on each device."""
    spatial, ones = "DHW"[-shape.rank :], [1] * shape.rank
    strides = [shape.stride] * shape.rank

    def forward(x: jax.Array, w: jax.Array) -> jax.Array:
        return convolve(
            x,
            w,
            ones if shape.transposed else strides,
            [(shape.padding, shape.padding)] * shape.rank,
            strides if shape.transposed else ones,
            [shape.dilation] * shape.rank,
            (f"N{spatial}C", f"OI{spatial}", f"N{spatial}C"),
            shape.groups,
        )

    def passes(x: jax.Array, w: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, ...]:
        y, pull_back = jax.vjp(forward, x, w)
        return y, *pull_back(cotangent)

    x, w, y = (torch.randn(dims).numpy() for dims in shape.arrays)
    x, y = (np.stack(np.split(np.moveaxis(array, 1, -1), DEVICES)) for array in (x, y))
    devices = jax.devices("cpu")
    args = jax.pmap(lambda *arrays: arrays, devices=devices)(x, np.stack([w] * DEVICES), y)
    run = jax.pmap(passes, devices=devices)
    return lambda: jax.block_until_ready(run(*args))


def torch_passes(shape: Shape, *, channels_last: bool) -> Callable[[], object]:
    x, w, cotangent = map(torch.randn, shape.arrays)
    if shape.transposed:
        w = w.reshape(shape.inputs, -1, *w.shape[2:])
    if channels_last:
        x, w, cotangent = (t.movedim(1, -1).contiguous().movedim(-1, 1) for t in (x, w, cotangent))
    name = f"conv{'_transpose' * shape.transposed}{shape.rank}d"
    options = {key: getattr(shape, key) for key in ("stride", "padding", "dilation", "groups")}
    convolve = getattr(torch.nn.functional, name)
    leaves = x.requires_grad_(), w.requires_grad_()
    return lambda: torch.autograd.grad(convolve(*leaves, **options), leaves, cotangent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=40, help="how many (default: 40)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lax", action="store_true", help="time lax's convolution too (slow)")
    args = parser.parse_args()
    if args.shapes < 1:
        parser.error(f"--shapes must be at least 1, but is {args.shapes}")

    jax.config.update("jax_num_cpu_devices", DEVICES)
    print(describe_machine())
    print(
        f"{'ms, batch ' + str(BATCH):76}{'jaxsync':>8}{'torch':>8}{'ratio':>7}",
        "     lax" * args.lax,
    )
    rng, ratios = random.Random(args.seed), []
    for _ in range(args.shapes):
        shape = draw(rng)
        runs = {
            "ours": jax_passes(shape, jaxsync.conv_general_dilated),
            "eager": torch_passes(shape, channels_last=False),
            "channels-last": torch_passes(shape, channels_last=True),
        }
        if args.lax:
            runs["lax"] = jax_passes(shape, lax.conv_general_dilated)
        times = interleave(runs, rounds=2, repeats=3)
        ours, eager, last, *others = (1e3 * statistics.median(t) for t in times.values())
        ratios.append(ours / min(eager, last))
        row = f"{shape!s:76}{ours:8.1f}{min(eager, last):8.1f}{ratios[-1]:7.2f}"
        print(row, *(f"{ms:8.1f}" for ms in others), flush=True)
    median, worst = statistics.median(ratios), max(ratios)
    print(f"Our time over the best PyTorch's: median {median:.2f}, worst {worst:.2f}")


if __name__ == "__main__":
    main()
