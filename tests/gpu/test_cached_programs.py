"""Programs for GPUs come back from the cache, and leave the current GPU as it was."""

import gc

import jax
import numpy as np
import torch
from gpu.support import needs_two_gpus

import jaxsync
import torch_bridge.nn

pytestmark = needs_two_gpus


def test_a_step_and_the_wrapper_are_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXSYNC_CACHE", str(tmp_path))
    x, counts = torch.ones(6, 3, 8, 8, device="cuda"), []

    def note(event, duration, fun_name="", **_):
        if "backend_compile" in event and fun_name in ("jit(on_device)", "jit(_recycling)"):
            counts[-1] += 1

    def new_net():
        return torch.nn.Sequential(torch.nn.Conv2d(3, 5, 3), torch.nn.BatchNorm2d(5)).cuda()

    def run():
        torch_bridge.nn.DataParallel(new_net(), strict=True)(x).sum().backward()
        optimizer = torch.optim.Adam((net := new_net()).parameters())
        np.asarray(jaxsync.Trainer(net, optimizer, lambda m, x: m(x) ** 2).step(x).loss)
        assert torch.cuda.current_device() == 0

    jax.monitoring.register_event_duration_secs_listener(note)
    for _ in range(2):
        counts.append(0), run(), gc.collect()
    jax.monitoring.unregister_event_duration_listener(note)
    assert counts == [3, 0]
