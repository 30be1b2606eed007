"""Starts Python with torch's real CUDA build and JAX's real CUDA plugin on stand-in GPUs.

    python tests/gpu/stand_in/run.py [--gpus N] script.py ARGS

XLA compiles for an A100 of 16 GiB, memory is the host's, copies are real, and kernels do nothing.
So a run shows errors, hangs, placement, memory and counts. It never shows a value or a speed.

Each C file here replaces one of NVIDIA's libraries. A function that it lacks returns success and
writes nothing. The first call builds them, and installs the plugin, inside the environment.
"""

import argparse
import hashlib
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).parent
PACKAGES = Path(sysconfig.get_path("purelib"))
NVIDIA, TRITON = PACKAGES / "nvidia", PACKAGES / "triton/backends/nvidia"
CACHE = Path(sys.prefix, "stand-in-gpus")
JAX_VERSION = importlib.metadata.version("jaxlib")
PLUGIN = CACHE / f"plugin-{JAX_VERSION}"

#: Each library, its source, and the file and the prefix that give the names of all its functions.
LIBRARIES = [
    ("libcuda.so.1", "driver.c", NVIDIA / "cu13/include/cuda.h", "cu[A-Z]"),
    ("libcudart.so.13", "runtime.c", NVIDIA / "cu13/lib/libcudart.so.13", "(?:__)?cuda[A-Z]"),
    ("libcublasLt.so.13", "cublas.c", NVIDIA / "cu13/lib/libcublasLt.so.13", "cublasLt"),
    ("libcublas.so.13", "cublas.c", NVIDIA / "cu13/lib/libcublas.so.13", "cublas"),
    ("libcudnn.so.9", "cudnn.c", NVIDIA / "cudnn/lib/libcudnn.so.9", "cudnn"),
    ("libnccl.so.2", "nccl.c", NVIDIA / "nccl/lib/libnccl.so.2", "p?nccl"),
    (
        "libnvidia-ml.so.1",
        "nvml.c",
        PLUGIN / "jax_plugins/xla_cuda13/xla_cuda_plugin.so",
        "nvml[A-Z]",
    ),
]
#: Those whose users ask for each function under the library's name as its version.
VERSIONED = ("libcudart", "libcublas", "libcudnn")


def missing() -> str | None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "x86-64 Linux"
    if not shutil.which("gcc"):
        return "gcc"
    if not ((NVIDIA / "cu13").exists() and TRITON.exists()):
        return "torch's build for CUDA 13"
    return None


def output_of(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=-1, text=True).stdout


def names_in(path: Path, prefix: str) -> set[str]:
    if not path.is_relative_to(NVIDIA) or path.suffix == ".h":  # it only mentions them
        return set(re.findall(rf"\b{prefix}\w+", output_of("strings", path)))
    return defined_in(path, prefix)


def defined_in(path: Path, prefix: str = "") -> set[str]:
    symbols = output_of("nm", "--defined-only", "-g" if path.suffix == ".o" else "-D", path)
    return set(re.findall(rf" [TW] ({prefix}\w*)", symbols))


def build(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    headers = [*NVIDIA.glob("*/include"), TRITON / "include"]
    own, rest = folder / "own.o", folder / "rest.c"
    for name, source, names, prefix in LIBRARIES:
        includes = (f"-isystem{path}" for path in headers)
        output_of("gcc", "-std=gnu2x", "-O1", "-fPIC", *includes, "-c", HERE / source, "-o", own)
        lacking = sorted(names_in(names, prefix) - defined_in(own))
        aliases = (f'int {each}(void) __attribute__((alias("succeed")));' for each in lacking)
        rest.write_text("\n".join(["static int succeed(void) { return 0; }", *aliases]))
        links = [] if source == "driver.c" else [folder / "libcuda.so.1"]
        links += ["-Wl,--default-symver"] * name.startswith(VERSIONED)
        links += [f"-Wl,-soname,{name}", "-o", folder / name]
        output_of("gcc", "-shared", "-fPIC", own, rest, *links)
    # XLA needs an assembler and the math library, and torch's Triton has both.
    for target, link in [("bin/ptxas", "bin"), ("lib/libdevice.10.bc", "nvvm/libdevice")]:
        (folder / link).mkdir(parents=True, exist_ok=True)
        output_of("ln", "-sf", TRITON / target, folder / link)
    (folder / "built").touch()


def environment(gpus: int) -> dict[str, str]:
    if not PLUGIN.exists():
        parts = (f"jax-cuda13-{part}=={JAX_VERSION}" for part in ("plugin", "pjrt"))
        output_of(sys.executable, "-m", "pip", "install", "--no-deps", "--target", PLUGIN, *parts)
    sources = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.*")))
    folder = CACHE / hashlib.sha256(sources).hexdigest()[:12]
    if not (folder / "built").exists():
        build(folder)
    flags = f"--xla_gpu_cuda_data_dir={folder} --xla_gpu_autotune_level=0"
    paths = [HERE / "startup", PLUGIN, *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"JAX_PLATFORMS": "cuda,cpu", "TF_CPP_MIN_LOG_LEVEL": "3", **os.environ} | {
        "STAND_IN_GPUS": str(gpus),
        "LD_PRELOAD": " ".join(str(folder / name) for name, *_ in LIBRARIES),
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        "XLA_FLAGS": f"{flags} --xla_gpu_enable_command_buffer= {os.environ.get('XLA_FLAGS', '')}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--gpus", type=int, default=2, choices=range(1, 17))
    options, arguments = parser.parse_known_args()
    if need := missing():
        print(f"NOT RUN: the stand-in GPUs need {need}, which this machine lacks.")
        return
    os.execve(sys.executable, [sys.executable, *arguments], environment(options.gpus))


if __name__ == "__main__":
    main()
