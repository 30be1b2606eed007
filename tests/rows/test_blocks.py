"""Blocks that a program repeats share their code, and still give each their own results."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from twins import arrays_of, assert_close

import jaxsync
from jaxsync._partition.running import blocks, interpreter

pytestmark = pytest.mark.usefixtures("x64")

DEPTH = 3


class Layer(nnx.Module):
    def __init__(self, number):
        self.w = nnx.Param(jnp.array(np.random.default_rng(number).normal(size=(3, 3))))
        self.bn = jaxsync.SynchronizedBatchNorm1d(3)

    def __call__(self, x):
        return x + jax.nn.relu(self.bn(x @ self.w[...]))


class Stack(nnx.Module):
    def __init__(self):
        self.layers = nnx.List([Layer(number) for number in range(DEPTH)])


def dropped(i, x, impl="threefry2x32"):
    key = jax.random.fold_in(jax.random.key(0, impl=impl), i)
    return x * jax.random.bernoulli(jax.random.split(key)[1], 0.9 - i / 10, x.shape)


def with_scaled_gradient(i, x):
    scaled = jax.custom_vjp(lambda x: x)
    scaled.defvjp(lambda x: (x, None), lambda _, g: (g * (2.0 if i == 2 else 0.5),))
    return scaled(x)


def with_hidden_rule(i, x):
    """Both closures print alike, inside a loop that is not planned."""
    scaled = jax.custom_jvp(lambda x: x)
    scaled.defjvp(lambda xs, ts: (xs[0], ts[0] * (jnp.sin, jnp.cos, jnp.tanh)[i](xs[0])))
    return lax.map(scaled, x)


#: What follows layer `i`, and how many layers then share their code.
HOOKS = {
    "dropout": (dropped, DEPTH),
    "other generator": (lambda i, x: dropped(i, x, "rbg"), DEPTH),
    "other operands": (lambda i, x: x - jnp.sin(x) if i else jnp.sin(x) - x, DEPTH - 1),
    "other parameters": (lambda i, x: jnp.tanh(x) ** (2 if i else 3), DEPTH - 1),
    "other rule": (with_scaled_gradient, DEPTH - 1),
    "hidden rule": (with_hidden_rule, 0),
}


@pytest.fixture
def shared(monkeypatch):
    """The layers that were run as a shared block."""
    found = []

    def in_blocks(plan):
        pieces = blocks.in_blocks(plan)
        found.extend(p for p, key in pieces if key and "dot_general" in [s.name for s in p.steps])
        return pieces

    monkeypatch.setattr(interpreter, "in_blocks", in_blocks)
    return found


def check(loss_fn):
    """Compares a step with plain JAX on the whole batch."""
    x = np.random.default_rng(1).normal(size=(7, 3))
    trainer = jaxsync.Trainer(Stack(), optax.sgd(1.0), loss_fn, devices=range(3))
    loss = trainer.step(x).loss

    @nnx.jit
    def step(model):
        loss, grads = nnx.value_and_grad(lambda model: loss_fn(model, x).mean())(model)
        nnx.update(model, jax.tree.map(jnp.subtract, nnx.state(model, nnx.Param), grads))
        return loss

    assert_close(loss, step(model := Stack()))
    jax.tree.map(assert_close, arrays_of(trainer.model), arrays_of(model))


@pytest.mark.parametrize("name", HOOKS)
def test_blocks_share_code_only_where_it_is_the_same(name, shared):
    hook, count = HOOKS[name]

    def loss_fn(model, x):
        for i, layer in enumerate(model.layers):
            x = hook(i, layer(x))
        return x**2

    check(loss_fn)
    assert len(shared) == count


def test_tied_weights_and_values_that_leave_midway(shared):
    def loss_fn(model, x):
        taps = [x]
        for i in range(DEPTH):
            taps.append(model.layers[i // 2](taps[-1]))
        return taps[-1] * taps[2] + lax.stop_gradient(taps[3])

    check(loss_fn)
    assert shared


def test_small_draws_use_the_generator_once_for_all_layers(monkeypatch):
    names, run = [], interpreter._run
    monkeypatch.setattr(
        interpreter, "_run", lambda step, *a, **k: names.append(step.name) or run(step, *a, **k)
    )
    keys = list(jax.random.split(jax.random.key(0), 5))

    def loss_fn(model, x):
        masks = [jax.random.uniform(jax.random.fold_in(key, 7), x.shape) for key in keys]
        return sum(i * mask for i, mask in enumerate(masks)) * model.layers[0](x)

    check(loss_fn)
    assert (names.count("random_fold_in"), names.count("random_bits")) == (1, 1)
