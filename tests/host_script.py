"""What each of two processes runs in `test_hosts`: `host_script.py PORT RANK JOB DIRECTORY`."""

import json
import signal
import sys
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from loader_kinds import Level
from small_run import batches, join_hosts, new_trainer

import jaxsync

#: Each host's batches. The second has none left for the last step.
TRAIN = batches(5, 4, 3), batches(2, 1, seed=1)
VALIDATION = batches(1, seed=2), batches(4, 3, seed=3)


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


class Writer(list):
    def add_scalar(self, name, value, step):
        self.append(name)


def fail_on_the_second_host(rank):
    if rank == 1:
        raise KeyError("a typo")


def steps_run_ahead(rank):
    """Whether a step is still under way once the next batch is agreed on, and `on_step` runs."""

    def slow(model, x):
        matrix = jnp.eye(128) * jax.lax.stop_gradient(model.w[...])
        spun = jax.lax.fori_loop(0, 1000, lambda _, a: jnp.tanh(a @ a), matrix)
        return (model.w - x) ** 2 + spun.sum()

    def on_step(_, result):
        ready.append(result.loss.is_ready())

    ready = []
    trainer = jaxsync.Trainer(Level(), optax.sgd(0.1), slow)
    trainer.fit(batches(*[3 + rank] * 3), on_step=on_step, writer=Writer(), progress=False)
    return not ready[1]


def exit_status_after_sigterm(trainer, rank):
    def on_step(_, result):
        if rank == 1 and result.step == first:
            signal.raise_signal(signal.SIGTERM)
        time.sleep(0.02)

    first = trainer.steps + 1
    try:
        trainer.fit(TRAIN[rank], 200, on_step=on_step, progress=False)
    except SystemExit as ended:
        return ended.code


def mixing_loss(model, batch):
    y = model(batch["x"]) * batch["scale"]
    return jnp.sort(jax.nn.logsumexp(y @ y.T, 1))[-2:].sum() / len(y) + (y - y[::-1]).std()


def mixing_run(batches, devices=None):
    """Rows meet in the loss, and each step has another `Shared` value."""
    model = nnx.Sequential(jaxsync.SyncBatchNorm(4), nnx.Linear(4, 2, rngs=nnx.Rngs(0)))
    trainer = jaxsync.Trainer(model, optax.sgd(0.1), mixing_loss, devices=devices)
    loader = [{"x": x, "scale": jaxsync.Shared(1.0 + i)} for i, x in enumerate(batches)]
    return trainer, trainer.fit(loader, progress=False)["loss"]


def run_in_steps(loader, validation, directory, devices=None):
    """It is stopped where the second host has run out of batches, and then resumed."""
    for steps in (2, 7):
        options = {"val_loader": validation, "checkpoints": directory, "progress": False}
        history = new_trainer(devices).fit(loader, steps=steps, validate_every=2, **options)
    return history


def message_for_a_bad_label(rank):
    def loss_fn(model, labels):
        return optax.softmax_cross_entropy_with_integer_labels(
            model.w * jnp.ones((len(labels), 3)), labels
        )

    trainer = jaxsync.Trainer(Level(), optax.sgd(0.1), loss_fn)
    with warnings.catch_warnings(action="ignore"):
        return message_of(lambda: trainer.fit([np.array([0, 7 * rank])], progress=False))


def main(port, rank, job, directory):
    jax.config.update("jax_enable_x64", True)
    jaxsync.use_cpu_devices(2)
    join_hosts(port, rank)
    trainer = new_trainer()
    if job == "start":
        fit(trainer, rank, directory, lambda _, result: wait_to_be_killed(rank, result))
        return
    steps = []
    report = {"history": fit(trainer, rank, directory, lambda _, r: steps.append(r.step))}
    report["steps"] = steps
    report["in steps"] = run_in_steps(TRAIN[rank], VALIDATION[rank], Path(directory, "steps"))
    report["label error"] = message_for_a_bad_label(rank)
    report["steps run ahead"] = steps_run_ahead(rank)
    report["loader error"] = message_of(lambda: trainer.fit(failing_loader(rank)))
    report["shape error"] = message_of(lambda: trainer.step(np.ones((2, 4 + rank))))
    report["loss"] = float(trainer.step(TRAIN[0][0][: 5 * rank]).loss)
    report["weights"] = weights(trainer)
    report["predictions"] = trainer.predict(VALIDATION[rank]).tolist()
    report["callback error"] = message_of(
        lambda: trainer.fit(TRAIN[rank], on_step=lambda *_: fail_on_the_second_host(rank))
    )
    mixing, report["mixing loss"] = mixing_run(TRAIN[rank])
    unequal = {"x": TRAIN[rank][0], "scale": jaxsync.Shared(1.0 + rank)}
    report["shared error"] = message_of(lambda: mixing.step(unequal))
    report["written"] = writer = Writer()
    # One host's callback is enough to add a figure, and to stop.
    on_epoch = (lambda _, figures: figures.update(miou=0.5) or True) if rank else None
    report["miou"] = trainer.fit(TRAIN[rank], 5, on_epoch=on_epoch, writer=writer)["miou"]
    report["exit status"] = exit_status_after_sigterm(trainer, rank)
    Path(directory, f"report {rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
