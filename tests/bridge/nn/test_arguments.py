"""A batch that is a dict: `forward` edits it, and it holds the names of its files."""

import pytest
import torch
from bridge.bridge_support import Lambda, randn
from bridge.nn.wrapper_support import assert_same, in_jax, weighted_sum
from torch import nn

from torch_bridge.nn import DataParallel

X = randn(4, 3)
CURRENT = {}


def assert_same_on_batches(forward, count=2, names=list, make=dict):
    def program(model, net):
        seen = []
        for step in range(count):
            files = names(f"{'x' * step}{row}.png" for row in range(4))
            batch = make(x=X + step, extra=X - step, files=files)
            seen.append([output := model(batch), batch, list(batch)])
            weighted_sum([output, batch]).backward()
        return seen

    return assert_same(lambda: Lambda(forward, layer=nn.Linear(3, 3)), program)


@pytest.mark.parametrize("names", [list, tuple])
def test_edits_reach_the_caller_and_unread_names_do_not_matter(names):
    def forward(self, batch):
        batch["x"] = batch["x"].relu()
        batch["features"] = self.layer(batch["x"] + batch.pop("extra"))
        return batch["features"] / len(batch["files"])

    model = assert_same_on_batches(forward, 7, names)
    assert "7 calls in JAX; " in model.explain()


def _storing(self, batch):
    batch["first"] = batch["files"][0]
    return self.layer(batch["x"])


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, b: self.layer(b["x"]) * (b["files"][0] == "0.png"),
        lambda self, b: self.layer(b["x"]) * (type(b["files"][0]) is str and len(b["files"][0])),
        lambda self, b: (self.layer(b["x"]), "".join(b["files"])),
        _storing,
    ],
    ids=["compared", "after a test of their type", "joined", "stored"],
)
def test_names_that_are_read_do_matter(forward):
    assert in_jax(assert_same_on_batches(forward)) == ["(top)"]


def test_a_deeper_edit_is_left_to_torch(falls_back):
    def forward(self, batch):
        batch["files"].append("seen")
        batch["files"] = None
        return self.layer(batch["x"])

    falls_back("edits a Python object")
    assert_same_on_batches(forward)


def test_an_edit_that_is_read_through_a_global(falls_back):
    def forward(self, batch):
        batch["x"] = 2 * batch["x"]
        return self.layer(CURRENT["x"])

    falls_back("also reaches")
    assert_same_on_batches(forward, 1, make=lambda **batch: CURRENT.update(batch) or CURRENT)


def test_an_edit_of_a_dict_that_holds_a_subclass(falls_back):
    class Image(torch.Tensor):
        pass

    def forward(self, batch):
        batch["x"] = 2 * batch["x"]
        return self.layer(batch["x"])

    falls_back("Image")
    assert_same_on_batches(forward, make=lambda x, **_: {"x": x.as_subclass(Image)})


def test_names_beside_a_container_that_cannot_be_rebuilt():
    class Pair(list):
        def __init__(self, first, second):
            super().__init__([first, second])

    def forward(self, pair, files):
        return self.layer(pair[0]) * pair[1]

    def program(model, net):
        return model(Pair(X, 2.0), ["0.png"])

    assert_same(lambda: Lambda(forward, layer=nn.Linear(3, 3)), program)


def test_a_config_that_the_first_call_fills_in_costs_no_call_in_torch():
    class Config:
        gain = None

        def to_dict(self):
            return vars(self)

    def forward(self, x):
        self.config.gain = self.config.gain or 3
        return self.layer(x) * self.config.gain

    net, x = Lambda(forward, layer=nn.Linear(3, 1)), torch.ones(4, 3)
    net.config, model = Config(), DataParallel(net, [0, 1])
    for gain, setting in ((3, None), (3, 3), (5, 5)):
        net.config.gain = setting
        torch.testing.assert_close(model(x), net.layer(x) * gain)
        assert net.config.gain == gain
    assert "Whole run: 3 calls in JAX; 2 compilations" in model.explain()
