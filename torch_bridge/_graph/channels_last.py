"""Keeps images channels-last from one convolution to the next.

Convolutions, pooling and batch norm work channels-last and transpose at both ends. XLA cancels two
transposes that meet, but not across the activations and sums between them. So those operators,
which do not care about the order of axes, run channels-last too.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import torch

from torch_bridge._graph.graph import Call, Value, find_nested

_WORK_CHANNELS_LAST = ("convolution", "batch_norm", "pool", "upsample")
#: Elementwise, though torch does not tag them so.
_UNTAGGED = {"hardswish", "hardsigmoid", "hardtanh", "relu6", "_to_copy", "detach", "alias"}


class ChannelsLast:
    """Which values of a program are held with axis 1 moved to the end."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.moved_values: set[Value] = set()
        self.moved_calls: set[Call] = set()
        for call in calls:
            name = call.op.__name__.partition(".")[0]
            images = [value for value in find_nested(Value, call.results) if len(value.shape) > 2]
            if any(part in name for part in _WORK_CHANNELS_LAST):
                self.moved_values.update(images)
            elif (
                (name in _UNTAGGED or torch.Tag.pointwise in getattr(call.op, "tags", ()))
                and isinstance(call.results, Value)
                and any(
                    value in self.moved_values and len(value.shape) == len(call.results.shape)
                    for value in call.inputs
                )
            ):
                self.moved_values.update(images)
                self.moved_calls.add(call)

    def read(self, value: Value, held: jax.Array, call: Call | None = None) -> jax.Array:
        """`value` in the layout that `call` takes.

        Each reader gets its own transpose, so that their gradients are summed channels-last.
        """
        rank = len(call.results.shape) if call in self.moved_calls else None
        if value in self.moved_values:
            if rank == len(value.shape):
                return held
            held = jnp.moveaxis(held, -1, 1)
        if rank is None or not value.shape:
            return held
        return jnp.moveaxis(jnp.expand_dims(held, range(rank - len(value.shape))), 1, -1)

    def shape(self, value: Value, call: Call) -> tuple[int, ...]:
        """The shape in which `call` returns `value`."""
        shape = value.shape
        return (shape[0], *shape[2:], shape[1]) if call in self.moved_calls else shape

    def hold(self, value: Value, result: jax.Array, call: Call) -> jax.Array:
        must_move = value in self.moved_values and call not in self.moved_calls
        return jnp.moveaxis(result, 1, -1) if must_move else result
