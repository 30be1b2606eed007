"""Published models in mixed precision, through the wrapper and through `Trainer`."""

import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
import transformers
from gpu.stand_in.counters import IS_STAND_IN
from gpu.support import GPUS, assert_in_jax
from torchvision import models

import jaxsync
import torch_bridge
from torch_bridge.nn import DataParallel

ROWS = 2 * GPUS


def images():
    return torch.rand(ROWS, 3, 64, 64).cuda()


def labels(*shape):
    return torch.randint(3, (ROWS, *shape)).cuda()


def resnet50():
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    return models.resnet50(), loss, lambda: (images(), labels())


def deeplabv3():
    def loss(model, batch):
        outputs = model(batch[0])
        return sum(F.cross_entropy(y, batch[1], ignore_index=255) for y in outputs.values())

    net = models.segmentation.deeplabv3_resnet50(weights_backbone=None, aux_loss=True)
    return net, loss, lambda: (images(), labels(64, 64))


def bert():
    def batch():
        mask = torch.ones(ROWS, 32, dtype=torch.int64).cuda()
        return {"input_ids": labels(32), "attention_mask": mask, "labels": labels()}

    config = transformers.BertConfig(num_labels=3, num_hidden_layers=2)
    return transformers.BertForSequenceClassification(config), lambda m, b: m(**b).loss, batch


def retinanet():
    return models.detection.retinanet_resnet50_fpn(
        weights_backbone=None, num_classes=3, min_size=64, max_size=64
    )


def retinanet_heads():
    """Its loss looks at values, which only the wrapper allows. `Trainer` takes all before that."""

    def loss(model, x):
        outputs = model.head(list(model.backbone(x).values()))
        return sum(y.float().square().mean() for y in outputs.values())

    return retinanet(), loss, images


def scaled_steps(net, loss_fn, batch):
    model = DataParallel(net.cuda())
    optimizer, scaler = torch.optim.AdamW(model.parameters(), 1e-5), torch.amp.GradScaler()
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = loss_fn(model, batch())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert IS_STAND_IN or loss.isfinite()
    grads = [p.grad for p in model.parameters() if p.requires_grad]
    assert {(grad.get_device(), grad.dtype) for grad in grads} == {(0, torch.float32)}
    return model


@pytest.mark.parametrize("case", [resnet50, deeplabv3, bert])
def test_the_wrapper_with_autocast_and_a_scaler(case):
    assert_in_jax(scaled_steps(*case()))


def test_a_detector_with_autocast_and_a_scaler():
    net = retinanet()
    if IS_STAND_IN:  # checking boxes, and matching them to anchors, needs kernels that compute
        transform = net.transform.forward
        net.transform.forward = lambda images, targets: (transform(images, targets)[0], [])
        net.compute_loss = lambda _, heads, anchors: {k: y.float().mean() for k, y in heads.items()}

    def loss(model, x):
        target = {"boxes": torch.tensor([[8.0, 8, 40, 40]]), "labels": torch.tensor([1])}
        return sum(model(list(x), [target] * ROWS).values())

    assert "100% of its parameters ran in JAX" in str(scaled_steps(net, loss, images).explain())


@pytest.mark.parametrize("case", [resnet50, deeplabv3, retinanet_heads, bert])
@pytest.mark.filterwarnings("ignore::jaxsync.NonFiniteWarning")
def test_the_trainer_in_bfloat16(case):
    net, loss_fn, batch = case()
    optimizer = torch.optim.AdamW(net.cuda().parameters(), 1e-5)
    loss_fn = torch_bridge.function(loss_fn)
    trainer = jaxsync.Trainer(net, optimizer, loss_fn, compute_dtype=jnp.bfloat16)
    for _ in range(2):
        trainer.step(batch())
    assert trainer.steps == 2 and [device.platform for device in trainer.devices] == ["gpu"] * GPUS
    assert IS_STAND_IN or not trainer.skipped_steps
