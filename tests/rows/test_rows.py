"""Whatever a program does with its rows, the result is that of one device, and slowness is told."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from twins import arrays_of, assert_close

import jaxsync
from jaxsync import Trainer, batch_mean

pytestmark = pytest.mark.usefixtures("x64")


class Model(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.array(np.random.default_rng(0).normal(size=(3, 3))))
        self.bn = jaxsync.SynchronizedBatchNorm1d(3)

    def __call__(self, x):
        return jnp.tanh(x @ self.w[...])


def check(loss_fn, size=7, devices=3, reference=None):
    """Compares a step with plain JAX on the whole batch, outside any map."""
    x = np.random.default_rng(1).normal(size=(size, 2, 3))
    trainer = Trainer(Model(), optax.sgd(1.0), loss_fn, devices=range(devices))
    loss = trainer.step(x).loss

    @nnx.jit
    def step(model):
        whole = reference or loss_fn
        loss, grads = nnx.value_and_grad(lambda model: whole(model, jnp.array(x)).mean())(model)
        nnx.update(model, jax.tree.map(jnp.subtract, nnx.state(model, nnx.Param), grads))
        return loss

    assert_close(loss, step(model := Model()))
    jax.tree.map(assert_close, arrays_of(trainer.model), arrays_of(model))


def time_first(m, x):
    y = m.bn(m(x).swapaxes(0, 1).reshape(-1, 3))
    return y.reshape(2, -1, 3).swapaxes(0, 1) * x


def two_views(m, x):
    first, second = jnp.split(m.bn(m(jnp.concatenate([x[:, 0], x[:, 1]]))), 2)
    return first * second


def gradient_penalty(m, x):
    def critic(x):
        return (jaxsync.batch_norm(m(x))[0] ** 3).sum()

    return jax.grad(critic)(x) ** 2


def recurrent(m, x):
    return lax.scan(lambda h, t: (m(h + t), h), jnp.zeros((len(x), 3)), x.swapaxes(0, 1))[0]


def own_entries(m, x):
    y = m(x[:, 0])
    picked = jnp.arange(len(x)), x[:, 1].argmax(1)
    return (
        y[picked] + y.at[picked].set(0).sum(1) + jnp.take_along_axis(y, picked[1][:, None], 1)[:, 0]
    )


SPLITTABLE = {
    "frames folded into rows": lambda m, x: m.bn(m(x).reshape(-1, 3)) * x.reshape(-1, 3),
    "time first, folded": time_first,
    "time first": lambda m, x: m.bn(m(x).transpose(1, 2, 0)) * x.transpose(1, 2, 0),
    "both folds in one layer": lambda m, x: (
        time_first(m, x) * m.bn(x.reshape(-1, 3)).reshape(x.shape)
    ),
    "two views stacked": two_views,
    "batch norm in a jitted function": lambda m, x: (
        nnx.jit(lambda m, x: m.bn(m(x)))(m, x[:, 0]) * x[:, 1]
    ),
    "batch norm on parameters": lambda m, x: x @ m.bn(m.w[...]),
    "mean": lambda m, x: (m.bn(m(x[:, 0])) * x[:, 1]).mean(),
    "means and a penalty": lambda m, x: (
        m(x).mean() - 0.3 * (m(x) ** 2).mean(0).sum() + (m.w[...] ** 2).sum()
    ),
    "sum": lambda m, x: m(x).sum(),
    "sum over the number of rows": lambda m, x: m(x).sum() / len(x),
    "ratio of sums": lambda m, x: (m(x) * (x > 0)).sum() / (x > 0).sum(),
    "sum over a constant": lambda m, x: m(x).sum() / 3,
    "root of a mean": lambda m, x: jnp.sqrt((m(x) ** 2).mean()),
    "number of rows": lambda m, x: m(x).mean() + (m.w[...] ** 2).sum() / len(x),
    "maximum": lambda m, x: m(x).max() + (x > 9).any(),
    "mean in a jitted function": lambda m, x: nnx.jit(lambda m: m.bn(m(x[:, 0]))[:, 0].mean())(m),
    "autoencoder": lambda m, x: (jaxsync.batch_sum(m(x)) - 0.5 * (m(x) ** 2).sum()) / len(x),
    "function of batch means": lambda m, x: (
        batch_mean(m(x)) / batch_mean(m(x) ** 2, x[:, 0, 0] > 0)
    ),
    "centred by the batch": lambda m, x: (m(x) - batch_mean(m(x)) + batch_mean(m.w[...])) ** 2,
    "gradient penalty": gradient_penalty,
    "scan over time": recurrent,
    "map over rows": lambda m, x: lax.map(m, x),
    "each row's own entries": own_entries,
    "attention": lambda m, x: jax.nn.softmax(jnp.einsum("btc,bsc->bts", m(x), x)) @ x,
    "cond": lambda m, x: lax.cond(m.w[0, 0] > 0, m, jnp.sin, x),
    "squeeze": lambda m, x: m(x[:, :1]).squeeze().sum(1),
}


@pytest.mark.parametrize("name", SPLITTABLE)
def test_padded_batches_are_exact_on_every_device(name, caplog):
    check(SPLITTABLE[name])
    assert not caplog.records


@pytest.mark.parametrize("name", ["time first, folded", "mean", "sum", "squeeze"])
def test_one_row_on_a_device(name):
    check(SPLITTABLE[name], size=3, devices=4)


def misfolded(m, x):
    return m(x).swapaxes(0, 1).reshape(x.shape) * x


MIXING = {
    "centred by a plain mean": lambda m, x: (m(x) - m(x).mean(0)) ** 2,
    "contrastive": lambda m, x: jax.nn.logsumexp(m(x[:, 0]) @ x[:, 1].T, 1),
    "gradient of a batch mean": lambda m, x: jax.grad(lambda x: batch_mean(m(x)))(x) ** 2,
    "sum times one over the rows": lambda m, x: m(x).sum() * (1 / len(x)),
    "rows divided by their number": lambda m, x: m(x) / len(x),
    "number of rows in every row": lambda m, x: m(x) + (m.w[...] ** 2).sum() / len(x),
    "variance": lambda m, x: m(x).var(ddof=1),
    "deviation in a jitted function": lambda m, x: jax.jit(jnp.std)(m(x)),
    "rolled": lambda m, x: m(x) * jnp.roll(x, 1, 0),
    "reversed": lambda m, x: m(x) * x[::-1],
    "first row": lambda m, x: m(x) * x[0],
    "running sum": lambda m, x: m(x).cumsum(0),
    "sorted": lambda m, x: m(x) * x.sort(0),
    "neighbour by index": lambda m, x: m(x) * x[(jnp.arange(len(x)) + 1) % len(x)],
    "position": lambda m, x: m(x) * np.arange(len(x))[:, None, None],
    "folded one way, unfolded another": misfolded,
    "scan over rows": lambda m, x: lax.scan(lambda h, row: (m(h + row),) * 2, jnp.zeros((2, 3)), x)[
        1
    ],
    "fixed batch size": lambda m, x: m(x).reshape(6, 6),
}


@pytest.mark.parametrize("name", MIXING)
def test_mixed_rows_are_exact_on_every_device(name):
    check(MIXING[name], size=6, devices=4)


@pytest.mark.parametrize("size", [8, 6])
def test_own_collectives_never_see_padding(size):
    def gathered(m, x):
        return jax.nn.logsumexp(m(x[:, 0]) @ lax.all_gather(m(x[:, 1]), "batch", tiled=True).T, 1)

    check(gathered, size, 4, lambda m, x: jax.nn.logsumexp(m(x[:, 0]) @ m(x[:, 1]).T, 1))


def test_state_that_follows_from_a_plain_mean_is_the_whole_batchs():
    def loss_fn(m, x):
        m.bn.running_mean[...] = m(x).mean((0, 1))
        return m(x)

    check(loss_fn)


def test_sizes_that_the_first_prime_divides_mislead_nothing():
    check(lambda m, x: jnp.tile(m(x), 43).cumsum(2) / 43)


def test_batch_norm_on_noise_is_synchronized():
    def loss_fn(m, x):
        return m.bn(jnp.zeros((len(x), 3)) + lax.axis_index("batch"))

    trainer = Trainer(Model(), optax.sgd(1.0), loss_fn, devices=[0, 1])
    trainer.step(np.ones(5))
    assert_close(trainer.model.bn.running_mean[...], [0.1 * 2 / 5] * 3)
