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

#: torchvision models that need something other than three channels of 64 by 64, and no options.
_TORCHVISION: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
    "googlenet": ((3, 64, 64), {"init_weights": False}),
    "inception_v3": ((3, 299, 299), {"init_weights": False}),
    "maxvit_t": ((3, 64, 64), {"input_size": (64, 64)}),
    "vit_b_16": ((3, 32, 32), {"image_size": 32}),
    "mc3_18": ((3, 4, 32, 32), {}),
    "swin3d_t": ((3, 4, 32, 32), {}),
    "s3d": ((3, 16, 224, 224), {}),
    "mvit_v2_s": ((3, 4, 32, 32), {"spatial_size": (32, 32), "temporal_size": 4}),
}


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
    shape, options = _TORCHVISION.get(name, ((3, 64, 64), {}))
    if name in models.list_models(models.segmentation):
        options = {"weights_backbone": None}
    return Sample(models.get_model(name, num_classes=CLASSES, **options), images(*shape), name)


def _timm(family: str) -> Sample:
    name = _smallest(family)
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
        with contextlib.suppress(_TooLarge), _at_most(limit), _WithoutInitializing():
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


class _WithoutInitializing(torch.overrides.TorchFunctionMode):
    """Memory that is never written costs nothing."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name.endswith("_") and not name.endswith("__") and name != "requires_grad_":
            return args[0] if args else kwargs["tensor"]
        return function(*args, **(kwargs or {}))
