"""What each of two processes runs in `test_hosts`: `host_script.py PORT RANK JOB DIRECTORY`."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from small_run import batches, new_trainer

import jaxsync

#: Each host's batches. The second has none left for the last step.
TRAIN = batches(5, 4, 3), batches(2, 1, seed=1)
VALIDATION = batches(1, seed=2), batches(4, 3, seed=3)
HEARTBEAT_SECONDS = 10


def weights(trainer):
    state = nnx.state(trainer.model, (nnx.Param, nnx.BatchStat))
    return [np.asarray(leaf).tolist() for leaf in jax.tree.leaves(state)]


def failing_loader(rank):
    if rank == 1:
        raise OSError("a bad disk")
    yield from TRAIN[rank]


def message_of(call):
    try:
        call()
    except Exception as error:
        return str(error)


def fit(trainer, rank, directory, on_step=None):
    checkpoints = jaxsync.Checkpoints(directory, every_steps=1, keep=2)
    return trainer.fit(
        TRAIN[rank], 2, val_loader=VALIDATION[rank], checkpoints=checkpoints, on_step=on_step
    )


def wait_to_be_killed(rank, result):
    if rank == 1 and result.step == 5:
        print("waiting", flush=True)
        sys.stdin.read()


def main(port, rank, job, directory):
    jax.config.update("jax_enable_x64", True)
    jaxsync.use_cpu_devices(2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
    )
    trainer = new_trainer()
    if job == "start":
        fit(trainer, rank, directory, lambda _, result: wait_to_be_killed(rank, result))
        return
    steps = []
    report = {"history": fit(trainer, rank, directory, lambda _, r: steps.append(r.step))}
    report["steps"] = steps
    report["loader error"] = message_of(lambda: trainer.fit(failing_loader(rank)))
    report["shape error"] = message_of(lambda: trainer.step(np.ones((2, 4 + rank))))
    report["loss"] = float(trainer.step(TRAIN[0][0][: 5 * rank]).loss)
    report["weights"] = weights(trainer)
    report["predictions"] = trainer.predict(VALIDATION[rank]).tolist()
    Path(directory, f"report {rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
