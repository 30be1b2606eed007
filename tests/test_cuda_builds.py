"""A torch and a JAX plugin that were built for different versions of CUDA."""

import pytest
import torch
from small_run import output_of, start_python

from jaxsync.extend import require_matching_cuda_builds


def install_plugin(folder, major):
    (info := folder / f"jax_cuda{major}_plugin-0.10.2.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: jax-cuda{major}-plugin\nVersion: 0.10.2\n")


@pytest.mark.parametrize(
    ("of_torch", "plugins", "platforms", "raises"),
    [
        ("13.0", [12], None, True),
        ("12.6", [13], "cuda", True),
        ("13.0", [12, 13], None, True),
        ("13.0", [13], None, False),
        ("13.0", [12], "cpu", False),
        (None, [12], None, False),
    ],
)
def test_only_a_wrong_pair_is_refused(monkeypatch, tmp_path, of_torch, plugins, platforms, raises):
    for major in plugins:
        install_plugin(tmp_path, major)
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    monkeypatch.setattr(torch.version, "cuda", of_torch)
    monkeypatch.setattr("jax.config", type("Config", (), {"jax_platforms": platforms}))
    if not raises:
        return require_matching_cuda_builds()
    with pytest.raises(
        RuntimeError, match=rf"(?s)torch is built for CUDA {of_torch[:2]},.*pip install"
    ):
        require_matching_cuda_builds()


BEFORE_TORCH_IS_IMPORTED = """
import os, sys
sys.path.insert(0, sys.argv[1])
del os.environ["JAX_PLATFORMS"]
try:
    import torch_bridge
except RuntimeError as error:
    print(error, "torch" in sys.modules)
"""


def test_the_error_comes_before_torch_can_fail_to_load(tmp_path):
    install_plugin(tmp_path, 12)
    (info := tmp_path / "torch-2.14.1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torch\nRequires-Dist: nvidia-cudnn-cu13==9.24\n")
    output = output_of(start_python("-c", BEFORE_TORCH_IS_IMPORTED, tmp_path))
    assert "CUDA 13, but JAX's plugin for CUDA 12" in output and output.endswith("False\n")
    assert 'pip install ".[torch,cuda12]"' in output
