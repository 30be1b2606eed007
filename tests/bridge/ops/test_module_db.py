"""One sample each from some of torch's `module_db`. `module_db_sweep.py` runs all of it."""

import pytest
from bridge.module_db_sweep import samples

pytestmark = [pytest.mark.usefixtures("x64")]

QUICK = [
    "BatchNorm3d",
    "Bilinear",
    "CTCLoss",
    "GRUCell",
    "InstanceNorm1d",
    "LazyConvTranspose2d",
    "LocalResponseNorm",
    "MultiheadAttention",
    "PReLU",
    "RNN",
    "TransformerDecoderLayer",
    "TransformerEncoderLayer",
]


@pytest.mark.parametrize("name", QUICK)
@pytest.mark.sweep
def test_one_sample_in_each_mode(name):
    checks = dict(samples(name, limit=1))
    assert checks
    for check in checks.values():
        check()
