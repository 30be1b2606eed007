"""A small training run that needs no torch, so that other processes start it quickly."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxsync


class Net(nnx.Module):
    def __init__(self, dropout=0.0, width=5):
        rng = np.random.default_rng(0)
        self.w1 = nnx.Param(jnp.array(rng.normal(size=(4, width))))
        self.norm = jaxsync.SynchronizedBatchNorm1d(width)
        self.dropout = nnx.Dropout(dropout, rngs=nnx.Rngs(0))
        self.w2 = nnx.Param(jnp.array(rng.normal(size=(width, 1))))

    def __call__(self, x):
        return self.dropout(jnp.tanh(self.norm(x @ self.w1[...]))) @ self.w2[...]


def squared_error(model, x):
    errors = model(x)[:, 0] - x.sum(1)
    return errors**2, {"absolute": abs(errors)}


def new_trainer(devices=None, *, seed=0, **sizes):
    # From an int32 count the rate would be float32, and its rounding would depend on XLA's flags.
    schedule = optax.linear_schedule(0.1, 0.01, 10)
    optimizer = optax.adam(lambda count: schedule(count.astype(float)))
    return jaxsync.Trainer(Net(**sizes), optimizer, squared_error, devices=devices, seed=seed)


def batches(*sizes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(size, 4)) for size in sizes]


def start_python(*args, **options):
    """A child process that can import this folder."""
    tests = Path(__file__).parent
    settings = {"PYTHONPATH": f"{tests}{os.pathsep}{tests.parent}"}
    return subprocess.Popen(
        [sys.executable, *map(str, args)],
        env=os.environ | settings,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def join_hosts(port, host):
    """Makes this process one of two, which meet on loopback."""
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=host,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=10,
    )


def output_of(process):
    output = process.communicate(timeout=400)[0]
    assert process.returncode == 0, output
    return output
