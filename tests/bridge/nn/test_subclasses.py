"""Inputs that are subclasses of `Tensor`. Results have the type and metadata that torch gives."""

import pytest
import torch
from bridge.bridge_support import Lambda, randn
from bridge.nn.wrapper_support import assert_same, block, in_jax, weighted_sum
from torch import Tensor
from torchvision import tv_tensors

X = randn(7, 3)


class Bare(Tensor):
    pass


class Described(Tensor):
    """Hands the first operand's metadata on, as MONAI's `MetaTensor` does."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        sources = [x for x in args if isinstance(x, cls) and "about" in vars(x)]
        if isinstance(result, cls) and sources:
            result.about = dict(sources[0].about)
        return result


class Doubling(Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result * 2 if function is torch.sin else result


def made(kind, **about):
    if kind is tv_tensors.BoundingBoxes:
        return kind(randn(7, 4), format="XYWH", canvas_size=(about["step"] + 1, 9))
    x = X.clone().as_subclass(kind)
    x.about = about
    return x


def training(kind):
    def program(model, net):
        seen = []
        for step in range(6):  # more than the free compilations
            x = made(kind, step=step, file="a").requires_grad_()
            output = model(x, made(kind, step=step, file="b"))
            weighted_sum(output).backward()
            seen.append([output, [vars(y) for y in output.values()], x.grad])
        return seen

    return program


@pytest.mark.parametrize("kind", [Bare, Described, tv_tensors.Image, tv_tensors.BoundingBoxes])
def test_type_and_metadata_come_back(kind):
    def forward(self, x, other):
        y = self.layer(x[:, :3])
        return {"y": y, "of other": other + 1, "same": other, "plain": 2 * self.layer[0].bias}

    model = assert_same(lambda: Lambda(forward, layer=block()), training(kind))
    assert "Whole run: 6 calls in JAX" in model.explain()


SPECIAL = {
    "reads metadata": (Described, lambda x: x * x.about["step"], "without values"),
    "has a default": (
        Described,
        lambda x: x * (1 + getattr(x + 0, "about", {"step": 0})["step"]),
        "being a Described",
    ),
    "asks for the type": (
        Described,
        lambda x: x + x.about["step"] if isinstance(x, Described) else x + 0,
        "being a Described",
    ),
    "changes an operator": (Doubling, torch.sin, "being a Doubling"),
    "keeps its type by a rule of its own": (tv_tensors.Image, Tensor.clone, "being a Image"),
}


@pytest.mark.parametrize("name", SPECIAL)
def test_code_that_depends_on_the_subclass_runs_in_torch(name, falls_back):
    kind, function, reason = SPECIAL[name]
    falls_back(reason)

    def forward(self, x, other):
        return {"y": self.layer(x), "special": function(other)}

    model = assert_same(lambda: Lambda(forward, layer=block()), training(kind))
    assert in_jax(model) == ["layer"]
