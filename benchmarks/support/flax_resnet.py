"""A ResNet in plain Flax, as a peer to measure against."""

from collections.abc import Sequence

import jax
from flax import nnx


def conv_norm(inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> nnx.Module:
    return nnx.Sequential(
        nnx.Conv(
            inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
        ),
        nnx.BatchNorm(outputs, axis_name="batch", rngs=rngs),
    )


class Block(nnx.Module):
    def __init__(
        self, inputs: int, width: int, stride: int, bottleneck: bool, rngs: nnx.Rngs
    ) -> None:
        self.outputs = width * 4 if bottleneck else width
        shapes = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if bottleneck:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        self.layers = nnx.List(conv_norm(*shape, rngs) for shape in shapes)
        keeps_shape = (inputs, stride) == (self.outputs, 1)
        self.shortcut = None if keeps_shape else conv_norm(inputs, self.outputs, 1, stride, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.layers[0](x)
        for layer in self.layers[1:]:
            y = layer(nnx.relu(y))
        return nnx.relu(y + (x if self.shortcut is None else self.shortcut(x)))


class ResNet(nnx.Module):
    def __init__(
        self, depths: Sequence[int], bottleneck: bool, classes: int, rngs: nnx.Rngs
    ) -> None:
        self.stem = conv_norm(3, 64, 7, 2, rngs)
        blocks, channels = [], 64
        for stage, depth in enumerate(depths):
            for number in range(depth):
                stride = 2 if stage and not number else 1
                blocks.append(Block(channels, 64 << stage, stride, bottleneck, rngs))
                channels = blocks[-1].outputs
        self.blocks = nnx.Sequential(*blocks)
        self.head = nnx.Linear(channels, classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.max_pool(nnx.relu(self.stem(x)), (3, 3), (2, 2), [(1, 1), (1, 1)])
        return self.head(self.blocks(x).mean((1, 2)))
