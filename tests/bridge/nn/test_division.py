"""The devices divide a part's work, wherever its inputs have their rows."""

import pytest
import torch
from bridge.bridge_support import Lambda, randn
from bridge.nn.wrapper_support import assert_same, steps
from torch import nn

from torch_bridge.nn import DataParallel


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3))


def in_torch(join):
    """A model that calls its part on what `join` makes of its inputs."""

    def forward(self, *inputs):
        batch = join(*inputs)
        return self.part(batch) * batch.max().item()

    return lambda: Lambda(forward, part=convolutions())


def recurrent():
    return Lambda(lambda self, x: self.rnn(x)[0], rnn=nn.LSTM(3, 4))


def scaled():
    return Lambda(lambda self, scale, x: self.net(x) * scale.sum(), net=convolutions())


IMAGES = randn(6, 3, 6, 6)
CASES = {
    "a list of images": (in_torch(torch.stack), [list(IMAGES[:4])]),
    "regions of three images": (in_torch(lambda x, y: y[:5]), [IMAGES[:3], IMAGES]),
    "time before rows": (recurrent, [randn(5, 6, 3)]),
    "a first input without rows": (scaled, [randn(2), IMAGES[:5]]),
}


def multiplications(model):
    """Those of one device in the forward pass, as XLA counts them."""
    (executable,) = model._router.last_use
    return executable._forward._run.cost_analysis()["flops"]


@pytest.mark.parametrize("case", CASES)
def test_three_devices_each_do_a_part(case, falls_back):
    if case in ("a list of images", "regions of three images"):
        falls_back("depends on the values")
    build, inputs = CASES[case]
    model = assert_same(build, steps(*inputs))
    alone = DataParallel(model.module, [0])
    alone(*inputs)
    assert multiplications(model) < 0.65 * multiplications(alone)
    assert "repeated" not in model.explain()


def test_work_without_rows_is_reported(caplog):
    def forward(self, x):
        return x @ self.encoder(self.prompts.weight).T

    def build():
        return Lambda(forward, prompts=nn.Embedding(8, 16), encoder=nn.Linear(16, 3))

    model = assert_same(build, steps(randn(4, 3)))
    assert "Every device repeated most of it." in model.explain()
    assert len(caplog.records) == 1 and "80% of its products have no rows" in caplog.text
