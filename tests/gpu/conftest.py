"""What must hold on GPUs: on stand-ins in `make stand-in`, and on real ones in `make gpu`.

A stand-in's kernels do nothing, so values are compared on real GPUs only.
"""

import jax
import pytest
import torch

collect_ignore_glob = [] if torch.cuda.is_available() else ["test_*.py"]


@pytest.fixture(autouse=True)
def keeps_gpu_and_stream():
    assert jax.default_backend() == "gpu"
    before = torch.cuda.current_device(), torch.cuda.current_stream()
    yield
    after = torch.cuda.current_device(), torch.cuda.current_stream()
    torch.cuda.set_device(before[0])
    assert after == before
