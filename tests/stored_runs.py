"""Runs whose checkpoints, written by commit a0de3e8, are in `fixtures/format_2_runs`.

Each was stopped after the step that `STOPS` gives, by running this file with that commit's code.
"""

import json
import random
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import torch
from flax import nnx
from loader_kinds import HIDDEN, SAVED, Level, distance, seed_everything, signature, torch_loader

import jaxsync

FIXTURES = Path(__file__).parent / "fixtures" / "format_2_runs"
EPOCHS = 4


class Joined:
    """Adds up the batches of loaders that keep their state in different ways."""

    def __init__(self, *kinds):
        self.parts = [SAVED[kind]() for kind in kinds]

    def __iter__(self):
        return map(sum, zip(*self.parts, strict=True))


def torch_run():
    torch.manual_seed(0)
    nn = torch.nn
    net = nn.Sequential(nn.utils.spectral_norm(nn.Linear(1, 3)), nn.BatchNorm1d(3), nn.Linear(3, 1))
    net.widths = [1, 3]
    optimizer = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    def loss_fn(model, rows):
        rows = rows.astype(np.float32)
        return (model(rows[:, None])[:, 0] - rows) ** 2, {"rows": signature(rows)}

    def edit(model, loader):
        model[1].momentum, model.widths = 0.5, [2, 4]
        model[1].requires_grad_(False)

    trainer = jaxsync.Trainer(net, optimizer, loss_fn, scheduler=scheduler, ema=0.5, devices=[0])
    return trainer, torch_loader(shuffle=True, seed=3), edit


def flax_run(loader):
    def edit(model, loader):
        model.scale, model.options["sizes"] = 0.5, (1, 2.5)
        model.spare = nnx.Variable(model.spare[...])
        loader.note = "edited"

    model = Level()
    model.spare, model.options = nnx.Param(jax.numpy.ones(2)), {"sizes": ()}
    optimizer = optax.sgd(0.05, momentum=0.5)
    return jaxsync.Trainer(model, optimizer, distance, ema=0.5, devices=[0]), loader, edit


WORKERS = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
STORABLE = "own list", "own examples", "own indices", "counter", "jax key", "buckets", "closure"
RUNS = {
    "torch": torch_run,
    "values": lambda: flax_run(Joined(*STORABLE)),
    "earlier_epochs": lambda: flax_run(HIDDEN["endless"]()),
    "workers": lambda: flax_run(torch_loader(shuffle=True, **WORKERS)),
}
STOPS = {"torch": 5, "values": 7, "earlier_epochs": 8, "workers": 6}


def fit(name, directory, seed=0, stop=None):
    """What each step saw, and how the run ended."""
    seed_everything(seed)
    (trainer, loader, edit), rows = RUNS[name](), {}

    def on_step(trainer, result):
        rows[str(result.step)] = float(result.metrics["rows"])
        random.random()
        return result.step == stop

    def on_epoch(trainer, _):
        if trainer.epochs == 1:
            edit(trainer.model, loader)

    checkpoints = directory and jaxsync.Checkpoints(directory, keep=1, monitor="loss")
    options = {"on_step": on_step, "on_epoch": on_epoch, "checkpoints": checkpoints}
    history = trainer.fit(loader, EPOCHS, progress=False, **options)
    averages = jax.tree.leaves(nnx.state(trainer.ema_model, nnx.Param))
    averages = np.concatenate([array.ravel() for array in averages]).tolist()
    return {"rows": rows, "losses": history["loss"], "averages": averages}


if __name__ == "__main__":
    for name in RUNS:
        fit(name, directory := Path(sys.argv[1], name), stop=STOPS[name])
        (directory / "expected.json").write_text(json.dumps(fit(name, None)))
