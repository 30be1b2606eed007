import _thread
import gc
import os
import signal
import sys
import time
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from small_run import Net, batches, new_trainer, squared_error
from twins import (
    assert_close,
    assert_identical,
    assert_same_state,
    cross_entropy,
    rows,
    sgd,
    torch_steps,
    twins,
)

from jaxsync import NonFiniteWarning, RecompilationWarning, Trainer


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_step_with_a_nan_on_one_device_is_skipped(backend, micro_batches):
    _, model = twins(backend)
    clean, hit = (
        Trainer(model, sgd(), cross_entropy, devices=[0, 1], micro_batches=micro_batches)
        for _ in range(2)
    )
    bad = rows(8, 2)
    bad[0][-1, 0] = np.nan
    with pytest.warns(
        NonFiniteWarning, match="Step 2 was skipped, because the loss was nan"
    ) as caught:
        history = hit.fit([rows(8), bad, rows(8, 1)])
    assert caught[0].filename == __file__
    assert history == clean.fit([rows(8), rows(8, 1)])
    assert (hit.steps, hit.skipped_steps) == (3, 1)
    assert_identical(hit.model, clean.model)


def test_the_last_steps_of_a_loop_are_reported_too():
    trainer, (batch,) = new_trainer([0]), batches(4)
    looks = [lambda t: t.model, lambda t: t.optimizer_state, lambda t: t.evaluate([batch])]
    for look in [*looks, None]:
        trainer.step(batch)
        trainer.step(batch * np.nan)
        with pytest.warns(NonFiniteWarning, match=f"Step {trainer.steps} was skipped"):
            if look:
                look(trainer)
            else:
                del trainer
                gc.collect()


def test_a_trainer_that_its_loss_holds_is_freed_with_steps_under_way():
    class Experiment:
        def __init__(self):
            self.trainer = Trainer(Scaled(), sgd(), self.loss, devices=[0])

        def loss(self, model, x):
            return model.w * x

    trainer = weakref.ref((experiment := Experiment()).trainer)
    trainer().step(np.ones(2))
    del experiment
    gc.collect()
    assert trainer() is None


def test_a_compute_dtype_that_no_layer_takes_is_pointed_out():
    model = nnx.Linear(4, 1, dtype=jnp.float32, rngs=nnx.Rngs(0))
    trainer = Trainer(model, sgd(), lambda m, x: m(x), compute_dtype=jnp.bfloat16, devices=[0])
    with pytest.warns(UserWarning, match="`compute_dtype` has no effect"):
        trainer.step(batches(4)[0])


def test_a_run_of_bad_gradients_raises_within_the_lag():
    def loss_fn(model, x):
        return jnp.sqrt(abs(model(x) * 0))

    trainer = Trainer(Net(), sgd(), loss_fn, devices=[0, 1], max_skipped_steps=3)
    with (
        pytest.warns(NonFiniteWarning, match="the gradient of `norm.bias` was not finite"),
        pytest.raises(FloatingPointError, match=r"3 steps in a row.*gradient of `norm\.bias`"),
    ):
        for batch in batches(4) * 100:
            assert trainer.step(batch).skipped
    assert trainer.steps == 3 + 4
    assert_identical(trainer.model, Net())


@pytest.mark.usefixtures("x64")
def test_the_trainer_outlives_errors_in_the_loader_and_the_loss(backend):
    def loader():
        yield rows(6)
        raise OSError("a bad disk")

    def loss_fn(model, batch):
        losses = cross_entropy(model, batch)
        if len(batch) > 2:
            raise KeyError("a typo")
        return losses

    net, model = twins(backend)
    trainer = Trainer(model, sgd(), loss_fn, devices=[0, 1])
    with pytest.raises(OSError, match="a bad disk"):
        trainer.fit(loader())
    with pytest.raises(KeyError, match="a typo"):
        trainer.step((*rows(6), "more"))
    history = trainer.fit([rows(6, 1)])
    assert_close(history["loss"], torch_steps(net, [rows(6), rows(6, 1)])[1:])
    assert_same_state(trainer.model, net)


def test_ctrl_c_at_any_moment_leaves_the_last_complete_step(monkeypatch):
    def press_after(delay):
        # `Thread.start` waits for the thread, and the signal could land in that wait.
        _thread.start_new_thread(
            lambda: time.sleep(delay) or os.kill(os.getpid(), signal.SIGINT), ()
        )

    def press_again(lost, report=sys.unraisablehook):
        """Python drops an exception that lands in a finalizer or a callback of its collector."""
        press_after(0.005) if lost.exc_type is KeyboardInterrupt else report(lost)

    monkeypatch.setattr(sys, "unraisablehook", press_again)
    trainer, reference = new_trainer([0, 1]), new_trainer([0, 1])
    (batch,) = batches(4)
    trainer.step(batch)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for delay in np.random.default_rng(0).uniform(0.001, 0.01, 100):
            with pytest.raises(KeyboardInterrupt):
                press_after(delay)
                for _ in range(2000):
                    trainer.step(batch)
                    if trainer.steps % 3 == 0:
                        trainer.model.train()
    finally:
        signal.signal(signal.SIGINT, handler)
    for _ in range(trainer.steps):
        reference.step(batch)
    assert_identical(trainer.model, reference.model)


class Scaled(nnx.Module):
    def __init__(self):
        self.w, self.factor = nnx.Param(jnp.ones(())), 1.0


CHANGING = {
    r"`batch\['x'\]` keeps changing: rows of float32\[1\], rows of float32\[2\]": lambda model, i: {
        "x": np.ones((2, i))
    },
    r"`batch\['epoch'\]` keeps changing: 1, 2, 3": lambda model, i: {"x": np.ones(2), "epoch": i},
    "the number of rows per device": lambda model, i: {"x": np.ones(i)},
    "the model's `factor`": lambda model, i: setattr(model, "factor", i) or {"x": np.ones(2)},
}


@pytest.mark.parametrize("message", CHANGING)
def test_repeated_compilation_names_its_cause_once(message):
    trainer = Trainer(Scaled(), sgd(), lambda m, b: (m.w * b["x"]) ** m.factor, devices=[0])
    for i in range(1, 7):
        batch = CHANGING[message](trainer.model, i)
        with (
            pytest.warns(RecompilationWarning, match=message)
            if i == 5
            else warnings.catch_warnings()
        ):
            trainer.step(batch)
    assert trainer.steps == 6


def test_a_dataloader_with_workers():
    (data,) = batches(10)
    loader = torch.utils.data.DataLoader(data, 4, num_workers=1, multiprocessing_context="spawn")
    assert new_trainer([0, 1]).fit(loader) == new_trainer([0, 1]).fit(np.split(data, [4, 8]))


def test_fit_reads_the_next_batch_before_anything_waits_for_a_step():
    events = []

    def loader():
        for number, batch in enumerate(batches(4, 4, 4), 1):
            events.append(f"read {number}")
            yield batch

    new_trainer([0]).fit(loader(), on_step=lambda _, result: events.append(f"step {result.step}"))
    assert events == ["read 1", "read 2", "step 1", "read 3", "step 2", "step 3"]


def test_a_step_returns_while_the_devices_work():
    def slow(model, x):
        matrix = jnp.eye(128) * jax.lax.stop_gradient(model.w1[0, 0])
        spun = jax.lax.fori_loop(0, 3000, lambda _, a: jnp.tanh(a @ a), matrix)
        return squared_error(model, x)[0] + spun.sum()

    trainer = Trainer(Net(), optax.sgd(0.1), slow, devices=[0, 1])
    results = [trainer.step(batch) for batch in batches(4, 4, 4)]
    assert not results[1].loss.is_ready()
