"""The smallest model of every family in torchvision and in timm. A family is a source file."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import timm
import torch
from torch import nn
from torchvision import models

from conformance.case import Case, Sample, images

CLASSES = 10
SIDES = (64, 96, 128)


def cases() -> list[Case]:
    families = defaultdict(list)
    for task in (models, models.segmentation, models.video):
        for name in models.list_models(task):
            source = models.get_model_builder(name).__module__.removeprefix("torchvision.models.")
            size = next(iter(models.get_model_weights(name))).meta["num_params"]
            families[source].append((size, name))
    return [
        *(
            Case("torchvision", f, functools.partial(_torchvision, min(m)[1]))
            for f, m in families.items()
        ),
        *(Case("timm", family, functools.partial(_timm, family)) for family in timm.list_modules()),
    ]


def _torchvision(name: str) -> Sample:
    build = functools.partial(models.get_model, name, num_classes=CLASSES)
    if name in models.list_models(models.segmentation):
        return Sample(build(weights_backbone=None), images(3, 64, 64), name)
    if name in models.list_models(models.video):
        return _video(build(), name)
    if name == "googlenet":
        return Sample(build(init_weights=False), images(3, 64, 64), name)
    if name == "inception_v3":
        model = build(init_weights=False, aux_logits=False)
        return Sample(model, images(3, 80, 80), name, "no auxiliary head")
    if name == "maxvit_t":
        model = models.MaxVit((64, 64), 64, 2, [64, 128, 256, 512], [2, 2, 5, 2], 32, 0.2)
        return Sample(model, images(3, 64, 64), name, "windows of 2, not 7")
    if name == "vit_b_16":
        return Sample(build(image_size=32), images(3, 32, 32), name)
    return Sample(build(), images(3, 64, 64), name)


def _video(model: Any, name: str) -> Sample:
    if name == "s3d":
        model.avgpool = nn.AvgPool3d((2, 1, 1), stride=1)
        return Sample(model, images(3, 16, 32, 32), name, "last pool fitted to the input")
    if name == "mvit_v2_s":
        model.pos_encoding.temporal_size, model.pos_encoding.spatial_size = 2, (8, 8)
    return Sample(model, images(3, 4, 32, 32), name)


def _timm(family: str) -> Sample:
    name = _smallest(family)
    if family == "deepseek_vit":
        model = timm.create_model(name, num_classes=CLASSES, depth=8)
        return Sample(model, images(3, 84, 84), name, "8 blocks, since all need over 20 GB")
    config = timm.get_pretrained_cfg(name)
    is_fixed = config is None or config.fixed_input_size
    for side in SIDES:
        with contextlib.suppress(Exception):  # many models refuse small images, each in its way
            options = {"img_size": side} if is_fixed else {}
            model = timm.create_model(name, num_classes=CLASSES, **options)
            with torch.no_grad():
                model.eval()(torch.zeros(1, 3, side, side))
            return Sample(model, images(3, side, side), name)
    model = timm.create_model(name, num_classes=CLASSES)
    return Sample(model, images(*model.pretrained_cfg["input_size"]), name)


class _TooLarge(Exception):
    pass


def _smallest(family: str) -> str:
    """By its number of parameters, leaving out the toy models that timm's own tests use."""
    names = [name for name in timm.list_models(module=family) if not name.startswith("test_")]
    sizes: dict[str, float] = {}
    hints = ("atto", "nano", "tiny", "xxs", "small")  # a small one first cuts the others short
    for name in sorted(names, key=lambda name: [hint not in name for hint in hints]):
        limit = min(sizes.values(), default=float("inf"))
        with contextlib.suppress(_TooLarge), _at_most(limit), torch.device("meta"):
            model = timm.create_model(name, num_classes=CLASSES)
            sizes[name] = sum(parameter.numel() for parameter in model.parameters())
    return min(sizes, key=sizes.__getitem__)


@contextlib.contextmanager
def _at_most(limit: float) -> Iterator[None]:
    sizes: dict[tuple[nn.Module, str], int] = {}

    def count(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        sizes[module, name] = 0 if parameter is None else parameter.numel()
        if sum(sizes.values()) > limit:
            raise _TooLarge

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield
