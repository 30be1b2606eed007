"""Which batches share a compiled program."""

import gc

import jax
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from rows.test_rows import SPLITTABLE, Model, with_backward
from twins import assert_close, sgd

import jaxsync
import torch_bridge
from jaxsync import Trainer
from jaxsync._parallel import programs
from jaxsync._partition import Plan

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize(
    "name", ["powers of the number of rows", "each row's own entries", "noise", "variance"]
)
def test_a_short_batch_is_exact_in_the_program_of_a_full_one(name, compilations):
    trainer = Trainer(Model(), optax.sgd(0.0), SPLITTABLE[name], devices=range(4))
    for size in (12, 7, 2):
        x = jax.numpy.array(np.random.default_rng(size).normal(size=(size, 2, 3)))
        assert_close(trainer.step(x).loss, jax.jit(SPLITTABLE[name])(Model(), x).mean())
    assert len(compilations) == 1


def test_a_backward_rule_is_not_reused_for_another_batch_size():
    call = jaxsync.extend.ParallelCall(lambda _, x: with_backward(lambda g: g / len(g))(x), [0, 1])
    for size in (8, 5):
        gradient = jax.grad(lambda x: call(Model(), x).sum())(np.ones(size))
        assert_close(gradient, np.full(size, 1 / size))


def test_small_batches_that_keep_coming_leave_a_large_program(compilations):
    trainer = Trainer(Model(), sgd(), lambda model, x: model(x), devices=[0, 1])
    trainer.evaluate([np.ones((4096, 3))])
    counts = []
    for size in (512, 8, 512, 8, 512, 8, 8, 8, 8):
        trainer.step(np.ones((size, 3)))
        counts.append(len(compilations))
    assert counts == [2, 2, 2, 2, 2, 2, 2, 3, 3]


def test_a_setting_of_jax_or_the_bridge_is_part_of_the_program():
    parallel = jaxsync.DataParallel(torch.nn.Linear(4, 2), [0, 1])
    x = np.ones((3, 4), np.float32)
    assert parallel(x).dtype == np.float32
    with torch_bridge.autocast(torch.bfloat16):
        assert parallel(x).dtype == jax.numpy.bfloat16


def test_a_closed_over_tracer_is_each_calls_own():
    factor = []
    call = jaxsync.extend.ParallelCall(lambda m, x: x * factor[-1], [0, 1])

    def total(a):
        factor.append(a)
        return (call(nnx.Dict(), np.ones(3)) ** 2).sum()

    assert [jax.grad(total)(a) for a in (1.0, 2.0)] == [6, 12]


def test_dropped_programs_are_freed(monkeypatch):
    def alive():
        gc.collect()
        plans = sum(type(value) is Plan for value in gc.get_objects())
        return plans, len(jax.devices()[0].client.live_executables())

    monkeypatch.setattr(programs, "MAX_CACHED_PROGRAMS", 1)
    trainer = Trainer(Model(), sgd(), lambda model, x: model(x), devices=[0, 1])
    counts = []
    for length in range(1, 5):
        trainer.step(np.ones((2, length, 3)))
        trainer._run.engine.pending.settle()  # a step holds its plan until it has been checked
        counts.append(alive() if length % 2 == 0 else None)
    assert counts[3] <= counts[1]
