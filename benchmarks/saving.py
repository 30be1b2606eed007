"""How long a save in `fit` holds up ResNet-50 under Adam, here and in release 0.1.0.

The release is taken from git. Pass the path of a checkout to compare with that one.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
RELEASE = "a814756"
SAVES, STEPS_BETWEEN = 7, 10


def measure() -> None:
    """Prints the seconds that a save adds to the next step, and to all until the next save."""
    import optax
    import torchvision

    import jaxsync

    def loss_fn(model, batch):
        return optax.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1])

    def on_step(_, result):
        result.loss.block_until_ready()
        ends.append(time.perf_counter())

    jaxsync.use_cpu_devices(2)
    trainer = jaxsync.Trainer(torchvision.models.resnet50(), optax.adam(1e-4), loss_fn)
    batch = np.random.default_rng(0).standard_normal((4, 3, 64, 64), np.float32), np.arange(4)
    ends: list[float] = []
    with tempfile.TemporaryDirectory() as directory:
        trainer.save(directory)  # which imports Orbax
        checkpoints = jaxsync.Checkpoints(directory, every_steps=STEPS_BETWEEN, keep=1)
        loader = [batch] * ((SAVES + 1) * STEPS_BETWEEN)
        trainer.fit(loader, checkpoints=checkpoints, on_step=on_step, progress=False)
    seconds = np.diff(ends, prepend=ends[0]).reshape(SAVES + 1, STEPS_BETWEEN)
    added = seconds[1:] - np.median(seconds[0, 2:])  # no save precedes the first steps
    print(np.median(added[:, 0]), np.median(added.sum(1)))


def measured_in(tree: str | Path) -> np.ndarray:
    command, settings = [sys.executable, __file__, "--measure"], {"PYTHONPATH": str(tree)}
    return np.array(subprocess.check_output(command, env=os.environ | settings).split(), float)


def main(release: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as unpacked:
        if release is None:
            archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", unpacked], input=archive, check=True)
        before, now = measured_in(release or unpacked), measured_in(ROOT)
    names = "The step after a save is late by", "With the writing's share of the cores"
    for name, old, new in zip(names, before, now, strict=True):
        print(f"{name}: {new:.2f} s, and {old:.2f} s in 0.1.0. Ratio: {new / old:.2f}")


if __name__ == "__main__":
    measure() if sys.argv[1:] == ["--measure"] else main(*sys.argv[1:])
