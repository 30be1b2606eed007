import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gpu.stand_in.counters import IS_STAND_IN
from torch import nn

from torch_bridge.nn import DataParallel

ROOT = Path(__file__).parents[2]
GPUS = torch.cuda.device_count()
needs_two_gpus = pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
needs_counters = pytest.mark.skipif(not IS_STAND_IN, reason="only a stand-in counts its calls")


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Linear(5, 3))


def assert_in_jax(model):
    assert str(model.explain()).startswith("All of") and "torch" not in str(model.explain())
    assert "repeated" not in str(model.explain())


def assert_alike(found, expected, **tolerances):
    """In device, shape and dtype, and on real GPUs in value."""
    if IS_STAND_IN:
        describe = lambda x: x if x is None else (x.device, x.shape, x.dtype)  # noqa: E731
        assert list(map(describe, found)) == list(map(describe, expected))
    else:
        torch.testing.assert_close(found, expected, **tolerances)


def assert_like_the_bare_module(net, loop, wrapper=DataParallel, **tolerances):
    """`loop` takes a model, and returns tensors. Gives back the wrapper."""
    model, results = wrapper(copy.deepcopy(net.cuda())), []
    for each in (model, net):
        torch.manual_seed(1)
        returned = loop(each)
        results.append([*returned, *(p.grad for p in each.parameters()), *each.buffers()])
    assert_alike(*results, **tolerances)
    return model


def output_of(*args, gpus=None, **settings):
    """Of a new Python process, in which none of JAX's memory settings is inherited."""
    inherited = {name: x for name, x in os.environ.items() if not name.startswith("XLA_PYTHON")}
    paths = [ROOT, ROOT / "tests", settings.pop("path", ""), os.environ.get("PYTHONPATH")]
    settings["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    settings |= {"STAND_IN_GPUS": str(gpus)} if gpus else {}
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        env=inherited | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=500,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout
