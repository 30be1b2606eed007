"""`jaxsync.conv_general_dilated` against `lax`, as a user calls it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import assume, given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxsync

TORCH_WEIGHTS = ("NHWC", "OIHW", "NHWC")


def arrays(*shapes, dtype=np.float64):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def both(**options):
    """Our convolution and lax's, with the same options."""
    options = {
        "window_strides": (1, 1),
        "padding": "SAME",
        "dimension_numbers": TORCH_WEIGHTS,
    } | options
    convolutions = jaxsync.conv_general_dilated, lax.conv_general_dilated
    return [functools.partial(convolve, **options) for convolve in convolutions]


def passes(convolve):
    """A function that gives the result and both gradients."""

    def run(x, w):
        y, pull_back = jax.vjp(convolve, x, w)
        return y, *pull_back(*arrays(y.shape, dtype=y.dtype))

    return run


def assert_agree(transform, convolutions, *args, tolerance=1e-12):
    ours, reference = (jax.jit(transform(convolve))(*args) for convolve in convolutions)
    for got, wanted in zip(jax.tree.leaves(ours), jax.tree.leaves(reference), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = np.asarray(got, complex), np.asarray(wanted, complex)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * abs(wanted).max(initial=1))


def by_definition(x, w, options):
    """The convolution in NumPy, with a 0/1 matrix per axis for what each window reads."""
    x_spec, w_spec, y_spec = options["dimension_numbers"]
    x, w, groups = x.transpose(x_spec), w.transpose(w_spec), options["feature_group_count"]
    names = "window_strides", "padding", "lhs_dilation", "rhs_dilation"
    x = x.reshape(len(x), groups, -1, *x.shape[2:])
    for size, taps, stride, (low, high), spacing, dilation in zip(
        x.shape[3:], w.shape[2:], *(options[name] for name in names), strict=True
    ):
        starts = np.arange(-low, (size - 1) * spacing + high - (taps - 1) * dilation + 1, stride)
        read = starts[:, None] + np.arange(taps) * dilation
        x = np.tensordot(x, np.arange(size)[:, None, None] * spacing == read, (3, 0))
    outs, taps = "uvw"[: w.ndim - 2], "xyz"[: w.ndim - 2]
    windows = "".join(out + tap for out, tap in zip(outs, taps, strict=True))
    y = np.einsum(f"ngi{windows},goi{taps}->ngo{outs}", x, w.reshape(groups, -1, *w.shape[1:]))
    return y.reshape(len(y), len(w), *y.shape[3:]).transpose(np.argsort(y_spec))


def assert_matches_definition(x_shape, w_shape, options):
    x, w, x_direction, w_direction = arrays(x_shape, w_shape, x_shape, w_shape)
    y, dx, dw = jax.jit(passes(both(**options)[0]))(x, w)
    np.testing.assert_allclose(y, by_definition(x, w, options), atol=1e-12, strict=True)
    (cotangent,) = arrays(y.shape)
    changes = by_definition(x_direction, w, options), by_definition(x, w_direction, options)
    np.testing.assert_allclose(
        [np.vdot(dx, x_direction), np.vdot(dw, w_direction)],
        [np.vdot(cotangent, change) for change in changes],
        rtol=1e-12,
        atol=1e-12,
    )


@st.composite
def convolutions(draw):
    rank = draw(st.integers(1, 3))

    def per_axis(*values):
        return draw(st.tuples(*[st.sampled_from(values)] * rank))

    def laid_out(shape):
        spec = tuple(draw(st.permutations(range(rank + 2))))
        return spec, tuple(shape[i] for i in np.argsort(spec))

    batch, groups, inputs, outputs = (draw(st.sampled_from([2, 1, 3])) for _ in range(4))
    x_spec, x_shape = laid_out((batch, groups * inputs, *per_axis(5, 1, 2, 8)))
    w_spec, w_shape = laid_out((groups * outputs, inputs, *per_axis(2, 1, 3)))
    y_spec, _ = laid_out(x_shape)
    options = {
        "window_strides": per_axis(1, 2, 3),
        "padding": tuple(zip(per_axis(1, 0, 4, -1), per_axis(2, 0, 3, -1), strict=True)),
        "lhs_dilation": per_axis(1, 1, 1, 2),
        "rhs_dilation": per_axis(1, 1, 3),
        "dimension_numbers": lax.ConvDimensionNumbers(x_spec, w_spec, y_spec),
        "feature_group_count": groups,
    }
    edges = zip(x_spec[2:], options["padding"], strict=True)
    assume(all(x_shape[axis] + low + high > 0 for axis, (low, high) in edges))
    return x_shape, w_shape, options


@given(convolutions())
def test_any_layout_and_geometry(case):
    x_shape, w_shape, options = case
    with jax.enable_x64(True):
        assert_matches_definition(x_shape, w_shape, options)


@pytest.mark.parametrize("padding", ["SAME", "SAME_LOWER", "VALID"])
def test_named_padding_in_the_default_layout(padding, x64):
    pair = both(window_strides=(2,), padding=padding, rhs_dilation=(3,), dimension_numbers=None)
    assert_agree(lambda f: f, pair, *arrays((2, 3, 9), (4, 3, 2)))


def test_a_transposed_kernel_taller_but_narrower_than_its_map(x64):
    """On this one, `lax`'s own convolution aborts the process in jaxlib 0.10.2."""
    options = {
        "window_strides": (1, 1),
        "padding": ((2, 2), (0, 0)),
        "lhs_dilation": (2, 2),
        "rhs_dilation": (1, 1),
        "dimension_numbers": lax.conv_dimension_numbers((1,) * 4, (1,) * 4, TORCH_WEIGHTS),
        "feature_group_count": 1,
    }
    assert_matches_definition((1, 3, 3, 32), (32, 32, 4, 2), options)


@pytest.mark.parametrize(("groups", "size"), [(1, 12), (1, 2), (32, 12)])
def test_float32_keeps_its_digits(groups, size):
    ours, reference = both(feature_group_count=groups)
    x, w = arrays((4, size, size, 32), (32, 32 // groups, 3, 3), dtype=np.float32)
    results = jax.jit(passes(ours))(x, w)
    with jax.enable_x64(True):
        exact = jax.jit(passes(reference))(x.astype(float), w.astype(float))
    for got, wanted in zip(jax.device_get(results), jax.device_get(exact), strict=True):
        assert got.dtype == np.float32
        assert np.linalg.norm(got - wanted) < 1e-6 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("dtype", "preferred", "tolerance"),
    [
        (jnp.bfloat16, None, 2**-7),
        (jnp.bfloat16, jnp.float32, 2**-7),
        (jnp.float16, None, 2**-7),
        (jnp.float32, jnp.float64, 1e-6),
        (jnp.complex128, None, 1e-12),
    ],
)
def test_dtypes(dtype, preferred, tolerance, x64):
    pair = both(preferred_element_type=preferred, precision="highest")
    x, w = arrays((2, 4, 4, 3), (5, 3, 3, 3), dtype=dtype)
    assert_agree(passes, pair, x, w, tolerance=tolerance)


def test_integers_stay_exact():
    x, w = np.full((1, 3, 3, 2), 4099, np.int32), np.full((1, 2, 3, 3), 4099, np.int32)
    assert both(padding="VALID")[0](x, w).item() == 18 * 4099**2


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((0, 4, 4, 2), (3, 2, 3, 3), {}),
        ((2, 2, 2, 2), (3, 2, 3, 3), {"padding": "VALID"}),
        ((4, 4, 4, 2), (6, 2, 3, 3), {"batch_group_count": 2}),
        ((4, 2), (3, 2), {"window_strides": (), "padding": (), "dimension_numbers": None}),
    ],
    ids=["no rows", "no outputs", "batch groups", "no spatial axes"],
)
def test_degenerate_shapes(x_shape, w_shape, options, x64):
    assert_agree(passes, both(**options), *arrays(x_shape, w_shape))


@pytest.mark.parametrize(
    "options",
    [
        {"feature_group_count": 2},
        {"window_strides": (1,)},
        {"lhs_dilation": (2, 2)},
        {"padding": (1, 1)},
        {"precision": "exact"},
    ],
    ids=str,
)
def test_bad_arguments_get_the_errors_of_lax(options):
    messages = []
    for convolve in both(**options):
        with pytest.raises(ValueError) as error:
            convolve(jnp.ones((1, 4, 4, 3)), jnp.ones((2, 3, 3, 3)))
        messages.append(str(error.value))
    assert messages[0] == messages[1]


def test_runs_eagerly_and_with_jit_disabled(x64):
    ours, reference = both()
    x, w = arrays((1, 4, 4, 2), (3, 2, 3, 3))
    np.testing.assert_allclose(ours(x, w), reference(x, w), atol=1e-12)
    with jax.disable_jit():
        np.testing.assert_allclose(ours(x, w), reference(x, w), atol=1e-12)


@pytest.mark.parametrize("groups", [1, 2])
def test_forward_mode_and_second_derivatives(groups, x64):
    def derivatives(convolve):
        def penalty(x, w):
            gradients = jax.grad(lambda x, w: jnp.sin(convolve(x, w)).sum(), (0, 1))(x, w)
            return sum(jnp.square(gradient).sum() for gradient in gradients)

        return lambda x, w: (jax.grad(penalty, (0, 1))(x, w), jax.jvp(penalty, (x, w), (x, w)))

    pair = both(window_strides=(2, 1), feature_group_count=groups)
    assert_agree(derivatives, pair, *arrays((2, 5, 3, 2), (4, 2 // groups, 3, 2)))


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("in_axes", [(2, None), (None, 1), (0, 4)], ids=str)
def test_vmap(in_axes, groups, x64):
    shapes = [
        shape if axis is None else (*shape[:axis], 3, *shape[axis:])
        for shape, axis in zip([(2, 4, 5, 4), (6, 4 // groups, 2, 3)], in_axes, strict=True)
    ]

    def mapped(convolve):
        # Gradients inside the map and outside it fold the mapped axis in different places.
        return lambda *a: (
            jax.vmap(passes(convolve), in_axes)(*a),
            passes(jax.vmap(convolve, in_axes))(*a),
        )

    assert_agree(mapped, both(feature_group_count=groups), *arrays(*shapes))


def test_vmap_over_nothing():
    y = jax.vmap(both()[0], (0, None))(jnp.ones((0, 2, 4, 4, 3)), jnp.ones((5, 3, 3, 3)))
    assert y.shape == (0, 2, 4, 4, 5)


def test_pmap(x64):
    ours, reference = both()
    x, w = arrays((2, 3, 4, 4, 2), (3, 2, 3, 3))
    got = jax.pmap(passes(ours), in_axes=(0, None))(x, w)
    for a, b in zip(got, jax.jit(jax.vmap(passes(reference), (0, None)))(x, w), strict=True):
        np.testing.assert_allclose(np.asarray(a), b, atol=1e-12)


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_with_shared_weights(check_vma, groups, x64):
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Auto,))

    def sharded(convolve):
        specs = {"in_specs": (P("batch"), P()), "out_specs": P("batch")}
        return passes(jax.shard_map(convolve, mesh=mesh, check_vma=check_vma, **specs))

    x, w = arrays((4, 96, 96, 4), (4, 4 // groups, 3, 3))  # Large enough to run in chunks.
    assert_agree(sharded, both(feature_group_count=groups), x, w)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_rows_sharded_by_jit_stay_on_their_devices(axis_type):
    mesh = jax.make_mesh((2,), ("batch",), (axis_type,))
    x, w = arrays((4, 4, 4, 2), (3, 2, 3, 3), dtype=np.float32)
    ours, reference = both()
    sharded = jax.device_put(x, NamedSharding(mesh, P("batch")))
    compiled = jax.jit(ours).lower(sharded, w).compile()
    y = compiled(sharded, w)
    assert "all-gather" not in compiled.as_text()
    assert y.addressable_shards[0].data.shape == (2, 4, 4, 3)
    np.testing.assert_allclose(np.asarray(y), reference(x, w), atol=1e-5)


def test_a_grouped_kernels_gradient_counts_rows_that_are_copied_along_a_mesh_once():
    mesh = jax.make_mesh((2, 2), ("batch", "other"), (AxisType.Auto,) * 2)
    x, w = arrays((4, 7, 6, 4), (6, 2, 3, 2), dtype=np.float32)
    ours, reference = both(feature_group_count=2, window_strides=(2, 1), rhs_dilation=(1, 2))
    sharded = jax.device_put(x, NamedSharding(mesh, P("batch")))
    found, expected = jax.jit(passes(ours))(sharded, w), jax.jit(passes(reference))(x, w)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), found, expected)


@pytest.mark.parametrize("platform", ["cuda", "tpu", "cpu"])
def test_only_cpu_is_rewritten(platform):
    x, w = arrays((2, 2, 2, 4), (4, 1, 3, 3), dtype=np.float32)
    ours, reference = (
        jax.jit(passes(convolve)).trace(x, w).lower(lowering_platforms=(platform,)).as_text()
        for convolve in both(feature_group_count=4, precision="highest")
    )

    def convolutions_in(text):
        return sorted(line.split(")", 1)[1] for line in text.splitlines() if ".convolution" in line)

    assert len(convolutions_in(reference)) == 3
    assert convolutions_in(ours) == ([] if platform == "cpu" else convolutions_in(reference))


def test_lowers_for_other_platforms_inside_shard_map():
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Auto,))
    sharded = jax.shard_map(both()[0], mesh=mesh, in_specs=(P("batch"), P()), out_specs=P("batch"))
    traced = jax.jit(passes(sharded)).trace(*arrays((2, 2, 2, 4), (4, 4, 3, 3), dtype=np.float32))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count(".convolution") == 3


def test_obeys_strict_promotion():
    x, w = arrays((2, 4, 4, 2), (2, 1, 3, 3), dtype=np.float32)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        pair = both(feature_group_count=2)
        assert_agree(lambda f: jax.grad(lambda *a: f(*a).sum(), (0, 1)), pair, x, w, tolerance=1e-5)


def test_exports_with_a_symbolic_batch():
    ours, reference = both()
    x, w = arrays((3, 4, 4, 2), (3, 2, 3, 3), dtype=np.float32)
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 4, 2"), np.float32)
    exported = jax.export.export(jax.jit(ours))(any_batch, w)
    np.testing.assert_allclose(exported.call(x, w), reference(x, w), atol=1e-5)


def test_flax_layer(x64):
    def layer(convolve):
        conv = nnx.Conv(4, 8, (3, 3), 2, conv_general_dilated=convolve, rngs=nnx.Rngs(0))
        graph, state = nnx.split(conv)
        return lambda x: passes(lambda x, state: nnx.merge(graph, state)(x))(x, state)

    pair = jaxsync.conv_general_dilated, lax.conv_general_dilated
    assert_agree(layer, pair, *arrays((2, 6, 6, 4)), tolerance=1e-6)
