"""Loops in PyTorch that a trainer must follow, a GAN's among them."""

import jax
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from twins import assert_close, torch_loss

import jaxsync
import torch_bridge


def torch_step(net, optimizer, batch, loss_fn=torch_loss):
    optimizer.zero_grad()
    loss = loss_fn(net, batch)
    loss.backward()
    optimizer.step()
    return loss.item()


def assert_same_weights(model, net, tolerance=1e-9):
    ours, theirs = torch_bridge.state_dict(model), net.state_dict()
    assert ours.keys() == theirs.keys()
    for key in theirs:
        assert_close(ours[key].numpy(), theirs[key], tolerance)


def assert_same_optimizer(ours, optimizer):
    theirs = optimizer.state_dict()
    assert ours["param_groups"] == theirs["param_groups"]
    stepped = {number: own for number, own in theirs["state"].items() if own}
    torch.testing.assert_close(ours["state"], stepped, rtol=1e-8, atol=1e-10)


class Gan(nn.Module):
    def __init__(self, width):
        super().__init__()
        torch.manual_seed(0)
        spectral = nn.utils.parametrizations.spectral_norm
        self.g = nn.Sequential(
            nn.Linear(2, width, bias=False), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, 4)
        )
        self.d = nn.Sequential(
            spectral(nn.Linear(4, 5, bias=False)),
            nn.BatchNorm1d(5),
            nn.LeakyReLU(0.2),
            nn.utils.spectral_norm(nn.Linear(5, 1)),
        )
        self.double()


def gan_parts(width=6):
    gan = Gan(width)
    optimizers = {
        "d": torch.optim.Adam(gan.d.parameters(), 0.02, (0.5, 0.99)),
        "g": torch.optim.RMSprop(gan.g.parameters(), 0.01),
    }
    return gan, optimizers, torch.optim.lr_scheduler.StepLR(optimizers["g"], 2, 0.5)


def d_loss(gan, batch):
    real, fake = gan.d(batch["real"]), gan.d(gan.g(batch["noise"]))
    return jax.nn.softplus(-real) + jax.nn.softplus(fake), {"fooled": fake > 0}


def g_loss(gan, batch):
    return jax.nn.softplus(-gan.d(gan.g(batch["noise"])))


def torch_d_loss(gan, batch):
    real, fake = gan.d(batch["real"]), gan.d(gan.g(batch["noise"]).detach())
    return (F.softplus(-real) + F.softplus(fake)).mean()


def torch_g_loss(gan, batch):
    return F.softplus(-gan.d(gan.g(batch["noise"]))).mean()


def gan_batch(rows, seed=0):
    rng = np.random.default_rng([rows, seed])
    return {"real": rng.normal(size=(rows, 4)), "noise": rng.normal(size=(rows, 2))}


def gan_trainer(width=6, **options):
    gan, optimizers, scheduler = gan_parts(width)
    losses = {"d": d_loss, "g": g_loss}
    return jaxsync.Trainer(gan, optimizers, losses, scheduler=scheduler, ema=0.8, **options)


class TorchGanLoop:
    """The same recipe, as one would write it in PyTorch."""

    def __init__(self, batches, width=6):
        self.gan, self.optimizers, scheduler = gan_parts(width)
        self.average, self.losses = gan_parts(width)[0], []
        for batch in batches:
            batch = {name: torch.tensor(array) for name, array in batch.items()}
            phases = zip(self.optimizers.values(), (torch_d_loss, torch_g_loss), strict=True)
            self.losses.append([torch_step(self.gan, o, batch, loss) for o, loss in phases])
            scheduler.step()
            for key, average in self.average.state_dict().items():
                value = self.gan.state_dict()[key]
                is_averaged = value.is_floating_point() and not key.endswith(("_u", "_v"))
                average.copy_(0.8 * average + 0.2 * value if is_averaged else value)
