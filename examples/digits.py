"""Fine-tunes a pretrained PyTorch ResNet-18 under `jax.pmap`, then takes it back to PyTorch.

The data are the UCI handwritten digits by E. Alpaydin and C. Kaynak, as scikit-learn ships them.
"""

import argparse
import time
from typing import Any

import jax
import optax
import timm
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch.utils.data import DataLoader, TensorDataset

import jaxsync
import torch_bridge

MODEL = "resnet18.a1_in1k"
PIXELS = 64


def digits() -> tuple[TensorDataset, TensorDataset]:
    """Four fifths to train on, and one held out."""
    data = load_digits()
    images = torch.tensor(data.images[:, None] / 8 - 1, dtype=torch.float32)
    images = torch.nn.functional.interpolate(images, PIXELS, mode="bilinear").repeat(1, 3, 1, 1)
    labels = torch.tensor(data.target)
    parts = train_test_split(range(len(labels)), test_size=0.2, stratify=labels, random_state=0)
    train, held_out = (TensorDataset(images[rows], labels[rows]) for rows in parts)
    return train, held_out


def resnet() -> torch.nn.Module:
    try:
        return timm.create_model(MODEL, pretrained=True, num_classes=10)
    except Exception as error:  # the hub's client has many ways to fail
        print(f"timm/{MODEL} cannot be downloaded ({type(error).__name__}): training from scratch.")
        return timm.create_model(MODEL, num_classes=10)


def loss_fn(model: Any, batch: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, dict[str, Any]]:
    images, labels = batch
    logits = model(images)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return losses, {"accuracy": logits.argmax(-1) == labels}


@torch.no_grad()
def torch_accuracy(net: torch.nn.Module, loader: DataLoader) -> float:
    hits = [net.eval()(images).argmax(-1) == labels for images, labels in loader]
    return torch.cat(hits).double().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    epochs, start = parser.parse_args().epochs, time.monotonic()
    if epochs < 1:
        parser.error(f"--epochs must be at least 1, but is {epochs}")
    jaxsync.use_cpu_devices(2)  # if there are accelerators, JAX uses those instead
    torch.manual_seed(0)
    train, held_out = digits()
    train_loader, val_loader = DataLoader(train, 32, shuffle=True), DataLoader(held_out, 64)

    net = resnet()
    schedule = optax.cosine_onecycle_schedule(epochs * len(train_loader), 2e-3)
    trainer = jaxsync.Trainer(torch_bridge.convert(net), optax.adamw(schedule), loss_fn)
    print(f"Training on {trainer.devices}. The first step compiles.", flush=True)
    history = trainer.fit(train_loader, epochs, val_loader=val_loader)

    net.load_state_dict(torch_bridge.state_dict(trainer.model))
    print(f"Accuracy on {len(held_out)} held-out digits, after {time.monotonic() - start:.0f} s:")
    print(f"  jaxsync {history['val_accuracy'][-1]:.2%}")
    print(f"  PyTorch {torch_accuracy(net, val_loader):.2%}, with the same weights")


if __name__ == "__main__":
    main()
