"""The models and batches that the training benchmarks use."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torchvision

CLASSES = 10


@dataclasses.dataclass
class Work:
    """A model, one batch, and how to find the logits (classes on axis 1) in the model's output."""

    title: str
    net: torch.nn.Module
    inputs: torch.Tensor
    labels: torch.Tensor
    logits: Callable[[Any], Any] = lambda output: output


def classifier(name: str, batch: int, pixels: int) -> Work:
    net = torchvision.models.get_model(name, num_classes=CLASSES)
    images, labels = torch.randn(batch, 3, pixels, pixels), torch.randint(CLASSES, (batch,))
    return Work(f"{name}, batch {batch}, {pixels} px", net, images, labels)


def deeplab() -> Work:
    name = "deeplabv3_mobilenet_v3_large"
    net = torchvision.models.get_model(name, num_classes=CLASSES, weights_backbone=None)
    images, labels = torch.randn(4, 3, 256, 256), torch.randint(CLASSES, (4, 256, 256))
    return Work(f"{name}, batch 4, 256 px", net, images, labels, lambda output: output["out"])


def bert() -> Work:
    import transformers

    config = transformers.BertConfig(
        num_hidden_layers=4,
        hidden_size=256,
        num_attention_heads=4,
        intermediate_size=1024,
        num_labels=CLASSES,
    )
    net = transformers.BertForSequenceClassification(config)
    tokens, labels = torch.randint(config.vocab_size, (16, 128)), torch.randint(CLASSES, (16,))
    title = "BERT, 4 layers of width 256, batch 16, 128 tokens"
    return Work(title, net, tokens, labels, lambda output: output.logits)


def stack(depth: int) -> Work:
    layers = [torchvision.ops.Conv2dNormActivation(8, 8) for _ in range(depth)]
    net = torch.nn.Sequential(*layers, torch.nn.Conv2d(8, CLASSES, 8), torch.nn.Flatten())
    return Work(f"{depth} small layers", net, torch.randn(8, 8, 8, 8), torch.randint(CLASSES, (8,)))


DEPTHS = {f"{depth} layers": functools.partial(stack, depth) for depth in (30, 300)}

ROWS: dict[str, Callable[[], Work]] = {
    "resnet18": lambda: classifier("resnet18", 32, 64),
    "resnet50": lambda: classifier("resnet50", 8, 224),
    "mobilenet": lambda: classifier("mobilenet_v2", 32, 64),
    "deeplab": deeplab,
    "bert": bert,
}
