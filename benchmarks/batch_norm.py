"""`SyncBatchNorm`, forward and backward, beside Flax's batch norm in both of its modes."""

import statistics
from collections.abc import Callable

import jax
import numpy as np
from flax import nnx

import jaxsync
from benchmarks.support.timing import interleave, spread


def both_passes(layer: nnx.Module, shape: tuple[int, ...]) -> Callable[[], object]:
    graphdef, params, state = nnx.split(layer, nnx.Param, ...)

    def forward(params: nnx.State, x: jax.Array) -> tuple[jax.Array, nnx.State]:
        layer = nnx.merge(graphdef, params, state, copy=True)
        return layer(x), nnx.state(layer, nnx.BatchStat)

    def passes(_: object, params: nnx.State, arrays: tuple[jax.Array, ...]) -> object:
        x, cotangent = arrays
        y, pull_back, statistics = jax.vjp(forward, params, x, has_aux=True)
        return y, pull_back(cotangent), statistics

    devices = jax.local_device_count()
    arrays = np.random.default_rng(0).standard_normal((2, devices, shape[0] // devices, *shape[1:]))
    placed = jax.pmap(lambda *arrays: arrays)(*arrays)
    # The results are donated to the next call, or mapping fresh memory would take most of it.
    mapped = jax.pmap(passes, "batch", in_axes=(0, None, 0))
    run = jax.jit(mapped, donate_argnums=0, keep_unused=True)
    results = mapped(None, params, placed)

    def call() -> None:
        nonlocal results
        results = jax.block_until_ready(run(results, params, placed))

    return call


def main() -> None:
    jaxsync.use_cpu_devices(2)
    for shape in [(32, 56, 56, 64), (32, 14, 14, 256)]:
        options = {"num_features": shape[-1], "axis_name": "batch", "rngs": nnx.Rngs(0)}
        layers = {
            "jaxsync": jaxsync.SyncBatchNorm(**options),
            "Flax, default": nnx.BatchNorm(**options),
            "Flax, stable": nnx.BatchNorm(**options, use_fast_variance=False),
        }
        times = interleave({name: both_passes(layers[name], shape) for name in layers}, 20, 5)
        print("x".join(map(str, shape)))
        for name, seconds in times.items():
            ratio = statistics.median(seconds) / statistics.median(times["jaxsync"])
            print(f"  {name:15}{spread(seconds):>22} ms, {ratio:.2f} times ours")


if __name__ == "__main__":
    main()
