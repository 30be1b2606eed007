"""Checks that torch and JAX were built for the same CUDA."""

import importlib.metadata
import sys

import jax

_INSTALL_COMMANDS = """\
  pip uninstall -y torch torchvision $(pip freeze | grep -oE '^(nvidia|jax.cuda)[^= ]*')
and then, in jaxsync's checkout, for CUDA 13:
  pip install ".[torch,cuda13]"
or for CUDA 12:
  pip install "torch<2.15" torchvision --index-url https://download.pytorch.org/whl/cu126
  pip install ".[torch,cuda12]"
To compute on the CPU instead, set JAX_PLATFORMS=cpu."""


def require_matching_cuda_builds() -> None:
    """The packages of cuDNN and NCCL for CUDA 12 and 13 overwrite each other's files.

    It reads only the packages' metadata, since after that even `import torch` may fail.
    """
    found = {"torch": _cuda_of_torch(), "JAX": _cuda_of_jax()}
    if all(found.values()) and found["torch"] != found["JAX"] and jax.config.jax_platforms != "cpu":  # type: ignore[attr-defined]
        raise cuda_build_error(
            "torch is built for CUDA {torch}, but JAX's plugin for CUDA {JAX}. They cannot run in "
            "one process.".format_map({name: " and ".join(each) for name, each in found.items()})
        )


def cuda_build_error(fault: str) -> RuntimeError:
    return RuntimeError(f"{fault} To install a matching pair, run\n{_INSTALL_COMMANDS}")


def _cuda_of_torch() -> list[str]:
    if torch := sys.modules.get("torch"):
        return torch.version.cuda.split(".")[:1] if torch.version.cuda else []
    needs = " ".join(importlib.metadata.requires("torch") or ())
    return [major for major in ("12", "13") if f"cudnn-cu{major}" in needs]


def _cuda_of_jax() -> list[str]:
    installed = importlib.metadata.distributions
    return [major for major in ("12", "13") if any(installed(name=f"jax-cuda{major}-plugin"))]
