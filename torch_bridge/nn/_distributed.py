"""`torch.nn.parallel.DistributedDataParallel`, with each rank's work done in JAX."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from torch_bridge.nn._execute import DeviceSplit, Ranks, rank_group, require_jax_on_gpus
from torch_bridge.nn._part import is_in_backward
from torch_bridge.nn._routing import Router, router_for


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """Torch's wrapper for `torchrun`, with the module in JAX and batch norm across all ranks.

    The result is that of torch's class after `nn.SyncBatchNorm.convert_sync_batchnorm`, on a CPU
    too. Each rank has its own rows, outputs and loss, and gradients are averaged. In training mode,
    the statistics of every batch norm layer span all ranks, each counted by its number of values.
    Ranks may differ in rows and in image size. Under `join`, those that still have batches count.

    Each rank computes on one device. The first wrapper starts `jax.distributed` from the process
    group, and gives JAX the rank's GPU alone. If JAX has started already, the statistics go through
    the hosts instead. Where `forward` cannot be captured, it falls back as in `DataParallel`.

    Args:
        module: Any torch module, on its rank's GPU if it is to use one.
        *args: Those of torch's class, as are `**kwargs`.
        strict: Whether to raise, with the reason, if a part with weights would run in torch.
    """

    #: The ranks that have batches left, under `join`.
    _present: tuple[int, ...] = ()

    def __init__(self, module: nn.Module, *args: Any, strict: bool = False, **kwargs: Any) -> None:
        router = router_for(module, strict)
        super().__init__(module, *args, **kwargs)
        self._router = router
        rank_group(self.process_group, module)

    @functools.cached_property
    def _router(self) -> Router:
        """For one of torch's wrappers whose class was changed to this one."""
        return router_for(self.module, False)

    def explain(self) -> str:
        """Says what this rank ran in JAX and what in torch, as `torch_bridge.nn.explain` does."""
        return self._router.history.report()

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Torch's steps, around this rank's call in JAX."""
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(DistributedDataParallel.forward)(self, *inputs, **kwargs)
        is_alone, owes_broadcast = self._needs_no_other_rank(), self.require_forward_param_sync
        self.require_forward_param_sync = owes_broadcast and not is_alone
        try:
            inputs, kwargs = self._pre_forward(*inputs, **kwargs)
            return self._post_forward(self._run_ddp_forward(*inputs, **kwargs))
        finally:
            if is_alone:  # the next training step makes it, with all ranks
                self.require_forward_param_sync = owes_broadcast

    def _needs_no_other_rank(self) -> bool:
        """Whether this is an evaluation, with buffers that are equal on all ranks already.

        Torch's class would broadcast them first, and so hang if one rank evaluates alone.
        """
        if torch.is_grad_enabled() or self._join_config.enable:
            return False
        return not any(one.training or _has_own_buffers(one) for one in self.module.modules())

    def _run_ddp_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self.device_type == "cuda":
            require_jax_on_gpus()
        group = rank_group(self.process_group, self.module)
        ranks = Ranks(group, self._present if self._join_config.enable else group.axis.members)
        split = DeviceSplit((group.device,), self.dim, 0, ranks)
        try:
            return self._router.run(self.module, (inputs, kwargs), split)
        except Exception:
            # A checkpoint ends its recomputation with an exception.
            if ranks.share_statistics_in(self.module) and not is_in_backward():
                group.hang_up()
            raise

    def _check_global_requires_backward_grad_sync(self, is_joined_rank: bool) -> bool | None:
        """Under `join`, every rank comes here before each forward pass, also one that has ended."""
        group = rank_group(self.process_group, self.module)
        members = torch.tensor(group.axis.members)
        is_present = (members == dist.get_rank()).int() * (not is_joined_rank)
        is_present = group.sum_on_hosts(group.axis.members, is_present)
        self._present = tuple(members[is_present.bool()].tolist())
        return super()._check_global_requires_backward_grad_sync(is_joined_rank)  # type: ignore[no-untyped-call]

    def _passing_sync_batchnorm_handle(self, module: nn.Module) -> None:
        """Torch's refuses `SyncBatchNorm` on a CPU."""


def _has_own_buffers(layer: nn.Module) -> bool:
    """Whether it has any besides statistics that span all ranks."""
    names = {name for name, _ in layer.named_buffers(recurse=False)}
    if isinstance(layer, _BatchNorm) and getattr(layer, "process_group", None) is None:
        names -= {"running_mean", "running_var", "num_batches_tracked"}
    return bool(names)
