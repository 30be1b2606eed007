"""Synchronized batch norm with PyTorch's conventions, as NNX modules."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxsync._core import AXIS, AxisName
from jaxsync._norm.functional import EpsMode, batch_norm, check_eps_mode
from jaxsync._norm.statistics import Moments


class _SynchronizedBatchNorm(nnx.Module):
    """Channels come first, `momentum` weighs the new value, and the running variance is unbiased.

    Args:
        num_features: The size of axis 1.
        eps: Keeps the variance away from zero.
        momentum: None keeps a cumulative average.
        affine: Whether to learn a `weight` and a `bias`.
        track_running_stats: If false, eval mode uses the batch's statistics too.
        bias: If false, an affine layer has only a `weight`.
        eps_mode: `"clamp"` uses `max(var, eps)`, as Synchronized-BatchNorm-PyTorch does.
        axis_name: The mapped axis to synchronize over, or None for each device's own statistics.
        dtype: Of the variables. By default float32, or float64 when JAX has x64 on.
    """

    _ranks: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
        eps_mode: EpsMode = "plus",
        axis_name: AxisName = AXIS,
        dtype: DTypeLike | None = None,
    ) -> None:
        check_eps_mode(eps_mode)
        self.num_features = num_features
        self.eps = eps
        self.momentum = momentum
        self.affine = affine
        self.track_running_stats = track_running_stats
        self.eps_mode = eps_mode
        self.axis_name = axis_name
        self.use_running_average = False  # the name that NNX's `train` and `eval` set

        def variable(kind: type, value: jax.Array, wanted: bool) -> Any:
            return nnx.data(kind(value) if wanted else None)

        tracked = track_running_stats
        self.weight = variable(nnx.Param, jnp.ones(num_features, dtype), affine)
        self.bias = variable(nnx.Param, jnp.zeros(num_features, dtype), affine and bias)
        self.running_mean = variable(nnx.BatchStat, jnp.zeros(num_features, dtype), tracked)
        self.running_var = variable(nnx.BatchStat, jnp.ones(num_features, dtype), tracked)
        self.num_batches_tracked = variable(nnx.BatchStat, jnp.zeros((), int), tracked)

    @property
    def training(self) -> bool:
        return not self.use_running_average

    def train(self, mode: bool = True, **attributes: object) -> "_SynchronizedBatchNorm":
        self.set_attributes(use_running_average=not mode, raise_if_not_found=False, **attributes)  # type: ignore[arg-type]
        return self

    def eval(self, **attributes: object) -> "_SynchronizedBatchNorm":
        return self.train(False, **attributes)

    def set_view(self, use_running_average: bool | None = None) -> None:
        """Lets `nnx.view` set the mode."""
        if use_running_average is not None:
            self.use_running_average = use_running_average

    def __call__(self, input: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
        """Normalizes `input`, counting only the values where `mask` is true."""
        name = f"{type(self).__name__}({self.num_features})"
        x = jnp.asarray(input)
        if x.ndim not in self._ranks or x.shape[1] != self.num_features:
            ranks = " or ".join(f"{rank}D" for rank in self._ranks)
            raise ValueError(
                f"{name} expected {ranks} input with {self.num_features} channels along axis 1 "
                f"(got {x.ndim}D input of shape {x.shape})."
            )
        has_statistics = self.running_mean is not None
        frozen = has_statistics and not self.training
        y, batch = batch_norm(
            x,
            *(None if param is None else param[...] for param in (self.weight, self.bias)),
            statistics=(self.running_mean[...], self.running_var[...]) if frozen else None,
            feature_axes=1,
            mask=mask,
            epsilon=self.eps,
            eps_mode=self.eps_mode,
            axis_name=self.axis_name,
            min_count=2,
            name=name,
        )
        if batch is not None and has_statistics and self.track_running_stats:
            self._track(batch)
        return y

    def _track(self, batch: Moments) -> None:
        batches = self.num_batches_tracked[...] + jnp.any(batch.count > 0)
        cumulative = 1 / jnp.maximum(batches, 1).astype(batch.var.dtype)
        rate = cumulative if self.momentum is None else self.momentum
        mean, var = batch.blend(self.running_mean[...], self.running_var[...], rate, unbiased=True)
        self.running_mean.set_value(mean)
        self.running_var.set_value(var)
        self.num_batches_tracked.set_value(batches)


class SynchronizedBatchNorm1d(_SynchronizedBatchNorm):
    """`torch.nn.BatchNorm1d` over all devices, for input of shape `(N, C)` or `(N, C, L)`."""

    _ranks = (2, 3)


class SynchronizedBatchNorm2d(_SynchronizedBatchNorm):
    """`torch.nn.BatchNorm2d` over all devices, for input of shape `(N, C, H, W)`."""

    _ranks = (4,)


class SynchronizedBatchNorm3d(_SynchronizedBatchNorm):
    """`torch.nn.BatchNorm3d` over all devices, for input of shape `(N, C, D, H, W)`."""

    _ranks = (5,)
