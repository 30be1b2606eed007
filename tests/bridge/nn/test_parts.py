"""Models whose `forward` cannot be captured, and the parts of them that run in JAX."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from bridge.bridge_support import Lambda, randn, randomized
from bridge.nn.wrapper_support import (
    assert_same,
    block,
    in_jax,
    places,
    steps,
    torch_operators,
    weighted_sum,
)
from torch import nn
from torchvision.models.detection import FasterRCNN, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign

import torch_bridge
from torch_bridge.nn import DataParallel

X = randn(7, 3)


def detector(kind):
    backbone = nn.Sequential(Conv2dNormActivation(3, 4, stride=4), Conv2dNormActivation(4, 4, 3, 2))
    backbone.out_channels = 4
    anchors, sizes = AnchorGenerator(((8, 16),), ((1.0,),)), {"min_size": 32, "max_size": 32}
    if kind is RetinaNet:
        return RetinaNet(backbone, 3, anchor_generator=anchors, score_thresh=0.0, **sizes)
    return FasterRCNN(
        backbone,
        rpn_anchor_generator=anchors,
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
        box_head=nn.Sequential(nn.Flatten(), nn.Linear(16, 5)),
        box_predictor=Lambda(lambda s, x: s.layer(x).split([3, 12], 1), layer=nn.Linear(5, 15)),
        box_batch_size_per_image=4,
        **sizes,
    )


@pytest.mark.parametrize("kind", [RetinaNet, FasterRCNN])
def test_detectors_train_and_detect(kind, caplog, falls_back):
    falls_back("depends on the values")

    def program(model, net):
        optimizer, losses = torch.optim.SGD(net.parameters(), 1e-3, 0.9), []
        images = [randn(3, 32, 32), randn(3, 24, 32, seed=1), randn(3, 32, 20, seed=2)]
        with torch_operators() as operators:
            for step in range(3):
                counts = [1 + step, 2, 0]
                boxes = [torch.tensor([2.0, 3, 14, 17]) + randn(n, 1, seed=n).abs() for n in counts]
                targets = [{"boxes": b, "labels": torch.arange(len(b)) % 2 + 1} for b in boxes]
                optimizer.zero_grad()
                losses.append(model(images, targets))
                sum(losses[-1].values()).backward()
                optimizer.step()
            with torch.no_grad():
                found = model.eval()(images)
        assert ("convolution" in operators) == (model is net)
        assert all(len(one["boxes"]) for one in found)
        return losses, found

    model = assert_same(lambda: detector(kind), program, tolerance=1e-7)
    assert {"backbone", "head" if kind is RetinaNet else "rpn.head"} <= set(in_jax(model))
    assert len(caplog.records) == 1 and "explain(model)" in caplog.text
    assert "repeated" not in model.explain()


def test_hard_example_mining(caplog, falls_back):
    falls_back("depends on the values")

    def forward(self, x, labels):
        losses = F.cross_entropy(self.head(self.trunk(x)), labels, reduction="none")
        return losses[losses > losses.median().item()].mean()

    def build():
        return Lambda(forward, trunk=nn.Sequential(block(), block()), head=nn.Linear(3, 3))

    model = assert_same(build, steps(X, torch.arange(7) % 3, count=3))
    assert places(model) == {"(top)": "torch", "trunk": "JAX", "head": "JAX"}
    assert "test_parts.py" in model.explain() and "100%" in model.explain()
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


def test_a_model_that_runs_whole_logs_nothing(caplog):
    model = DataParallel(randomized(block()))
    assert "not run yet" in model.explain()
    model(X)
    assert model.explain().startswith("All of Sequential ran in JAX, on 8 devices")
    assert not caplog.records


def test_a_part_whose_shapes_keep_changing_stays_in_torch(compiled, falls_back):
    falls_back("depends on the values", "keep changing")

    def forward(self, x, lengths):
        return self.encoder(self.stem(x)[:, : lengths.max()])

    def build():
        encoder = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        return Lambda(forward, stem=nn.Linear(3, 2), encoder=encoder)

    @torch.no_grad()
    def program(model, net):
        outputs = [model(randn(3, 40, 3), torch.tensor([1, n, 1])) for n in [*range(1, 41)] * 2]
        assert len(compiled) <= 1 + 4
        return outputs

    model = assert_same(build, program)
    assert in_jax(model) == ["stem"] and "keep changing" in model.explain()
    with torch.no_grad():
        for _ in range(2):
            model(randn(3, 40, 3), torch.tensor([40]))
    assert in_jax(model) == ["stem", "encoder"]


def test_a_number_that_changes_at_each_step_leaves_the_submodules_in_jax(falls_back):
    falls_back("keep changing")

    @torch.no_grad()
    def program(model, net):
        return [model(X, step / 10) for step in range(8)]

    def build():
        return Lambda(lambda self, x, alpha: alpha * self.layer(x), layer=nn.Linear(3, 2))

    assert places(assert_same(build, program)) == {"(top)": "torch", "layer": "JAX"}


def test_hooks_collect_features_for_distillation(falls_back):
    falls_back("has a hook")

    def program(model, net):
        features, order = [], []
        hooks = [
            net[1][0].register_forward_hook(lambda module, x, y: features.append(y)),
            net[1].register_forward_pre_hook(lambda module, x: (2 * x[0],)),
            net[2].register_full_backward_hook(lambda module, a, b: order.append(b[0].clone())),
            net.register_forward_hook(lambda module, x, y: y + 1),
        ]
        for _ in range(2):
            weighted_sum([model(X), features[-1]]).backward()
        if model is not net:
            assert in_jax(model) == ["0", "1.0", "1.1", "2"] and "has a hook" in model.explain()
        for hook in hooks:
            hook.remove()
        return features, order, model(X)

    model = assert_same(lambda: nn.Sequential(block(), block(), block()), program)
    assert in_jax(model) == ["(top)"]


def test_trying_a_capture_leaves_no_trace(falls_back):
    falls_back("depends on the values")

    def forward(self, x):
        self.seen.append(self.layer(x))
        self.flag = True
        self.layer[1].running_mean += 1
        return x.sum().item()

    ours = randomized(Lambda(forward, layer=block(), seen=[]))
    theirs = copy.deepcopy(ours)
    assert DataParallel(ours)(X) == theirs(X)
    torch.testing.assert_close([ours.seen, ours.state_dict()], [theirs.seen, theirs.state_dict()])
    for a, b in zip(ours.modules(), theirs.modules(), strict=True):
        assert type(a) is type(b) and vars(a).keys() == vars(b).keys()


def test_a_wrapper_inside_a_wrapper(falls_back):
    falls_back("is a DataParallel")

    def wrap(net):
        outer = nn.Sequential(net[0], DataParallel(net[1], [0, 1]))
        return DataParallel(outer, [2, 3])

    model = assert_same(lambda: nn.Sequential(block(), block()), steps(X), wrap)
    assert in_jax(model) == ["0"] and in_jax(model.module[1]) == ["(top)"]


def test_every_capture_error_names_the_wrapper():
    model = torch_bridge.convert(Lambda(lambda self, x: x.sum().item()))
    with pytest.raises(torch_bridge.CaptureError, match=r"torch_bridge\.nn\.DataParallel"):
        model(X.float())


def broken(*args, **kwargs):
    raise KeyError("a bug")


@pytest.mark.parametrize(
    ("name", "replacement"),
    [
        ("_record.recorder.is_view", None),
        ("nn._part.Replay", broken),
        ("_graph.lowered._store", broken),
    ],
    ids=["recording", "planning", "lowering"],
)
def test_a_bug_in_a_capture_is_raised_even_if_the_model_catches_it(monkeypatch, name, replacement):
    def forward(self, x):
        try:
            return self.layer(x) * len(name)  # a program that no other test has compiled
        except TypeError:
            return x

    model = DataParallel(randomized(Lambda(forward, layer=block())))
    with monkeypatch.context() as patch, pytest.raises((KeyError, TypeError)) as raised:
        patch.setattr(f"torch_bridge.{name}", replacement)
        model(X)
    assert "the fault lies in torch_bridge" in raised.value.__notes__[-1]
    assert model.layer[1].num_batches_tracked == 0
    model(X)


def in_a_cycle(x):
    cycle = [x]
    cycle.append(cycle)
    return cycle


BEYOND_A_GRAPH = {
    "sparse": (lambda x: torch.eye(7).double().to_sparse() @ x, "sparse"),
    "sparse constant": (lambda x: SPARSE @ x, "sparse"),
    "quantized": (lambda x: x + torch.ones(3).to(torch.float8_e8m0fnu).double(), "dtype"),
    "memory": (lambda x: x * len(bytes(x.detach().untyped_storage())), "memory"),
    "exact type": (lambda x: {torch.Tensor: x}[type(x)], "without values"),
    "text": (lambda x: [f"{x.mean():.2f}"], "a text"),
    "count": (lambda x: [x[x > 0].numel()], "a count"),
    "cycle": (in_a_cycle, "contains itself"),
}
SPARSE = torch.eye(7).double().to_sparse()


@pytest.mark.parametrize("name", BEYOND_A_GRAPH)
def test_what_needs_real_tensors_is_no_bug(name, falls_back):
    function, reason = BEYOND_A_GRAPH[name]
    falls_back(reason)

    @torch.no_grad()
    def program(model, net):
        return model(X)[0]

    forward = lambda self, x: function(self.layer(x))  # noqa: E731
    model = assert_same(lambda: Lambda(forward, layer=nn.Linear(3, 3)), program)
    assert in_jax(model) == ["layer"]
