"""Whatever a program does with its rows, all devices give the result of the whole batch."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.experimental import io_callback
from jax.interpreters import ad, mlir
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


def check(loss_fn, size=7, devices=3, reference=None, **options):
    """Compares a step with plain JAX on the whole batch, outside any map."""
    x = np.random.default_rng(1).normal(size=(size, 2, 3))
    trainer = Trainer(Model(), optax.sgd(1.0), loss_fn, devices=range(devices), **options)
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


def everyone(x):
    return lax.all_gather(x, "batch", tiled=True)


def with_backward(rule):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, g: (rule(g),))
    return function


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
    "powers of the number of rows": lambda m, x: (m(x) * (len(x) / 50)).sum() / len(x) ** 2,
    "centred by a plain mean": lambda m, x: (m(x) - m(x).mean(0)) ** 2 * 86,
    "gradient of a batch mean": lambda m, x: jax.grad(lambda x: batch_mean(m(x)))(x) ** 2,
    "variance": lambda m, x: m(x).var(ddof=1) + jax.jit(jnp.std)(m(x)),
    "position": lambda m, x: m(x) * np.arange(len(x))[:, None, None],
    "tied maxima": lambda m, x: (m(jnp.sign(x[:, :1, :1]) * jnp.ones(3))).max(),
    "weighted by a product": lambda m, x: m(x)[:, 0, 0] @ x[:, 1, 1],
    "sums by label": lambda m, x: jax.ops.segment_sum(m(x), x[:, 0].argmax(1), 3) ** 2,
    "noise": lambda m, x: m(jax.random.normal(jax.random.key(1), x.shape)) * x,
    "noise, time first": lambda m, x: (
        m(x).swapaxes(0, 1).reshape(-1, 3)
        * jax.random.bernoulli(jax.random.key(1), 0.5, (2 * len(x), 3))
    ),
    "a key for each row": lambda m, x: (
        m(x)
        * jax.vmap(lambda k: jax.random.uniform(k, (2, 3)))(
            jax.random.split(jax.random.key(2), len(x))
        )
    ),
    "one draw for all rows": lambda m, x: m(x) * jax.random.uniform(jax.random.key(3), (3,)),
    "statistics of each row": lambda m, x: jaxsync.batch_norm(m(x), feature_axes=(0, 2))[0] * x,
    "batch mean under vmap": lambda m, x: jax.vmap(
        lambda row: m(row) * batch_mean(m(row)), axis_name="batch"
    )(x),
    "batch norm under vmap": lambda m, x: (
        jax.vmap(lambda row: jaxsync.batch_norm(m(row))[0], axis_name="batch")(x) * x
    ),
    "clamped weight gradient": lambda m, x: (
        x @ with_backward(lambda g: g.clip(-0.1, 0.1))(m.w[...])
    ),
    "centred gradient": lambda m, x: with_backward(lambda g: g - g.mean(0) + 1)(m(x)) * x,
    "spectrum of a weight": lambda m, x: m(x).mean() + abs(jnp.fft.rfft(m.w[...], 256)).mean(),
    "remat": lambda m, x: nnx.remat(lambda m, x: m.bn(m(x[:, 0])) / len(x))(m, x) * x[:, 1],
    "while": lambda m, x: m(lax.while_loop(lambda h: abs(h).sum() < 99, lambda h: h * 2, x)),
    "solve": lambda m, x: jnp.linalg.solve(m(x) @ x.mT + 4 * jnp.eye(2), x),
    "a convolution for each row": lambda m, x: lax.conv_general_dilated(
        m(x).reshape(1, -1, 3), x.reshape(-1, 1, 3), [1], "SAME", feature_group_count=2 * len(x)
    ),
}


@pytest.mark.parametrize("name", SPLITTABLE)
def test_padded_batches_are_exact_and_gather_no_rows(name, caplog):
    caplog.set_level("INFO", "jaxsync")
    check(SPLITTABLE[name])
    assert not caplog.records


@pytest.mark.parametrize("name", ["time first, folded", "mean", "sum", "squeeze"])
def test_one_row_on_a_device(name):
    check(SPLITTABLE[name], size=3, devices=4)


def misfolded(m, x):
    return m(x).swapaxes(0, 1).reshape(x.shape) * x


clipping = jax.extend.core.Primitive("clipping")
clipping.def_abstract_eval(lambda x: x)
mlir.register_lowering(clipping, lambda _, x: [x])
ad.deflinear2(clipping, lambda cotangent, _: [cotangent.clip(0.01, 0.02)])

MIXING = {
    "contrastive": lambda m, x: jax.nn.logsumexp(m(x[:, 0]) @ x[:, 1].T, 1),
    "one row replaced": lambda m, x: lax.dynamic_update_slice(m(x), x[:1], (0, 0, 0)) ** 2,
    "half of the rows": lambda m, x: m.bn(m(x[::2, 0])) ** 3,
    "hardest rows again": lambda m, x: m.bn(m(x[lax.top_k(m(x)[:, 0, 0], 5)[1], 0])) ** 3,
    "an unknown primitive": lambda m, x: m(x) * jax.pure_callback(np.flipud, jax.typeof(x), x),
    "an unknown primitive that clips its gradient": lambda m, x: clipping.bind(m(x)) * x,
    "loop over rows": lambda m, x: sum(m(row) ** (i + 1) for i, row in enumerate(x)),
    "a condition for each row": lambda m, x: m(
        jax.vmap(lambda row: lax.while_loop(lambda h: abs(h).sum() < 9, lambda h: h * 2, row))(x)
    ),
    "rolled": lambda m, x: m(x) * jnp.roll(x, 1, 0),
    "reversed": lambda m, x: m(x) * x[::-1],
    "first row": lambda m, x: m(x) * x[0],
    "running sum": lambda m, x: m(x).cumsum(0),
    "sorted": lambda m, x: m(x) * x.sort(0),
    "neighbour by index": lambda m, x: m(x) * x[(jnp.arange(len(x)) + 1) % len(x)],
    "folded one way, unfolded another": misfolded,
    "scan over rows": lambda m, x: lax.scan(lambda h, row: (m(h + row),) * 2, jnp.zeros((2, 3)), x)[
        1
    ],
    "fixed batch size": lambda m, x: m(x).reshape(6, 6),
}


@pytest.mark.parametrize("name", MIXING)
def test_mixed_rows_are_exact_on_every_device(name):
    check(MIXING[name], size=6, devices=4)


def test_the_share_of_repeated_work_is_that_of_products_on_gathered_rows():
    def shares(*losses):
        calls = (jaxsync.extend.ParallelCall(loss, range(3)) for loss in losses)
        return [call.repeated_share(Model(), np.ones((7, 2, 3))) for call in calls]

    looped = MIXING["scan over rows"]
    assert shares(MIXING["contrastive"], lambda m, x: looped(m, m(x)), looped) == [0, 0.5, 1]


def test_the_log_names_the_line_that_gathers_rows(caplog):
    caplog.set_level("INFO", "jaxsync")
    check(MIXING["reversed"])
    assert re.search(r"all rows for `rev` \(.*test_rows.py:\d+", caplog.text)


@pytest.mark.parametrize("size", [4, 1])
def test_a_branch_on_the_batch_size_sees_the_whole_batch(size):
    check(lambda m, x: (m.bn(m(x[:, 0])) if len(x) > 1 else m(x[:, 0])) ** 3, size, devices=4)


@pytest.mark.parametrize("size", [8, 6])
@pytest.mark.parametrize(
    "end",
    [lambda rows, z: rows, lambda rows, z: rows.sum() + rows.max() + ((z - z.mean(0)) ** 2).sum()],
    ids=["rows", "plain reductions"],
)
@pytest.mark.parametrize("is_masked", [False, True])
def test_own_collectives_give_the_result_of_one_device(size, end, is_masked):
    def contrastive(m, x, gather=everyone):
        z, is_real = m(x[:, 0]), is_masked and gather is not jnp.asarray
        where = gather(jaxsync.batch_mask()) if is_real else None
        return end(jax.nn.logsumexp(z @ gather(m(x[:, 1])).T, 1, where=where), z)

    check(contrastive, size, 4, functools.partial(contrastive, gather=jnp.asarray))


def own_rows_of(values):
    return lax.dynamic_slice_in_dim(values, lax.axis_index("batch") * len(values), len(values))


def psum(value):
    return lax.psum(value, "batch")


ON_A_SINGLE_DEVICE = {
    "ratio": lambda m, x, psum: psum((m(x) * (x > 0.5)).sum() / (x > 0.5).sum()) / psum(1),
    "count": lambda m, x, psum: m(x).sum() / psum(len(x)),
    "in a map": lambda m, x, psum: lax.map(lambda row: psum(m(row)), x),
    "in a rule": lambda m, x, psum: with_backward(psum)(m(x)),
    "in a solve": lambda m, x, psum: lax.custom_linear_solve(
        lambda v: 2 * psum(v), m(x), lambda _, b: psum(b) / 2, symmetric=True
    ),
    "in a loop for each row": lambda m, x, psum: m(
        jax.vmap(
            lambda row: lax.while_loop(lambda h: abs(h).sum() < 9, lambda h: 2 * psum(h), row)
        )(x)
    ),
}


@pytest.mark.parametrize("size", [8, 3])
def test_collectives_mean_what_they_do_on_a_single_device(size):
    def total(m, x, psum=psum):
        return sum(loss(m, x, psum).mean() for loss in ON_A_SINGLE_DEVICE.values())

    check(total, size, 4, functools.partial(total, psum=lambda value: value))


def test_the_axis_has_one_device_and_callbacks_see_the_whole_batch_once(capsys):
    seen = []

    def call(m, x):
        first = lax.axis_index("batch") == 0
        lax.cond(first, lambda: jax.debug.print("mean {}", x.mean()), lambda: None)
        lax.cond(first, lambda: None, lambda: jax.debug.print("another device"))
        jax.debug.callback(lambda rows: seen.append(rows.tolist()), x)
        count = io_callback(lambda: seen.append("io") or np.int32(5), jax.typeof(np.int32(0)))
        gathered = lax.psum_scatter(lax.all_gather(x, "batch"), "batch")
        return own_rows_of(lax.pmax(gathered, "batch")) * lax.axis_size("batch") + count

    result = jaxsync.extend.ParallelCall(call, range(4))(Model(), np.arange(5.0))
    assert result.tolist() == [5, 6, 7, 8, 9]
    jax.effects_barrier()
    assert (capsys.readouterr().out, sorted(seen, key=str)) == (
        "mean 2.0\n",
        [[0, 1, 2, 3, 4], "io"],
    )


def from_the_left(x):
    devices = lax.axis_size("batch")
    return lax.ppermute(x, "batch", [(i, (i + 1) % devices) for i in range(devices)])


def test_code_that_addresses_devices_runs_as_written():
    def call(m, x):
        pairs = lax.psum(x, "batch", axis_index_groups=[[0, 1], [2, 3]])
        swapped = lax.all_to_all(x, "batch", 0, 0)
        return from_the_left(x), x * 0 + psum(x.mean()), pairs, swapped

    x = np.arange(16.0).reshape(4, 4)
    found = jaxsync.extend.ParallelCall(call, range(4))(Model(), x.ravel())
    pairs = x.reshape(2, 2, 4).sum(1).repeat(2, 0)
    assert_close(np.reshape(found, (4, 4, 4)), [np.roll(x, 1, 0), x * 0 + 30, pairs, x.T])


def test_a_ring_gives_the_whole_batchs_loss_and_refuses_padding():
    def ring(m, x, devices=3):
        z, others, total = m.bn(m(x[:, 0])), m(x[:, 1]), 0
        for turn in range(devices):
            others = from_the_left(others) if turn else others
            total += jax.nn.softplus(z @ others.T).sum(1)
        return total

    check(ring, 6, reference=functools.partial(ring, devices=1))
    with pytest.raises(ValueError, match=r"`ppermute` \(.*test_rows.py.* have \[3, 3, 1\] rows"):
        check(ring, 7)
    with pytest.raises(ValueError, match="Use `micro_batches=1`"):
        check(ring, 6, micro_batches=2)


def test_a_backward_rule_alone_cannot_address_devices():
    with pytest.raises(ValueError, match=r"derivative rule of `custom_vjp_call` .* addresses dev"):
        check(lambda m, x: with_backward(from_the_left)(m(x)))


def test_code_that_addresses_devices_may_mask_the_padding():
    def masked(m, x):
        return batch_mean((m(x) * from_the_left(m(x))).mean(2), from_the_left(jaxsync.batch_mask()))

    check(
        masked,
        reference=lambda m, x: m(x)[jnp.array([0, 3, 4, 5, 6])] * m(x)[jnp.array([6, 0, 1, 2, 3])],
    )


def test_unsynchronized_batch_norm_stays_on_its_device_under_an_inner_gradient():
    def penalty(m, x, sizes=None):
        def critic(x):
            parts = [x] if sizes is None else jnp.split(x, sizes)
            return sum((jaxsync.batch_norm(m(p), axis_name=None)[0] ** 3).sum() for p in parts)

        return jax.grad(critic)(x) ** 2

    check(penalty, reference=functools.partial(penalty, sizes=[3, 6]))


@pytest.mark.parametrize("size", [12, 3])
def test_class_weights_stay_those_and_row_weights_too(size):
    by_class = np.array([1.0, 2, 5])
    check(
        lambda m, x: jaxsync.Weighted(m(x[:, 0]), by_class),
        size,
        4,
        lambda m, x: m(x[:, 0]) @ by_class / 8,
    )
    check(
        lambda m, x: jaxsync.Weighted(m(x[:, 0]), x[:, 1, 0] ** 2),
        size,
        4,
        lambda m, x: x[:, 1, 0] ** 2 @ m(x[:, 0]) / (x[:, 1, 0] ** 2).sum(),
    )


def test_derivatives_of_any_order_and_direction_pass_through():
    def function(m, x):
        y = jax.nn.relu(jaxsync.batch_norm(m(x))[0]) / len(x)
        solved = jnp.linalg.solve(y @ y.T + jnp.eye(len(y)), x)
        return (jnp.sin(y[::-1]) * solved).sum() + y.max()

    call = jaxsync.extend.ParallelCall(function, range(3))
    x = jnp.array(np.random.default_rng(0).normal(size=(5, 3)))
    ours, plain = (jax.jit(jax.hessian(lambda x, f=f: f(Model(), x)))(x) for f in (call, function))
    assert_close(ours, plain)


def test_state_that_follows_from_a_plain_mean_is_the_whole_batchs():
    def loss_fn(m, x):
        m.bn.running_mean[...] = m(x).mean((0, 1))
        return m(x)

    check(loss_fn)


def test_batch_norm_on_noise_is_synchronized():
    check(lambda m, x: m.bn(jax.random.normal(jax.random.key(0), (len(x), 3))) ** 3)


def test_batch_norm_in_groups_keeps_to_its_group():
    def grouped(m, x):
        return jaxsync.batch_norm(m(x), axis_index_groups=[[0, 1], [2, 3]])[0] ** 3

    def reference(m, x):
        return jnp.concatenate([jaxsync.batch_norm(m(half))[0] ** 3 for half in (x[:4], x[4:])])

    check(grouped, 7, 4, reference)


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_64_bit_integers_stay_whole_while_x64_is_off(micro_batches):
    def loss_fn(m, ids):
        with jax.enable_x64(True):
            wide = ids.astype(jnp.int64) * 2**20 + jnp.arange(len(ids))
            looped = lax.fori_loop(0, 2, lambda _, h: h + wide, wide[::-1])
            mixed = looped + wide.sum() + wide.max() + jnp.arange(3) @ jnp.stack([wide] * 3)
            hashed = ((mixed + len(ids) * 2**33) % 1009).astype(jnp.int32)
        return m(jnp.ones((len(ids), 3))), {"hash": jaxsync.Summed(hashed)}

    ids = np.arange(70_000, 70_007)
    wide = ids * 2**20 + np.arange(7)
    expected = (wide[::-1] + 5 * wide + wide.sum() + wide.max() + len(ids) * 2**33) % 1009
    with jax.enable_x64(False):
        options = {"devices": range(3), "micro_batches": micro_batches}
        result = Trainer(Model(), optax.sgd(1.0), loss_fn, **options).step(ids.astype(np.int32))
        assert result.metrics["hash"] == expected.sum()


def test_gathered_rows_stay_rows_in_a_function_of_one_batch_size():
    def loss_fn(m, x):
        mixed = x.reshape(5, 3)[::-1]
        return m(mixed), {"x": jaxsync.Summed(mixed), "y": jaxsync.Summed(m(mixed))}

    x = np.random.default_rng(0).normal(size=(5, 3))
    metrics = Trainer(Model(), optax.sgd(1.0), loss_fn, devices=range(2)).step(x).metrics
    jax.tree.map(assert_close, metrics, {"x": x.sum(0), "y": Model()(x).sum(0)})
