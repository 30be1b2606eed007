"""What must hold on GPUs: on stand-ins in `make stand-in`, and on real ones in `make gpu`.

A stand-in's kernels do nothing, so values are compared on real GPUs only.
"""

from pathlib import Path

import jax
import pytest
import torch

collect_ignore_glob = [] if torch.cuda.is_available() else ["test_*.py"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A stand-in's results are whatever their memory held, so each worker gets a fixed order."""
    for number, item in enumerate(x for x in items if x.path.parent == Path(__file__).parent):
        item.add_marker(pytest.mark.xdist_group(str(number % 2)))


@pytest.fixture(autouse=True)
def keeps_gpu_and_stream():
    assert jax.default_backend() == "gpu"
    before = torch.cuda.current_device(), torch.cuda.current_stream()
    yield
    after = torch.cuda.current_device(), torch.cuda.current_stream()
    torch.cuda.set_device(before[0])
    assert after == before
