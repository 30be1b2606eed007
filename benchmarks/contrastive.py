"""A ResNet-18 step whose loss compares all rows, over one with a row-wise loss."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxsync
from benchmarks.support.steps import LEARNING_RATE, MOMENTUM, jaxsync_step
from benchmarks.support.timing import compare_two
from benchmarks.support.workloads import classifier


def contrastive(model: nnx.Module, images: jax.Array) -> jax.Array:
    """InfoNCE, in which each row's positive is the next one."""
    z = jax.vmap(optax.projections.projection_l2_sphere)(model(images))
    scores = jnp.fill_diagonal(z @ z.T / 0.1, -jnp.inf, inplace=False)
    labels = jnp.roll(jnp.arange(len(z)), -1)
    return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()


def main() -> None:
    jaxsync.use_cpu_devices(2)
    work = classifier("resnet18", 31, 64)
    print(work.title)
    trainer = jaxsync.Trainer(work.net, optax.sgd(LEARNING_RATE, MOMENTUM), contrastive)
    steps = {
        "contrastive": lambda: float(trainer.step(work.inputs).loss),
        "row-wise": jaxsync_step(work),
    }
    compare_two(steps, rounds=10, repeats=3)


if __name__ == "__main__":
    main()
