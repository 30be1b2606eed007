"""Synchronized batch norm with Flax's conventions."""

from typing import Any

import jax
from flax import nnx

from jaxsync._core import AXIS, AxisName
from jaxsync._norm.functional import batch_norm


class SyncBatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm` with the statistics of the whole batch, on all devices.

    It takes that layer's keywords and has its variables: channels last, `momentum` weighs the old
    value, and the running variance is biased. `use_fast_variance` is accepted and changes nothing,
    since the variance here is both accurate and one collective.

    Args:
        num_features: The size of the feature axis.
        axis_name: The mapped axis to synchronize over, or None for each device's own statistics.
        rngs: Needed only for random initializers.

    Examples:
        >>> layer = SyncBatchNorm(3)
        >>> layer(jax.numpy.ones((4, 8, 8, 3))).shape
        (4, 8, 8, 3)
    """

    def __init__(
        self,
        num_features: int,
        *,
        axis_name: AxisName = AXIS,
        rngs: nnx.Rngs | None = None,
        **options: Any,
    ) -> None:
        rngs = nnx.Rngs(0) if rngs is None else rngs
        super().__init__(num_features, axis_name=axis_name, rngs=rngs, **options)  # type: ignore[arg-type]

    def __call__(
        self, x: Any, use_running_average: bool | None = None, *, mask: jax.Array | None = None
    ) -> jax.Array:
        name = f"{type(self).__name__}({self.num_features})"
        if use_running_average is None:
            use_running_average = self.use_running_average
        if use_running_average is None:
            raise ValueError(
                f"{name} has no mode. Pass `use_running_average` to its constructor or its call, "
                "or call `train()` or `eval()` on the model."
            )
        scale, bias = (None if param is None else param[...] for param in (self.scale, self.bias))
        x, mean, var, scale, bias = self.promote_dtype(
            (x, self.mean[...], self.var[...], scale, bias), dtype=self.dtype
        )
        y, batch = batch_norm(
            x,
            scale,
            bias,
            statistics=(mean, var) if use_running_average else None,
            feature_axes=self.axis,
            mask=mask,
            epsilon=self.epsilon,
            axis_name=self.axis_name,
            axis_index_groups=self.axis_index_groups,
            name=name,
        )
        if batch is not None:
            running = batch.blend(self.mean[...], self.var[...], 1 - self.momentum)
            self.mean.set_value(running[0])
            self.var.set_value(running[1])
        return y
