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
def test_last_sample(name):
    *_, (_, check) = samples(name)
    check()
