"""The models and batches that the training benchmarks use."""

import dataclasses
from collections.abc import Callable, Sequence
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
    #: Else SGD with momentum.
    adamw: bool = False
    #: If there are any, the first step is one step on each of these in turn.
    first_inputs: Sequence[torch.Tensor] = ()


def classifier(name: str, batch: int, pixels: int) -> Work:
    net = torchvision.models.get_model(name, num_classes=CLASSES)
    images, labels = torch.randn(batch, 3, pixels, pixels), torch.randint(CLASSES, (batch,))
    return Work(f"{name}, batch {batch}, {pixels} px", net, images, labels)


def deeplab() -> Work:
    name = "deeplabv3_mobilenet_v3_large"
    net = torchvision.models.get_model(name, num_classes=CLASSES, weights_backbone=None)
    images, labels = torch.randn(4, 3, 256, 256), torch.randint(CLASSES, (4, 256, 256))
    return Work(f"{name}, batch 4, 256 px", net, images, labels, lambda output: output["out"])


def bert(layers: int, width: int, batch: int, length: int) -> Work:
    import transformers

    config = transformers.BertConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=4,
        intermediate_size=4 * width,
        num_labels=CLASSES,
    )
    net = transformers.BertForSequenceClassification(config)
    tokens = torch.randint(1, config.vocab_size, (batch, length))
    title = f"BERT, {layers} layers of width {width}, batch {batch}, {length} tokens"
    return Work(title, net, tokens, torch.randint(CLASSES, (batch,)), lambda output: output.logits)


class Masked(torch.nn.Module):
    def __init__(self, net: torch.nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.net(tokens, attention_mask=tokens != 0)


def texts(pad: Callable[[torch.Tensor], torch.Tensor]) -> Work:
    """30 batches, each of 4 to 200 tokens."""
    work = bert(2, 128, 8, 200)
    inputs = [pad(work.inputs[:, :length]) for length in torch.randint(4, 201, (30,))]
    return dataclasses.replace(work, net=Masked(work.net), first_inputs=inputs)


def stack(depth: int, is_repeated: bool) -> Work:
    """Convolutions with batch norm. Unless they are repeated, no two have the same shape."""
    widths = [8 if is_repeated else 8 + i for i in range(depth + 1)]
    layers = map(torchvision.ops.Conv2dNormActivation, widths, widths[1:])
    net = torch.nn.Sequential(*layers, torch.nn.Conv2d(widths[-1], CLASSES, 8), torch.nn.Flatten())
    return Work(f"{depth} small layers", net, torch.randn(8, 8, 8, 8), torch.randint(CLASSES, (8,)))


def with_adamw(make: Callable[..., Work], *args: object) -> Work:
    return dataclasses.replace(make(*args), adamw=True)


ROWS: dict[str, Callable[[], Work]] = {
    "resnet18": lambda: classifier("resnet18", 32, 64),
    "resnet50": lambda: classifier("resnet50", 8, 224),
    "mobilenet": lambda: classifier("mobilenet_v2", 32, 64),
    "deeplab": deeplab,
    "bert": lambda: bert(4, 256, 16, 128),
}
