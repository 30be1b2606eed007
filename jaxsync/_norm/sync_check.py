"""Refuses to train a plain Flax batch norm.

It takes its variance as a difference of two large sums, and in code that addresses devices it sees
only one device's rows, padding included.
"""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

import flax.linen as nn
from flax import nnx

from jaxsync._model import Path, dotted
from jaxsync._norm import flax_norm, linen_norm


def refuse_plain_batch_norm(model: Any, changed: Collection[Path]) -> None:
    for path, node in nnx.iter_graph(model):
        is_plain = isinstance(node, nnx.BatchNorm) and not isinstance(node, flax_norm.SyncBatchNorm)
        if is_plain and (*path, "mean") in changed:
            raise _unsynchronized(dotted(path), "nnx.BatchNorm", "jaxsync.SyncBatchNorm")


def refusing_plain_linen_batch_norm() -> AbstractContextManager[None]:
    def refuse(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if linen_norm.is_plain_call(context) and not linen_norm.is_synchronizing.get():
            given = args[1] if len(args) > 1 else kwargs.get("use_running_average")
            if not (given or layer.use_running_average or layer.is_initializing()):
                path = "/".join(layer.path)
                raise _unsynchronized(path, "linen.BatchNorm", "jaxsync.linen.SyncBatchNorm")
        return call(*args, **kwargs)

    return nn.intercept_methods(refuse)


def _unsynchronized(path: str, plain: str, synchronized: str) -> ValueError:
    return ValueError(
        f"`{path or 'The model'}` is a plain `{plain}` in training mode, and only a synchronized "
        "batch norm is trained here. Call `model = jaxsync.convert_model(model)`, or use "
        f"`{synchronized}`, with `axis_name=None` if each device should keep to itself."
    )
