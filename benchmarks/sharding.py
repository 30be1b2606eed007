"""ResNet-18's step under Adam, with its state sharded and with a copy on each device."""

import jax
import optax
from flax import nnx

import jaxsync
from benchmarks.support.steps import LEARNING_RATE, Step, cross_entropy
from benchmarks.support.timing import compare_two
from benchmarks.support.workloads import ROWS


def main() -> None:
    jaxsync.use_cpu_devices(2)
    work = ROWS["resnet18"]()

    def loss_fn(model: nnx.Module, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
        return cross_entropy(model(batch[0]), batch[1])

    def step(is_sharded: bool) -> Step:
        optimizer = optax.adam(LEARNING_RATE)
        trainer = jaxsync.Trainer(work.net, optimizer, loss_fn, shard_optimizer=is_sharded)
        return lambda: float(trainer.step((work.inputs, work.labels)).loss)

    compare_two({"sharded": step(True), "a copy on each device": step(False)}, rounds=8, repeats=3)


if __name__ == "__main__":
    main()
