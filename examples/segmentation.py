"""An ordinary PyTorch segmentation script, run on plain PyTorch and then in JAX.

The two runs differ in one import. The images show discs and squares, and are drawn here.

    python examples/segmentation.py                         # DataParallel
    torchrun --nproc-per-node=2 examples/segmentation.py    # DistributedDataParallel
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import jaxsync

CLASSES, IGNORED, PIXELS = 3, 255, 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def shapes(count: int) -> TensorDataset:
    """A disc and a square in noise. Pixels on their edges have no label, as in Pascal VOC."""
    grid = torch.stack(torch.meshgrid(*[torch.arange(PIXELS)] * 2, indexing="ij"))
    labels = torch.zeros(count, PIXELS, PIXELS, dtype=torch.int64)
    for label, norm in [(1, 2), (2, torch.inf)]:
        centres = 6 + torch.rand(count, 2, 1, 1) * (PIXELS - 12)
        distances = (grid - centres).norm(norm, dim=1) - (4 + 3 * torch.rand(count, 1, 1))
        labels[distances < 0] = label
    colours = torch.tensor([[0.0, 0.0, 0.0], [1.0, 0.6, 0.2], [0.6, 1.0, 0.2]])
    images = colours[labels].movedim(-1, 1) + 0.5 * torch.randn(count, 3, PIXELS, PIXELS)
    highest, lowest = (sign * F.max_pool2d(sign * labels.float(), 3, 1, 1) for sign in (1, -1))
    return TensorDataset(images, labels.masked_fill(highest != lowest, IGNORED))


def layer(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.Sequential(layer(3, 16), layer(16, 32, 2), layer(32, 32, dilation=2))
        self.head = nn.Sequential(layer(32, 32), nn.Dropout2d(0.1), nn.Conv2d(32, CLASSES, 1))

    def forward(self, images: Tensor) -> Tensor:
        return F.interpolate(self.head(self.backbone(images)), images.shape[2:], mode="bilinear")


@torch.no_grad()
def mean_iou(model: nn.Module, loader: DataLoader) -> float:
    model.eval()
    classes, hits, unions = torch.arange(CLASSES), 0, 0
    for images, labels in loader:
        predicted, is_labelled = model(images.to(DEVICE)).argmax(1).cpu(), labels != IGNORED
        is_said, is_true = (x[is_labelled, None] == classes for x in (predicted, labels))
        hits, unions = hits + (is_said & is_true).sum(0), unions + (is_said | is_true).sum(0)
    return (hits / unions).mean().item()


def report(text: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(text, flush=True)


def train(wrapper: type[nn.Module], epochs: int, checkpoint: Path) -> float:
    """Returns the held-out mIoU of the best checkpoint."""
    torch.manual_seed(0)
    data, val_loader = shapes(250), DataLoader(shapes(64), 32)
    ranks, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    sampler = DistributedSampler(data, ranks, rank)
    train_loader = DataLoader(data, max(16 // ranks, 1), sampler=sampler)
    net = Segmenter().to(DEVICE)
    if ranks > 1 and DEVICE == "cuda":  # torch needs this, and cannot do it on a CPU
        net = nn.SyncBatchNorm.convert_sync_batchnorm(net)
    model = wrapper(net)
    groups = [{"params": net.backbone.parameters()}, {"params": net.head.parameters(), "lr": 0.1}]
    optimizer = torch.optim.SGD(groups, lr=0.03, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.PolynomialLR(optimizer, epochs * len(train_loader), 0.9)
    criterion, best = nn.CrossEntropyLoss(ignore_index=IGNORED), -1.0

    for epoch in range(1, epochs + 1):
        model.train()
        sampler.set_epoch(epoch)
        total = 0.0
        for images, labels in train_loader:
            optimizer.zero_grad()
            logits = model(images.to(DEVICE))
            loss = criterion(logits, labels.to(logits.device))
            loss.backward()
            optimizer.step()
            scheduler.step()
            total += loss.item()
        score = mean_iou(model, val_loader)
        report(f"  epoch {epoch}: loss {total / len(train_loader):.4f}, mIoU {score:.2%}")
        if score > best:
            best = score
            state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
            torch.save({name: part.state_dict() for name, part in state.items()}, checkpoint)

    model.load_state_dict(torch.load(checkpoint)["model"])
    return mean_iou(model, val_loader)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    if (epochs := parser.parse_args().epochs) < 1:
        parser.error(f"--epochs must be at least 1, but is {epochs}")
    if has_ranks := dist.is_torchelastic_launched():
        if DEVICE == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    else:
        jaxsync.use_cpu_devices(2)  # if there are accelerators, JAX uses those instead
    results = []
    for name in ("PyTorch", "jaxsync"):
        if name == "PyTorch":
            from torch.nn.parallel import DataParallel, DistributedDataParallel
        else:
            from torch_bridge.nn import DataParallel, DistributedDataParallel

        report(name)
        with tempfile.TemporaryDirectory() as folder:
            start = time.monotonic()
            wrapper = DistributedDataParallel if has_ranks else DataParallel
            score = train(wrapper, epochs, Path(folder, "best.pt"))
        results.append(f"{name}: held-out mIoU {score:.2%}, in {time.monotonic() - start:.0f} s")
    report("\n".join(results))
    if has_ranks:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
