"""Synchronized batch norm for Flax Linen."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.dtypes import canonicalize_dtype
from numpy.lib.array_utils import normalize_axis_tuple

from jaxsync._core import AXIS, AxisName
from jaxsync._norm.functional import batch_norm


class SyncBatchNorm(nn.BatchNorm):
    """`flax.linen.BatchNorm` with the statistics of the whole batch, on all devices.

    It has that layer's fields, call and variables. Unnamed, it is called `BatchNorm_0` and so on,
    so a model's checkpoints are the same with either layer. `use_fast_variance` changes nothing.

    Examples:
        >>> layer, x = SyncBatchNorm(use_running_average=False), jnp.ones((4, 3))
        >>> variables = layer.init(jax.random.key(0), x)
        >>> y, updates = layer.apply(variables, x, mutable="batch_stats")
    """

    axis_name: str | None = AXIS

    @nn.compact
    def __call__(
        self, x: Any, use_running_average: bool | None = None, *, mask: jax.Array | None = None
    ) -> jax.Array:
        return _normalize(self, self.axis_name, x, use_running_average, mask=mask)


# Linen names a layer's variables after its class.
SyncBatchNorm.__name__ = "BatchNorm"


is_synchronizing = ContextVar("is_synchronizing", default=False)


@contextlib.contextmanager
def synchronizing(axis_name: AxisName) -> Iterator[None]:
    """Synchronizes every plain Linen batch norm that is called inside it."""

    def reroute(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if is_plain_call(context):
            return _normalize(context.module, axis_name, *args, **kwargs)
        return call(*args, **kwargs)

    token = is_synchronizing.set(True)
    try:
        with nn.intercept_methods(reroute):
            yield
    finally:
        is_synchronizing.reset(token)


def is_plain_call(context: Any) -> bool:
    """Whether an intercepted method is `linen.BatchNorm.__call__`, also through `super()`."""
    return inspect.unwrap(context.orig_method.func) is inspect.unwrap(nn.BatchNorm.__call__)


def _normalize(
    layer: nn.BatchNorm,
    axis_name: AxisName,
    x: Any,
    use_running_average: bool | None = None,
    *,
    mask: jax.Array | None = None,
) -> jax.Array:
    """The synchronized call of any Linen batch norm."""
    use_running_average = nn.merge_param(
        "use_running_average", layer.use_running_average, use_running_average
    )
    axes = sorted(normalize_axis_tuple(layer.axis, x.ndim))
    shape = [x.shape[axis] for axis in axes]
    running_dtype = jnp.float32 if layer.force_float32_reductions else layer.param_dtype
    mean = layer.variable("batch_stats", "mean", jnp.zeros, shape, running_dtype)
    var = layer.variable("batch_stats", "var", jnp.ones, shape, running_dtype)
    scale = bias = None
    if layer.use_scale:
        scale = layer.param("scale", layer.scale_init, shape, layer.param_dtype)
    if layer.use_bias:
        bias = layer.param("bias", layer.bias_init, shape, layer.param_dtype)
    dtype = canonicalize_dtype(x, scale, bias, dtype=layer.dtype)
    y, batch = batch_norm(
        jnp.asarray(x, jnp.promote_types(x.dtype, dtype)),
        scale,
        bias,
        statistics=(mean.value, var.value) if use_running_average else None,
        feature_axes=axes,
        mask=mask,
        epsilon=layer.epsilon,
        axis_name=None if layer.is_initializing() else axis_name,
        axis_index_groups=layer.axis_index_groups,
        name="/".join(layer.path) or "SyncBatchNorm",
    )
    if batch is not None and not layer.is_initializing():
        mean.value, var.value = batch.blend(mean.value, var.value, 1 - layer.momentum)
    return y.astype(dtype)
