"""`Trainer.step` beside a hand-written `jax.pmap` step, on a tiny model with 200 variables."""

from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import jaxsync
from benchmarks.support.steps import LEARNING_RATE, MOMENTUM, pmap_step
from benchmarks.support.timing import compare_two


def main() -> None:
    jaxsync.use_cpu_devices(2)
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(nnx.Linear(8, 8, rngs=rngs) for _ in range(100)))
    x = np.random.default_rng(0).standard_normal((4 * jax.local_device_count(), 8), np.float32)
    optimizer = optax.sgd(LEARNING_RATE, MOMENTUM)
    trainer = jaxsync.Trainer(model, optimizer, lambda model, x: (model(x) - x) ** 2)
    params, structure = jax.tree.flatten(model)  # a flat list is the quickest to pass

    def loss_fn(params: list[jax.Array], state: None, x: jax.Array) -> Any:
        return ((structure.unflatten(params)(x) - x) ** 2).mean(), state

    steps = {
        "Trainer.step": lambda: float(trainer.step(x).loss),
        "by hand": pmap_step(loss_fn, params, None, x),
    }
    compare_two(steps, rounds=20, repeats=20)


if __name__ == "__main__":
    main()
