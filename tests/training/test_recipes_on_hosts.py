"""Torch's optimizers, phases, the average and sharded state, on two real processes on loopback."""

import contextlib
import itertools
import pickle
import socket

import jax
import numpy as np
import pytest
import recipe_host_script as script
import torch
from recipes import TorchGanLoop, assert_same_optimizer, gan_trainer
from small_run import output_of, start_python


def joined(loaders):
    steps = ([b for b in step if b is not None] for step in itertools.zip_longest(*loaders))
    return [jax.tree.map(lambda *parts: np.concatenate(parts), *step) for step in steps]


@pytest.mark.usefixtures("x64")
@pytest.mark.sweep
def test_hosts_with_unequal_rows_resume_and_equal_one_process(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with contextlib.ExitStack() as stack:
        hosts = [start_python(script.__file__, port, rank, tmp_path) for rank in (0, 1)]
        for host in hosts:
            stack.enter_context(host)
            stack.callback(host.kill)
        for host in hosts:
            output_of(host)

    loop = TorchGanLoop(joined(script.GAN) * 2, script.WIDTH)
    alone = gan_trainer(script.WIDTH, devices=range(3))
    alone.restore(tmp_path)
    assert_same_optimizer(alone.optimizer_state["g"], loop.optimizers["g"])
    for rank in (0, 1):
        report = pickle.loads((tmp_path / f"report {rank}").read_bytes())
        assert report["parts"] == [(1, script.WIDTH)]  # a quarter of the last layer's moment
        expected = [loop.gan.state_dict(), loop.average.state_dict()]
        torch.testing.assert_close(report["gan"], expected, rtol=1e-8, atol=1e-8)
        for name, optimizer in loop.optimizers.items():
            assert_same_optimizer(report["optimizers"][name], optimizer)
