"""What `Trainer.step` spends in Python.

First beside a hand-written `jax.pmap` step, on a tiny model with 200 variables. Then a ResNet-18
step whose loss draws on the host, and so runs at every step, over one whose loss is traced once,
with the loss written in JAX and in torch.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
import torch.nn.functional as F
from flax import nnx
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

import jaxsync
import torch_bridge
from benchmarks.support.steps import LEARNING_RATE, MOMENTUM, pmap_step
from benchmarks.support.timing import compare_two
from benchmarks.support.workloads import classifier


def tiny_model() -> None:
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


def loss_that_runs_again(in_torch: bool) -> None:
    work = classifier("resnet18", 32, 64)
    print(f"{work.title}, loss in {'torch' if in_torch else 'JAX'}")
    batch = work.inputs, work.labels

    def step_with(draw: Callable[[], float]) -> Callable[[], float]:
        def mixup(model: nnx.Module, batch: Any) -> jax.Array:
            (x, y), share = batch, draw()
            logits = model(share * x + (1 - share) * x[::-1])
            own, other = (cross_entropy(logits, labels) for labels in (y, y[::-1]))
            return share * own + (1 - share) * other

        def torch_mixup(model: Any, batch: Any) -> Any:
            (x, y), share = batch, draw()
            logits = model(share * x + (1 - share) * x.flip(0))
            own, other = (F.cross_entropy(logits, labels) for labels in (y, y.flip(0)))
            return share * own + (1 - share) * other

        loss_fn = torch_bridge.function(torch_mixup) if in_torch else mixup
        trainer = jaxsync.Trainer(work.net, optax.sgd(LEARNING_RATE, MOMENTUM), loss_fn)
        for _ in range(6):  # until the model's trace is kept
            trainer.step(batch)
        return lambda: float(trainer.step(batch).loss)

    rng = np.random.default_rng(0)
    steps = {
        "runs again": step_with(lambda: rng.beta(0.4, 0.4)),
        "ordinary": step_with(lambda: 0.7),
    }
    compare_two(steps, rounds=10, repeats=3)


def main() -> None:
    jaxsync.use_cpu_devices(2)
    tiny_model()
    loss_that_runs_again(in_torch=False)
    loss_that_runs_again(in_torch=True)


if __name__ == "__main__":
    main()
