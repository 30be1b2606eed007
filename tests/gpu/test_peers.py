"""Ranks, and devices with batches of their own."""

import torch
from bridge.nn.pooled import Residual
from bridge.nn.test_peers import Scattered
from bridge.nn.torchrun import torchrun
from gpu.support import ROOT, assert_alike, assert_in_jax, needs_two_gpus

pytestmark = needs_two_gpus


def test_each_rank_takes_its_own_gpu():
    output, code = torchrun(2, ROOT / "tests/gpu/rank_script.py")
    assert code == 0 and "rank 0 passed" in output and "rank 1 passed" in output, output


def test_each_gpu_takes_its_own_image_size():
    images, results = [torch.randn(2, 2, 3, 4), torch.randn(1, 2, 5, 2)], []
    for gpus in ([0, 1], [1, 0]):
        torch.manual_seed(0)
        model = Scattered(Residual().cuda(), gpus)
        outputs = model(images)
        sum(y.square().sum() for y in outputs).backward()
        assert_in_jax(model)
        assert {x.transfers.devices[0].id for x in model._router.last_use} == {0, 1}
        results.append([*outputs, *(p.grad for p in model.parameters()), *model.buffers()])
    assert all(x.device == torch.device("cuda", 0) for x in results[0])
    assert_alike(*results, rtol=1e-3, atol=1e-4)
