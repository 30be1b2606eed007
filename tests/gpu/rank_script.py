"""Two ranks on NCCL, each with its own GPU and image size."""

import copy
import os

import jax
import torch
import torch.distributed as dist
from bridge.nn.pooled import Residual
from gpu.stand_in.counters import IS_STAND_IN
from gpu.support import assert_alike, assert_in_jax
from torch import nn

from torch_bridge.nn import DistributedDataParallel

gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
dist.init_process_group("nccl")
torch.manual_seed(0)
torch.backends.cudnn.allow_tf32 = False
net = nn.SyncBatchNorm.convert_sync_batchnorm(Residual()).cuda()
# A stand-in's collectives move nothing, so torch could neither check the ranks' weights nor, in
# the step after the first that averages, agree on new buckets.
options = {"device_ids": [gpu], "init_sync": False, "forward_sync_buffers": False}
ours = DistributedDataParallel(copy.deepcopy(net), **options)
theirs = nn.parallel.DistributedDataParallel(net.train(not IS_STAND_IN), **options)
assert [device.local_hardware_id for device in jax.local_devices()] == [gpu]
assert jax.device_count() == jax.process_count() == 2

x, results = torch.randn(2 + gpu, 2, 4, 5 + gpu).cuda(), []
for model in (ours, theirs):
    with model.no_sync():
        model(x).sum().backward()
    (y := model(x)).square().mean().backward()
    results.append([y, *(p.grad for p in model.parameters()), *model.buffers()])
assert_alike(*results, rtol=1e-3, atol=1e-4)
assert_in_jax(ours)
assert torch.cuda.current_device() == gpu
dist.destroy_process_group()
print(f"rank {gpu} passed", flush=True)
