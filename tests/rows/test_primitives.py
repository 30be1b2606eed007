"""Every primitive that the planner knows gives the values and the gradients of the uncut one.

The planner's own lists drive this, so a new entry fails here until `primitives.py` has a use of it.
"""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax, random
from rows.primitives import ALONG_AN_AXIS, DISTRIBUTIONS, NOT_DISTRIBUTIONS, WITHIN_ROWS, keys

import jaxsync
from jaxsync._core import Tracing
from jaxsync._partition import Action, Layout, make_plan, note_scaling, trace_graph
from jaxsync._partition.planning import graph, rules

pytestmark = pytest.mark.usefixtures("x64")

#: These have rows only in code that addresses devices, which `test_rows.py` covers.
COLLECTIVES = {"all_to_all", "pmax", "pmin", "ppermute", "psum"}
KNOWN = sorted({*rules.ELEMENTWISE, *rules._RULES, *graph._BODIES, "reshape"} - COLLECTIVES)

DTYPES = {
    "float": lambda x: x,
    "int": lambda x: (x * 1000).astype(jnp.int32) - 400,
    "bool": lambda x: x > 0.3,
}
#: JAX traces these for integers too, but cannot compile that.
FLOATS_ONLY = {"cumlogsumexp", "custom_linear_solve"}
TYPE = jax.ShapeDtypeStruct((5, 4, 4), np.float64)


def uses_of(name, axis):
    """The use of this primitive with each dtype that it accepts, unless that is promoted first."""
    use = WITHIN_ROWS.get(name) or functools.partial(ALONG_AN_AXIS[name], axis=axis)
    found = {}
    for dtype, convert in list(DTYPES.items())[: 1 if name in FLOATS_ONLY else None]:
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):
            traced = trace_graph(Tracing(5, 2), function := lambda x, to=convert: use(to(x)), TYPE)
            operands = (op.inputs or op.outputs for op in traced.all_ops() if op.name == name)
            types = tuple(value.aval.dtype for values in operands for value in values)
            if all(y.aval.dtype != jax.dtypes.float0 for y in traced.outputs):
                found.setdefault(types, (f"{name}, {dtype}, axis {axis}", function))
    return dict(found.values())


def as_numbers(results):
    leaves = jax.tree.leaves(results)
    return [
        random.key_data(y) if jnp.issubdtype(y.dtype, jax.dtypes.prng_key) else y for y in leaves
    ]


def differentiable(function):
    """`function` of a weight times `x`, and held constant if JAX has no gradient for it."""
    try:
        jax.eval_shape(jax.grad(lambda x: projection(as_numbers(function(x)))), TYPE)
    except (NotImplementedError, ValueError):
        return lambda x, w: as_numbers(function(lax.stop_gradient(x * w)))
    return lambda x, w: as_numbers(function(x * w))


def projection(results):
    """A number to differentiate, in which each entry has a weight of its own."""
    floats = [y for y in jax.tree.leaves(results) if jnp.issubdtype(y.dtype, jnp.inexact)]
    weights = (np.cos(np.arange(y.size)).reshape(y.shape) for y in floats)
    return sum(((y.real + y.imag) * w).sum() for y, w in zip(floats, weights, strict=True)) + 0.0


def check(functions, device_counts=(3, 4), rows=6):
    """Runs all the functions as one program. Each has its own inputs, and so its own gradient."""
    functions = {name: differentiable(function) for name, function in functions.items()}
    x = np.random.default_rng(0).uniform(0.1, 0.9, (rows, 4, 4))

    def plain(_, xs, ws):
        return {name: function(xs[name], ws[name]) for name, function in functions.items()}

    def run(function, mark=lambda ws: ws):
        def objective(xs, ws):
            return projection(results := function(nnx.Dict(), xs, mark(ws))), results

        inputs = dict.fromkeys(functions, x), dict.fromkeys(functions, np.float64(1))
        grads, results = jax.jit(jax.grad(objective, (0, 1), has_aux=True))(*inputs)
        return {"value": results, "gradient": grads}

    expected = run(plain)
    for devices in device_counts:
        ours = run(jaxsync.extend.ParallelCall(plain, range(devices)), jaxsync.Shared)
        pairs = jax.tree.leaves_with_path(jax.tree.map(is_close, ours, expected))
        assert not [
            (devices, jax.tree_util.keystr(path)) for path, is_equal in pairs if not is_equal
        ]


def is_close(ours, plain):
    tolerance = 1e-9 if jnp.issubdtype(plain.dtype, jnp.inexact) else 0
    same_type = (ours.shape, ours.dtype) == (plain.shape, plain.dtype)
    return same_type and np.allclose(ours, plain, tolerance, tolerance)


def test_every_use_keeps_the_rows_of_its_primitive_apart():
    assert sorted({*WITHIN_ROWS, *ALONG_AN_AXIS}) == KNOWN
    failed = []
    for name in KNOWN:
        use = next(iter(uses_of(name, axis=1).values()))
        small, large = (
            trace_graph(Tracing(rows, 2), use, TYPE.update(shape=(rows, 4, 4))) for rows in (5, 10)
        )
        note_scaling(small, large)
        steps = list(make_plan(Tracing(5, 2), small, [Layout(0)], {}).all_steps())
        is_cut = any(step.name == name and step.has_rows for step in steps)
        if not is_cut or any(step.action is Action.ALL_GATHER for step in steps):
            failed.append(name)
    assert not failed


@pytest.mark.parametrize("group", range(4))
@pytest.mark.sweep
def test_primitives_equal_the_uncut_ones(group):
    functions = {}
    for name in KNOWN[group::4]:
        for axis in (1, 0) if name in ALONG_AN_AXIS else (1,):
            uses = uses_of(name, axis)
            assert uses, name
            functions |= uses
    check(functions)


def test_every_distribution_is_drawn():
    names = {name for name in dir(random) if name[0].islower() and callable(getattr(random, name))}
    assert names - set(NOT_DISTRIBUTIONS.split()) == set(DISTRIBUTIONS)


@pytest.mark.sweep
def test_draws_equal_those_of_one_device():
    functions = {
        n: lambda x, f=f: f(random.key(3), lax.stop_gradient(x[:, 0]))
        for n, f in DISTRIBUTIONS.items()
    }
    for impl in ("threefry2x32", "rbg", "unsafe_rbg"):
        functions[f"{impl}, one key"] = lambda x, impl=impl: random.normal(
            keys(x, impl)[0], x.shape
        )
        functions[f"{impl}, a key for each row"] = lambda x, impl=impl: jax.vmap(
            lambda key: random.normal(random.split(random.fold_in(key, 1))[1], (3,))
        )(keys(x, impl))
    check(functions, device_counts=[4])
