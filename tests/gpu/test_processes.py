"""What is settled when a process starts: memory, platforms, builds and the number of GPUs."""

import json

import pytest
from gpu.support import ROOT, needs_counters, needs_two_gpus, output_of

ONE_CALL = """
from torch_bridge.nn import DataParallel
model = DataParallel(torch.nn.Linear(3, 2).cuda())
model(torch.ones(8, 3).cuda()).sum().backward()
"""
SHARE_TAKEN = """
free, total = torch.cuda.mem_get_info()
print(f"taken: {1 - free / total:.1f}")
"""
TRAINER_ALONE = """
import jaxsync, optax, torch
trainer = jaxsync.Trainer(torch.nn.Linear(3, 2).cuda(), optax.sgd(0.1), lambda m, x: m(x))
"""


@pytest.mark.parametrize(
    "script",
    [
        "import torch" + ONE_CALL,
        "import jax, torch, jaxsync; jax.devices()" + ONE_CALL,
        "import jax, torch_bridge, torch; jax.devices()" + ONE_CALL,
        TRAINER_ALONE,
    ],
    ids=["wrapper", "jaxsync first", "bridge first", "trainer"],
)
def test_torch_keeps_most_of_the_memory(script):
    assert float(output_of("-c", script + SHARE_TAKEN).split("taken: ")[1]) <= 0.2


@pytest.mark.parametrize(
    ("setting", "share"),
    [({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, 0.75), ({"XLA_CLIENT_MEM_FRACTION": ".5"}, 0.5)],
)
def test_the_users_own_memory_setting_holds(setting, share):
    output = output_of("-c", "import torch" + ONE_CALL + SHARE_TAKEN, **setting)
    assert float(output.split("taken: ")[1]) == pytest.approx(share, abs=0.11)


def test_jax_needs_no_cpu_backend(tmp_path):
    script = "import torch" + ONE_CALL + TRAINER_ALONE + "trainer.step(torch.ones(8, 3).cuda())"
    script += f"; trainer.save({str(tmp_path)!r}); trainer.restore({str(tmp_path)!r})"
    on_cpu = "\nDataParallel(torch.nn.Linear(3, 2))(torch.ones(8, 3)).sum().backward()"
    assert "ran in JAX" in output_of(
        "-c", f"{script}{on_cpu}\nprint(model.explain())", JAX_PLATFORMS="cuda"
    )


def test_a_torch_without_gpus_works_through_the_host():
    script = """
import torch
torch.cuda.is_available = lambda: False
from torch_bridge.nn import DataParallel
model = DataParallel(torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)))
model(torch.ones(8, 3)).sum().backward()
print(model.explain(), model.module[0].weight.grad.device)
"""
    output = output_of("-c", script, JAX_PLATFORMS="cuda")
    assert "All of Sequential ran in JAX" in output and output.endswith("cpu\n")


FULL_FIRST_GPU = """
import jaxsync, optax, torch, torch_bridge
from torch_bridge.nn import DataParallel

class Wide(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(64, 2**16), torch.nn.Linear(2**16, 64)

    def forward(self, x):
        return self.down(self.up(x).sin()).square().mean()

net, x = Wide().cuda(), torch.ones(2**12 * torch.cuda.device_count(), 64).cuda()
trainer = jaxsync.Trainer(net, optax.sgd(0.1), lambda model, x: model(x))
model = DataParallel(net)
steps = lambda: model(x).backward(), lambda: trainer.step(x)
held = [torch.empty(2**26, device="cuda") for _ in range(torch.cuda.mem_get_info()[0] // 2**28 - 2)]
for step in steps:
    try:
        step()
    except torch.OutOfMemoryError as error:
        print(error)
del held  # torch keeps that memory in its cache
for step in steps:
    step()
print("steps:", trainer.steps)
"""


@needs_two_gpus
def test_one_full_gpu_raises_and_the_run_can_go_on():
    output = output_of("-c", FULL_FIRST_GPU)
    assert output.count("CUDA out of memory. The program needs") == 2 and "steps: 1" in output


def test_a_module_on_a_gpu_is_not_computed_on_the_cpu_unasked():
    script = f"""
import sys, torch
sys.modules["jax_plugins.xla_cuda12"] = sys.modules["jax_plugins.xla_cuda13"] = None
try:
    exec({ONE_CALL!r})
except RuntimeError as error:
    print(error)
"""
    assert 'pip install ".[torch,cuda13]"' in output_of("-c", script, JAX_PLATFORMS="")
    assert "pip install" not in output_of("-c", script, JAX_PLATFORMS="cpu")


@needs_counters
@pytest.mark.parametrize("gpus", [2, 8])
def test_a_warm_step_copies_little_and_never_waits(gpus):
    output = output_of(
        ROOT / "tests/gpu/count_calls.py", "--json", "small", "deep", "text", gpus=gpus
    )
    counts = json.loads(output.splitlines()[-1])
    assert counts["small"]["ours"]["peer_copies"] == counts["deep"]["ours"]["peer_copies"]
    for model in counts.values():
        assert 0 < model["ours"]["peer_copies"] <= 10 * gpus
        assert model["ours"]["gathered"] == 0
        for name in ("host_reads", "device_syncs"):
            assert model["ours"][name] <= model["torch"][name]


def test_the_segmentation_example_runs_to_its_end():
    output = output_of(ROOT / "examples/segmentation.py", "--epochs", 1)
    assert "jaxsync: held-out mIoU" in output and "ran in torch" not in output
