import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P
from twins import assert_close

import jaxsync
from jaxsync import batch_norm

rng = np.random.default_rng(0)


def pmap(function):
    return jax.pmap(function, "batch")


def vmap(function):
    return jax.jit(jax.vmap(function, axis_name="batch"))


def shard_map(function):
    def mapped(*arrays):
        mesh = Mesh(jax.devices()[: len(arrays[0])], ("batch",))

        def on_device(*parts):
            return jax.tree.map(lambda y: y[None], function(*(part[0] for part in parts)))

        return jax.jit(
            jax.shard_map(on_device, mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
        )(*arrays)

    return mapped


def reference(x, cotangent):
    """PyTorch's output and input gradient, for channels last."""
    x = torch.tensor(x, requires_grad=True)
    y = torch.batch_norm(x.flatten(0, -2), None, None, None, None, True, 0.0, 1e-5, False)
    y.view(x.shape).backward(torch.tensor(cotangent))
    return y.view(x.shape), x.grad


def check_masked(mapper, x, mask):
    cotangent = np.random.default_rng(1).normal(size=x.shape)

    def run(x, mask, cotangent):
        mask = mask.reshape(-1, *[1] * (x.ndim - 1))
        y, pull, moments = jax.vjp(lambda x: batch_norm(x, mask=mask), x, has_aux=True)
        return y, pull(cotangent * mask)[0], moments

    y, gradient, moments = jax.device_get(mapper(run)(x, mask, cotangent))
    expected_y, expected_gradient = reference(x[mask], cotangent[mask])
    assert_close(y[mask], expected_y)
    assert_close(gradient[mask], expected_gradient)
    assert not gradient[~mask].any()
    return moments


def test_devices_count_by_their_real_rows(x64):
    x = np.array([[0.0, 9, 9], [2, 2, 2]])[..., None]
    moments = check_masked(pmap, x, x[..., 0] != 9)
    assert_close(moments.mean, [[1.5], [1.5]])
    assert_close(moments.count, [[4], [4]])


@pytest.mark.parametrize(("mapper", "devices"), [(pmap, 4), (shard_map, 3), (vmap, 4), (vmap, 19)])
def test_an_empty_device_and_masked_nans_add_nothing(x64, mapper, devices):
    x, mask = rng.normal(size=(devices, 3, 2, 5)), np.ones((devices, 3), bool)
    mask[-1], mask[0, 1] = False, False
    x[~mask] = np.nan
    check_masked(mapper, x, mask)


@settings(max_examples=8)
@given(
    st.lists(st.integers(0, 3), min_size=1, max_size=8),
    st.lists(st.integers(1, 3), min_size=1, max_size=3),
)
def test_any_counts_and_shapes_equal_pytorch(counts, shape):
    mask = np.arange(3) < np.array([max(counts[0], 2), *counts[1:]])[:, None]
    with jax.enable_x64(True):
        check_masked(pmap, np.random.default_rng(0).normal(size=(*mask.shape, *shape)), mask)


@pytest.mark.parametrize("make", [jaxsync.SyncBatchNorm, jaxsync.SynchronizedBatchNorm1d])
def test_an_empty_batch_keeps_the_statistics(make):
    def run(x):
        layer = make(2)
        return layer(x, mask=jnp.zeros((3, 1), bool)), nnx.state(layer)

    y, state = pmap(run)(np.full((4, 3, 2), np.nan, np.float32))
    assert np.isfinite(y).all()
    for after, before in zip(
        jax.tree.leaves(state), jax.tree.leaves(nnx.state(make(2))), strict=True
    ):
        assert (np.asarray(after) == np.asarray(before)).all()


def test_masked_nans_do_not_reach_the_parameter_gradients():
    x, mask = jnp.array([[1.0], [jnp.nan], [3.0]]), jnp.array([[True], [False], [True]])

    def loss(scale):
        return (batch_norm(x, scale, mask=mask, epsilon=0)[0] * jnp.array([[1.0], [0], [4]])).sum()

    assert_close(jax.jit(jax.grad(loss))(jnp.ones(1)), [3.0], 1e-6)


@pytest.mark.parametrize(
    ("mapper", "shape"), [(pmap, (3, 1)), (pmap, (7, 2)), (pmap, (2, 50_000)), (vmap, (24, 9))]
)
def test_a_large_mean_loses_no_accuracy(mapper, shape):
    x = (1e4 + np.random.default_rng(0).normal(size=(*shape, 4))).astype(np.float32)
    expected, _ = reference(x.astype(np.float64), x.astype(np.float64))
    assert np.abs(mapper(lambda x: batch_norm(x)[0])(x) - expected.detach().numpy()).max() < 2e-3


def collectives(function, devices):
    """The number of values in each collective of the traced function."""
    jaxpr = jax.make_jaxpr(function, axis_env=[("batch", devices)])(jnp.ones((2, 16)))
    return list(reduced_sizes(jaxpr))


def reduced_sizes(jaxpr):
    for eqn in jaxpr.eqns:
        if "psum" in eqn.primitive.name:
            yield from (var.aval.size for var in eqn.invars)
        for inner in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from reduced_sizes(inner)


def test_one_collective_forward_and_one_backward():
    def loss(x):
        return batch_norm(x)[0][0, 0]

    for devices in (2, 8):
        assert len(collectives(loss, devices)) == 1
        assert len(collectives(jax.grad(loss), devices)) == 2
    assert collectives(jax.grad(loss), 64) == collectives(jax.grad(loss), 4096) == [32, 32, 32]


@pytest.mark.parametrize(("mapper", "devices"), [(pmap, 4), (shard_map, 4), (vmap, 12)])
def test_groups_keep_to_themselves(x64, mapper, devices):
    groups = [list(range(0, devices, 2)), list(range(1, devices, 2))]
    x = rng.normal(size=(devices, 3, 2))
    y = np.asarray(mapper(lambda x: jaxsync.SyncBatchNorm(2, axis_index_groups=groups)(x))(x))
    for group in groups:
        assert_close(y[group], reference(x[group], x[group])[0])


def test_forward_mode_equals_pytorch(x64):
    x, tangent = rng.normal(size=(2, 2, 3, 4))
    ours = pmap(lambda x, t: jax.jvp(lambda x: batch_norm(x)[0], (x,), (t,))[1])(x, tangent)
    assert_close(ours, reference(x, tangent)[1])  # the Jacobian is symmetric


def test_one_row_on_each_device_works_and_one_in_all_does_not(x64):
    run = pmap(lambda x: jaxsync.SynchronizedBatchNorm1d(1, eps=0)(x))
    assert_close(run(np.array([[[0.0]], [[2.0]]])), [[[-1]], [[1]]])
    with pytest.raises(ValueError, match=r"more than 1 value per channel.*BatchNorm1d\(1\)"):
        run(np.zeros((1, 1, 1)))


def test_the_running_variance_is_unbiased_by_the_global_count(x64):
    def run(x):
        layer = jaxsync.SynchronizedBatchNorm1d(1, momentum=1.0)
        layer(x)
        return layer.running_var[...]

    assert_close(pmap(run)(np.array([[[0.0]], [[2.0]]])), [[2], [2]])


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_is_reduced_in_float32(dtype):
    x = (300 + 8 * rng.normal(size=(2, 500, 3))).astype(dtype)

    def run(x):
        layer = jaxsync.SynchronizedBatchNorm1d(3, momentum=1.0)
        return layer(x), layer.running_var[...]

    y, var = pmap(run)(x)
    exact = x.astype(np.float64)
    assert (y.dtype, var.dtype) == (dtype, jnp.float32)
    assert_close(var[0], exact.var((0, 1), ddof=1), 1e-5)
    assert_close(y.astype(np.float32), reference(exact, exact)[0], float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize(
    ("dims", "shape", "options"),
    [
        (1, (6, 3), {"momentum": None}),
        (1, (6, 3, 2), {"track_running_stats": False}),
        (2, (6, 3, 2, 2), {"affine": False}),
        (3, (6, 3, 2, 1, 2), {"eps": 0.1, "momentum": 0.3}),
    ],
)
def test_torch_style_layers_equal_pytorch(x64, dims, shape, options):
    theirs = getattr(torch.nn, f"BatchNorm{dims}d")(3, **options).double()
    inputs = rng.normal(size=(4, *shape))

    def run(inputs):
        layer = getattr(jaxsync, f"SynchronizedBatchNorm{dims}d")(3, **options)
        outputs = [layer(x) for x in inputs[:3]] + [layer.eval()(inputs[3])]
        return jnp.stack(outputs), nnx.to_pure_dict(nnx.state(layer, nnx.Variable))

    outputs, state = jax.device_get(pmap(run)(np.stack(np.split(inputs, 3, axis=1))))
    for step, x in enumerate(inputs):
        assert_close(np.concatenate(outputs[:, step]), theirs.train(step < 3)(torch.tensor(x)))
    assert state.keys() == theirs.state_dict().keys()
    for name, value in theirs.state_dict().items():
        assert_close(state[name][0], value)


def test_clamping_uses_the_larger_of_variance_and_eps(x64):
    layer = jaxsync.SynchronizedBatchNorm1d(2, eps=4.0, eps_mode="clamp")
    assert_close(layer(np.array([[-1.0, -3], [1, 3]])), [[-0.5, -1], [0.5, 1]])


OPTIONS = [
    {},
    {"axis": 1, "momentum": 0.5, "use_bias": False},
    {"use_scale": False, "dtype": jnp.float16},
]


@pytest.mark.parametrize("options", OPTIONS)
def test_the_nnx_layer_is_a_drop_in(options):
    x = rng.normal(size=(6, 3, 3)).astype(np.float32)

    def run(make, x):
        layer = make(3, rngs=nnx.Rngs(0), **options)
        return layer(x, mask=x < 1), layer(x, use_running_average=True), nnx.state(layer)

    *ours, state = pmap(lambda x: run(jaxsync.SyncBatchNorm, x))(x.reshape(2, 3, 3, 3))
    *theirs, expected_state = jax.jit(lambda x: run(nnx.BatchNorm, x))(x)
    for y, expected in zip(ours, theirs, strict=True):
        assert y.dtype == expected.dtype
        assert_close(np.reshape(y, x.shape), expected, 8 * float(jnp.finfo(y.dtype).eps))
    jax.tree.map(lambda a, b: assert_close(a[1], b, 1e-6), state, expected_state)


@pytest.mark.parametrize("options", [*OPTIONS, {"axis": (1, 2)}])
def test_the_linen_layer_shares_checkpoints_with_flax(options):
    class Net(nn.Module):
        norm: type

        @nn.compact
        def __call__(self, x, train=True):
            return self.norm(use_running_average=not train, **options)(x)

    x = rng.normal(size=(6, 3, 3)).astype(np.float32)
    ours, theirs = Net(jaxsync.linen.SyncBatchNorm), Net(nn.BatchNorm)
    variables = theirs.init(jax.random.key(0), x)
    jax.tree.map(assert_close, ours.init(jax.random.key(0), x), variables)

    def run(net, x):
        y, updates = net.apply(variables, x, mutable="batch_stats")
        return y + net.apply(variables | updates, x, train=False), updates

    y, updates = pmap(lambda x: run(ours, x))(x.reshape(2, 3, 3, 3))
    expected, expected_updates = jax.jit(lambda x: run(theirs, x))(x)
    assert y.dtype == expected.dtype
    assert_close(np.reshape(y, x.shape), expected, 8 * float(jnp.finfo(y.dtype).eps))
    jax.tree.map(lambda a, b: assert_close(a[1], b, 1e-6), updates, expected_updates)


def test_complex_values_are_normalized_as_flax_does():
    x = (rng.normal(size=(6, 2)) + 1j * rng.normal(size=(6, 2))).astype(np.complex64)
    y = pmap(lambda x: batch_norm(x)[0])(x.reshape(2, 3, 2))
    assert_close(np.reshape(y, x.shape), (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5), 1e-5)


@pytest.mark.parametrize("mapper", [pmap, shard_map])
def test_a_misnamed_axis_raises_and_none_means_each_device(x64, mapper):
    x = rng.normal(size=(2, 3, 2))
    with pytest.raises(ValueError, match=r"'bacth'.*binds only 'batch'"):
        mapper(lambda x: jaxsync.SyncBatchNorm(2, axis_name="bacth")(x))(x)
    y = mapper(lambda x: jaxsync.SyncBatchNorm(2, axis_name=None)(x))(x)
    assert_close(np.asarray(y)[1], reference(x[1], x[1])[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jaxsync.SynchronizedBatchNorm2d(3)(x), "expected 4D input"),
        (lambda x: jaxsync.SynchronizedBatchNorm1d(2)(x), "with 2 channels"),
        (lambda x: jaxsync.SyncBatchNorm(1)(x), "features of shape (1,)"),
        (lambda x: jaxsync.SyncBatchNorm(3)(x, mask=np.ones(4, bool)), "mask[:, None]"),
        (lambda x: jaxsync.SyncBatchNorm(3, use_running_average=None)(x), "has no mode"),
        (lambda x: jaxsync.SynchronizedBatchNorm1d(3, eps_mode="max"), "'max'"),
        (
            lambda x: pmap(lambda x: batch_norm(x, axis_index_groups=[[0]]))(x[:2, None]),
            "each of the 2",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call(np.ones((4, 3), np.float32))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
@pytest.mark.parametrize("spec", [P("a", "b"), P("a", None, "b")], ids=["height", "features"])
def test_the_layers_work_under_jit_on_a_mesh_and_gather_nothing(kind, spec):
    x = np.random.default_rng(0).normal(size=(4, 6, 2)).astype(np.float32)
    masks = [None, x > -1, x[:, :1, :1] > -0.6]

    def run(nnx_layer, linen_layer, x, masks):
        results = []
        for mask in masks:
            layer = nnx_layer(2, rngs=nnx.Rngs(0))
            results.append((layer(x, mask=mask), layer.mean[...], layer.var[...]))
        layer = linen_layer(use_running_average=False)
        results.append(layer.init_with_output(jax.random.key(0), x)[:1])
        return sum((y**3).sum() for y, *_ in results), results

    def gradient(*layers):
        return jax.jit(jax.grad(functools.partial(run, *layers), has_aux=True))

    expected = gradient(nnx.BatchNorm, nn.BatchNorm)(x, masks)
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2, devices=jax.devices()[:4])):
        inputs = jax.device_put((x, masks), (spec, [None, spec, P("a")]))
        compiled = (
            gradient(jaxsync.SyncBatchNorm, jaxsync.linen.SyncBatchNorm).lower(*inputs).compile()
        )
        found = compiled(*inputs)
    jax.tree.map(functools.partial(assert_close, tolerance=1e-4), found, expected)
    assert all(y.sharding.is_equivalent_to(inputs[0].sharding, 3) for y, *_ in found[1])
    assert "all-gather" not in compiled.as_text()
