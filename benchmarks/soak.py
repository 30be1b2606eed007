"""Trains for 5,000 steps. Fails if memory grows, anything recompiles, or replicas differ."""

import argparse
import gc
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
import psutil
from torch import manual_seed, nn

import jaxsync

STEPS_PER_EPOCH = 250
#: How much the process may grow after the first fifth of the run.
ALLOWED_GROWTH = 0.02


class Loader:
    """Batches of every size from 2 to 16 rows, the largest first, each with new file names."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for rows in [16, *self._rng.integers(2, 17, STEPS_PER_EPOCH - 1)]:
            images = self._rng.standard_normal((rows, 3, 8, 8), np.float32)
            names = [f"{number}.png" for number in self._rng.integers(10**9, size=rows)]
            yield {"images": images, "labels": images.mean((2, 3)).argmax(1), "names": names}


def loss_fn(model: Any, batch: dict[str, Any]) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(batch["images"]), batch["labels"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20, help=f"of {STEPS_PER_EPOCH} steps each")
    epochs = parser.parse_args().epochs
    jaxsync.use_cpu_devices(4)
    manual_seed(0)
    features = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout(0.1)
    net = nn.Sequential(*features, nn.Flatten(), nn.Linear(16 * 6 * 6, 3))
    trainer = jaxsync.Trainer(net, optax.adamw(1e-3), loss_fn)
    events: list[str] = []
    megabytes, compilations = [], []

    def note(event: str, *_: Any, **__: Any) -> None:
        if event.endswith("backend_compile_duration"):
            events.append(event)

    def on_epoch(trainer: jaxsync.Trainer, _: Any) -> None:
        trainer.model.train()  # reading the model must not leak either
        gc.collect()
        megabytes.append(psutil.Process().memory_info().rss / 1e6)
        compilations.append(len(events))

    jax.monitoring.register_event_duration_secs_listener(note)
    with tempfile.TemporaryDirectory() as directory:
        validation = [next(iter(Loader()))]
        trainer.fit(
            Loader(), epochs, val_loader=validation, on_epoch=on_epoch, checkpoints=directory
        )

    state = trainer._store.arrays
    copies = ([np.asarray(s.data) for s in a.addressable_shards] for a in jax.tree.leaves(state))
    differing = sum(
        any(not np.array_equal(first, copy) for copy in rest) for first, *rest in copies
    )
    settled, recompiled = megabytes[epochs // 5], compilations[-1] - compilations[0]
    print(f"{trainer.steps} steps on {len(trainer.devices)} devices")
    print(f"Memory: {settled:.0f} MB after a fifth of the run, {megabytes[-1]:.0f} MB at its end")
    print(f"Compilations after the first epoch: {recompiled}")
    print(f"Arrays whose replicas differ: {differing}")
    sys.exit(bool(differing or recompiled or megabytes[-1] > settled * (1 + ALLOWED_GROWTH)))


if __name__ == "__main__":
    main()
