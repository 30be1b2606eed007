"""Interrupts real runs with real signals at seeded moments, and starts them again until they end.

`make interruptions` runs the long sweep. Each process of a run is this file too.
"""

import contextlib
import json
import os
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from loader_kinds import SAVED, STEPS, level_trainer, seed_everything, signature, torch_loader
from small_run import join_hosts, start_python

import jaxsync

SECONDS_PER_STEP = 0.03


class Setup(NamedTuple):
    hosts: int
    #: A name in `SAVED`, or how a DataLoader starts its persistent workers.
    loader: str
    epochs: int


class Blow(NamedTuple):
    number: signal.Signals
    #: Whether all processes get it, workers too, as from a terminal or a scheduler. Else one does.
    hits_all: bool


def loaders(setup, host):
    def build():
        if setup.loader in SAVED:
            return SAVED[setup.loader]()
        workers = {"num_workers": 2 // setup.hosts, "multiprocessing_context": setup.loader}
        return torch_loader(shuffle=True, persistent_workers=True, **workers)

    train, validation = build(), SAVED["augmenting"]()
    seed_everything(host)
    return train, validation


def train(setup, directory, host, port):
    def on_step(_, result):
        print("step", result.step, float(result.metrics["rows"]), flush=True)
        time.sleep(SECONDS_PER_STEP)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    if setup.hosts > 1:
        join_hosts(port, host)
    trainer = level_trainer(jax.devices())
    loader, validation = loaders(setup, host)
    history = trainer.fit(
        loader,
        setup.epochs,
        val_loader=validation,
        on_step=on_step,
        checkpoints=jaxsync.Checkpoints(directory, every_steps=2, keep=1),
        progress=False,
    )
    print("end", json.dumps([float(trainer.model.w[...]), history["loss"]]), flush=True)


def plain_loop(setup):
    """Each step's rows, the last weight and each epoch's loss, without `fit` or processes."""
    by_host = []
    for host in range(setup.hosts):
        loader, validation = loaders(setup, host)
        by_host.append([])
        for _ in range(setup.epochs):
            by_host[-1] += [np.array(batch.tolist(), np.float32) for batch in loader]
            list(validation)
    batches = list(map(np.concatenate, zip(*by_host, strict=True)))
    trainer = level_trainer()
    losses = [float(trainer.step(batch).loss) for batch in batches]
    by_epoch = np.reshape(losses, (-1, STEPS)).mean(1)
    return list(map(signature, batches)), float(trainer.model.w[...]), by_epoch


@contextlib.contextmanager
def started(setup, directory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with contextlib.ExitStack() as stack:
        processes = []
        for host in range(setup.hosts):
            arguments = json.dumps([setup, str(directory), host, port])
            processes.append(start_python(__file__, "train", arguments, start_new_session=True))
            stack.enter_context(processes[-1])
            stack.callback(signal_group, processes[-1], signal.SIGKILL)
        yield processes


def signal_group(process, number):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def strike(processes, blow, rng):
    """Returns the first host's lines up to the blow."""
    lines, steps = [], rng.integers(1, 2 * STEPS + 1)
    while steps and (line := processes[0].stdout.readline()):
        lines.append(line)
        steps -= line.startswith("step")
    time.sleep(rng.uniform(0, 2 * SECONDS_PER_STEP))
    if blow.hits_all:
        for process in processes:
            signal_group(process, blow.number)
    else:
        processes[rng.integers(len(processes))].send_signal(blow.number)
    return lines


def saved_steps(directory):
    trainer = level_trainer()
    trainer.restore(directory)
    return trainer.steps


def check(setup, blows, seed, directory):
    rng, seen = np.random.default_rng(seed), []
    for blow in [*blows, None]:
        with started(setup, directory) as processes:
            lines = strike(processes, blow, rng) if blow else []
            if blow and blow.number != signal.SIGTERM and setup.hosts > 1:
                time.sleep(1)  # and then, as a scheduler does, end what is left of the job
                for process in processes:
                    signal_group(process, signal.SIGKILL)
            for process in processes:
                process.wait(timeout=120)
                signal_group(process, signal.SIGKILL)  # orphaned workers hold the pipe open
            lines += processes[0].stdout.readlines()
            output = "".join(lines + [process.stdout.read() for process in processes[1:]])
        steps = [line.split()[1:] for line in lines if line.startswith("step")]
        seen += [(int(step), float(rows)) for step, rows in steps]
        if blow and blow.number == signal.SIGTERM:
            assert [process.returncode for process in processes] == [143] * setup.hosts, output
            # A step whose worker died under it is saved before it is reported.
            assert saved_steps(directory) - seen[-1][0] in (0, blow.hits_all), output
        assert "ResumeWarning" not in output, output
        assert ("\nend" in output) == (blow is None), output

    rows, weight, losses = plain_loop(setup)
    np.testing.assert_allclose([x for _, x in seen], [rows[step - 1] for step, _ in seen], 1e-6)
    end = json.loads(next(line for line in lines if line.startswith("end")).removeprefix("end"))
    np.testing.assert_allclose([end[0], *end[1]], [weight, *losses], 1e-5)


def sweep(seeds=4):
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGKILL
    blows = [Blow(number, hits_all) for number in numbers for hits_all in (False, True)]
    for seed in range(int(seeds)):
        for hosts in (1, 2):
            loader = ["spawn", "own examples", "forkserver", "buckets"][seed % 4]
            setup = Setup(hosts, loader, epochs=20 if hosts == 1 else 60)
            order = np.random.default_rng(seed).permutation(len(blows))
            with tempfile.TemporaryDirectory() as directory:
                check(setup, [blows[index] for index in order], seed, Path(directory))
            print(f"seed {seed}, {setup}: the same rows and weights after {len(blows)} blows")


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        setup, *details = json.loads(sys.argv[2])
        train(Setup(*setup), *details)
    else:
        sweep(*sys.argv[1:])
