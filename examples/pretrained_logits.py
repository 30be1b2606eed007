"""Loads two published ResNet-50 files into JAX, and compares the logits with PyTorch's.

    python examples/pretrained_logits.py

Downloads about 200 MB from the Hugging Face hub. Needs timm, transformers and scikit-learn.
"""

import numpy as np
import timm
import torch
import transformers
from flax import nnx
from huggingface_hub import hf_hub_download
from sklearn.datasets import load_sample_images

import torch_bridge


def photographs() -> torch.Tensor:
    """A temple and a flower, at the size and scale that ImageNet models take."""
    images = torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 255
    images = torch.nn.functional.interpolate(images[..., 106:533], size=224, mode="area")
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (images - mean) / std


def logits(model, images):
    output = model(images)
    return getattr(output, "logits", output)


def compare(name: str, untrained: torch.nn.Module, pretrained: torch.nn.Module) -> None:
    # The JAX model starts with random weights, so all that it knows comes from the file.
    model = torch_bridge.convert(untrained).eval()
    torch_bridge.load_state_dict(model, hf_hub_download(name, "model.safetensors"))

    images = photographs()
    ours = np.asarray(nnx.jit(logits)(model, images.numpy()))
    with torch.no_grad():
        theirs = logits(pretrained.eval(), images).numpy()
        exact = logits(pretrained.double(), images.double()).numpy()

    print(name)
    print(f"  classes: JAX {ours.argmax(1).tolist()}, PyTorch {theirs.argmax(1).tolist()}")
    print(f"  largest logit:                   {np.abs(theirs).max():.1f}")
    print(f"  JAX against PyTorch:             {np.abs(ours - theirs).max():.1e}")
    print(f"  JAX against PyTorch float64:     {np.abs(ours - exact).max():.1e}")
    print(f"  PyTorch against its own float64: {np.abs(theirs - exact).max():.1e}")
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


def main() -> None:
    name = "microsoft/resnet-50"
    resnet = transformers.ResNetForImageClassification
    untrained = resnet(transformers.ResNetConfig.from_pretrained(name))
    compare(name, untrained, resnet.from_pretrained(name))

    name = "resnet50.a1_in1k"
    compare(f"timm/{name}", timm.create_model(name), timm.create_model(name, pretrained=True))


if __name__ == "__main__":
    main()
