"""What converting costs, in time and memory, for ResNet-18 and for one ten times its size.

Each model is measured in a process of its own. Memory is the rise of the peak resident size, which
Linux reports.
"""

import ctypes
import re
import subprocess
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

#: Residual blocks in each of the four stages.
MODELS = {"ResNet-18": 2, "ResNet-154": 19}


def peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def measure(name: str) -> None:
    import torch
    from flax import nnx
    from torchvision.models.resnet import BasicBlock, ResNet

    import torch_bridge

    def trace(model: nnx.Module) -> None:
        nnx.eval_shape(lambda model: model(torch.zeros(2, 3, 64, 64)), model)

    trace(torch_bridge.convert(ResNet(BasicBlock, [1] * 4)))  # imports, and starts the backend
    net = ResNet(BasicBlock, [MODELS[name]] * 4)
    weights = sum(tensor.nbytes for tensor in net.state_dict().values()) / 1e6
    ctypes.CDLL(None).malloc_trim(0)  # so that memory freed earlier cannot hide a copy
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_megabytes()
    torch_bridge.convert(net)
    extra = peak_megabytes() - before

    def best_seconds(run: Callable[[], object]) -> float:
        return min(timeit.repeat(run, number=1, repeat=3))

    alone = best_seconds(lambda: torch_bridge.convert(net))
    traced = best_seconds(lambda: trace(torch_bridge.convert(net)))
    print(f"| {name} | {weights:.0f} MB | {extra:.0f} MB | {alone:.2f} s | {traced:.2f} s |")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(sys.argv[1])
    else:
        print("| Model | Weights | Extra memory | `convert` | With capture and JAX's trace |")
        print("|---" * 5 + "|", flush=True)
        for name in MODELS:
            subprocess.run([sys.executable, __file__, name], check=True)
