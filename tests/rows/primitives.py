"""A use of every primitive that the planner knows, and of every distribution in `jax.random`.

Each takes an array of shape `(rows, 4, 4)`. It is tried with every dtype that JAX accepts for it.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.extend.random import threefry2x32_p
from jax.interpreters import ad
from jax.lax import linalg

import jaxsync
from jaxsync._partition import ELEMENTWISE, row_wise

KEY = np.array([0, 7], np.uint32)


def other(x):
    return lax.rev(x, (1,))


def words(x):
    return (x * 1000).astype(jnp.uint32)


def keys(x, impl="threefry2x32"):
    """One for each row."""
    return random.split(random.key(7, impl=impl), len(x))


def labels(x, axis):
    """For each row, a place along `axis`, with repeats."""
    return (words(x)[:, 0, 0] % x.shape[axis]).astype(jnp.int32)


def positive_definite(x):
    return x @ x.mT + jnp.eye(4, dtype=x.dtype)


def nearly_diagonal(x):
    return x + 4 * jnp.diag(jnp.arange(1, 5, dtype=x.dtype))


def pulled_back(function, x):
    y, pullback = jax.vjp(function, x)
    return pullback(y)


def convolve(x, conv=jaxsync.conv_general_dilated, kernel=None):
    kernel = jnp.arange(24, dtype=x.dtype).reshape(2, 4, 3) / 24 if kernel is None else kernel
    return conv(x, kernel, (1,), "SAME")


def kernel(operands):
    x, for_all_rows = operands
    return (x * for_all_rows).cumsum(1), x.max((1, 2))


def windows(x, axis):
    return tuple(2 if i == axis else 1 for i in range(3)), (1, 1, 1), "SAME"


def max_pool(x, axis):
    return lax.reduce_window(x * 1.0, -np.inf, lax.max, *windows(x, axis))


def along(axis, index):
    return (slice(None),) * axis + (index,)


def scattering(method):
    def scatter(x, axis):
        index = (jnp.arange(len(x)), labels(x, 1)) if axis else jnp.arange(len(x))[::-1]
        return getattr(x.at[index], method)(other(x)[:, 0] if axis else other(x))

    return scatter


def with_backward(rule):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, g: (rule(g),))
    return function


def with_tangent(rule):
    function = jax.custom_jvp(lambda x: x)
    function.defjvp(lambda primals, tangents: (primals[0], rule(tangents[0])))
    return function


def fixed_steps_of_cg(matvec, b):
    """Each row is a system of its own. With so few steps it is not linear in `b`."""
    step = (b * b).sum((1, 2), keepdims=True) / (b * matvec(b)).sum((1, 2), keepdims=True)
    return step * b


def solves(x, axis):
    rows = x[:, 0]
    gram = rows @ rows.T + jnp.eye(len(x), dtype=x.dtype)
    if axis:
        product = functools.partial(jnp.matmul, positive_definite(x))
        iterative = lax.custom_linear_solve(product, x, fixed_steps_of_cg, symmetric=True)
        return jnp.linalg.solve(nearly_diagonal(x), other(x)), iterative
    shared = rows.T @ rows + jnp.eye(4, dtype=x.dtype)
    return (
        jnp.linalg.solve(gram, x[:, 1]),
        jnp.linalg.solve(gram, jnp.ones(len(x), x.dtype)),
        jnp.linalg.solve(shared, x[:, 1].T),
        jax.scipy.sparse.linalg.cg(lambda v: rows @ (rows.T @ v) + v, x[:, 1], maxiter=2)[0],
    )


def mixed(x, axis):
    """What the bodies of loops and branches compute."""
    return x * jnp.flip(x, axis) + x.max(axis, keepdims=True)


without_lowering = Primitive("without_lowering")
without_lowering.def_abstract_eval(lambda x: x)
ad.deflinear2(without_lowering, lambda cotangent, _: [cotangent])


def binary(name):
    function = getattr(lax, name, None) or getattr(lax, f"bitwise_{name}", None)
    return lambda x: (function or getattr(lax, f"{name}_p").bind)(x, other(x))


BINARY = """add and atan2 complex div eq eq_to ge gt igamma igamma_grad_a igammac le le_to lt lt_to
max min mul ne nextafter or pow rem sub xor"""

#: These have no choice of axis.
WITHIN_ROWS = {
    **{name: getattr(lax, name, None) for name in ELEMENTWISE},
    **{name: binary(name) for name in BINARY.split()},
    **{
        name: lambda x, name=name: getattr(lax, name)(x, other(x) % 8)
        for name in ("shift_left", "shift_right_arithmetic", "shift_right_logical")
    },
    "acosh": lambda x: lax.acosh(x + 1),
    "add_any": lambda x: pulled_back(lambda x: x * x, x),
    "clamp": lambda x: lax.clamp(x.mT * 1, x * 1, other(x) * 1),
    "conj": lambda x: lax.conj(lax.complex(x, other(x))),
    "convert_element_type": lambda x: (x.astype(jnp.int8), x.astype(bool), x.astype(complex)),
    "copy": jnp.copy,
    "imag": lambda x: lax.imag(lax.complex(x, other(x))),
    "integer_pow": lambda x: lax.integer_pow(x, 3),
    "name": lambda x: checkpoint_name(x, "a name"),
    "not": lax.bitwise_not,
    "polygamma": lambda x: lax.polygamma(jnp.ones((), x.dtype), x),
    "real": lambda x: lax.real(lax.complex(x, other(x))),
    "reduce_precision": lambda x: lax.reduce_precision(x, 5, 4),
    "regularized_incomplete_beta": lambda x: lax.betainc(2.0, 3.0, x),
    "select_n": lambda x: lax.select(x > x.mT, x, other(x)),
    "threefry2x32": lambda x: threefry2x32_p.bind(*KEY, words(x), words(x).mT),
    "zeta": lambda x: lax.zeta(2.5, x),
    "bitcast_convert_type": lambda x: lax.bitcast_convert_type(words(x), jnp.uint8),
    "empty": lambda x: jnp.where(x == x, x, lax.empty(x.shape, x.dtype)),
    "random_bits": lambda x: [random.bits(random.key(1), x.shape, t) for t in ("u1", "u4", "u8")],
    "random_clone": lambda x: random.clone(keys(x)),
    "random_fold_in": lambda x: jax.vmap(random.fold_in, (None, 0))(random.key(1), labels(x, 1)),
    "random_gamma": lambda x: jax.vmap(random.gamma)(keys(x), abs(x) + 0.5),
    "random_seed": lambda x: jax.vmap(random.key)(labels(x, 1)),
    "random_split": lambda x: jax.vmap(random.split)(keys(x)),
    "random_unwrap": lambda x: random.key_data(keys(x)),
    "random_wrap": lambda x: random.wrap_key_data(words(x)[..., :2]),
    "cholesky": lambda x: linalg.cholesky(positive_definite(x)),
    "eig": lambda x: jnp.linalg.eigvals(nearly_diagonal(x)),
    "eigh": lambda x: linalg.eigh(nearly_diagonal(x)),
    "geqrf": lambda x: jnp.linalg.qr(x, "raw"),
    "householder_product": lambda x: linalg.householder_product(x, x[:, 0]),
    "lu": lambda x: linalg.lu(x),
    "lu_pivots_to_permutation": lambda x: linalg.lu_pivots_to_permutation(
        x.argmax(1).astype("i4"), 4
    ),
    "qr": lambda x: linalg.qr(nearly_diagonal(x)),
    "schur": lambda x: linalg.schur(nearly_diagonal(x)),
    "svd": lambda x: linalg.svd(nearly_diagonal(x), full_matrices=False),
    "triangular_solve": lambda x: linalg.triangular_solve(nearly_diagonal(x), x, left_side=True),
    "tridiagonal_solve": lambda x: linalg.tridiagonal_solve(
        x[:, 0] * np.array([0, 1, 1, 1]), x[:, 1] + 4, x[:, 2] * np.array([1, 1, 1, 0]), x
    ),
    "conv_general_dilated": lambda x: convolve(x, lax.conv_general_dilated),
    "jaxsync_conv": convolve,
    "jaxsync_conv_input_grad": lambda x: pulled_back(convolve, x),
    "jaxsync_conv_kernel_grad": lambda x: pulled_back(
        lambda kernel: convolve(x, kernel=kernel), jnp.ones((2, 4, 3), x.dtype)
    ),
    "jaxsync_row_wise": lambda x: row_wise(kernel, (lax.stop_gradient(x), np.eye(4)[None]), 0),
    "jaxsync_row_sum": jaxsync.batch_sum,
    "reshape": lambda x: (x.reshape(-1, 8), x.swapaxes(0, 1).reshape(-1, 2)),
    "squeeze": lambda x: lax.squeeze(x[:, :1], (1,)),
}

REDUCTIONS = "reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor"
SCANS = "cumlogsumexp cummax cummin cumprod cumsum"

#: These are tried along axis 1, and along the rows.
ALONG_AN_AXIS = {
    **{n: lambda x, axis, n=n: getattr(lax, n)(x, (axis,)) for n in REDUCTIONS.split()},
    **{n: lambda x, axis, n=n: getattr(lax, n)(x, axis) for n in SCANS.split()},
    **{f"scatter-{name}": scattering(name) for name in ("add", "min", "max")},
    "scatter": scattering("set"),
    "scatter-mul": scattering("multiply"),
    "scatter-sub": scattering("subtract"),
    "approx_top_k": lambda x, axis: lax.approx_max_k(x, 1, axis),
    "argmax": lambda x, axis: lax.argmax(x, axis, jnp.int32),
    "argmin": lambda x, axis: lax.argmin(x, axis, jnp.int32),
    "broadcast_in_dim": lambda x, axis: jnp.stack([jnp.broadcast_to(x[along(axis, [0])], x.shape)]),
    "concatenate": lambda x, axis: lax.concatenate([x, x[along(axis, slice(1))], other(x)], axis),
    "dot_general": lambda x, axis: (
        jnp.einsum("bij,bik->bjk", x, x)
        if axis
        else (jnp.tensordot(x, x, (0, 0)), x[:, 0] @ x[:, 1].T)
    ),
    "dynamic_slice": lambda x, axis: lax.dynamic_slice_in_dim(x, jnp.array(1), 1, axis),
    "dynamic_update_slice": lambda x, axis: lax.dynamic_update_slice_in_dim(
        x, x[along(axis, slice(1))], jnp.array(2), axis
    ),
    "fft": lambda x, axis: jnp.fft.fft(x, axis=axis),
    "gather": lambda x, axis: (
        jnp.take(x, labels(x, axis) if axis == 0 else jnp.array([2, 0]), axis),
        x[jnp.arange(len(x)), labels(x, 1)],
        jnp.take_along_axis(x, (words(x) % x.shape[axis]).astype(int), axis),
    ),
    "iota": lambda x, axis: lax.broadcasted_iota(x.dtype, x.shape, axis),
    "jaxsync_moments": lambda x, axis: jaxsync.batch_norm(
        x, feature_axes=(1 - axis, 2), mask=x != x.mT
    ),
    "pad": lambda x, axis: lax.pad(
        x, x.dtype.type(1), [(1, 0, 1) if i == axis else (0, 0, 0) for i in range(3)]
    ),
    "reduce": lambda x, axis: lax.reduce(x, x.dtype.type(0), lambda a, b: a + b + a * b, (axis,)),
    "reduce_window": lambda x, axis: lax.reduce_window(
        x, x.dtype.type(1), lax.mul, *windows(x, axis)
    ),
    "reduce_window_max": max_pool,
    "reduce_window_min": lambda x, axis: lax.reduce_window(
        x * 1.0, np.inf, lax.min, *windows(x, axis)
    ),
    "reduce_window_sum": lambda x, axis: lax.reduce_window(
        x, x.dtype.type(0), lax.add, *windows(x, axis)
    ),
    "rev": lambda x, axis: lax.rev(x, (axis,)),
    "select_and_gather_add": lambda x, axis: jax.jvp(
        lambda x: max_pool(x, axis), (x.astype("f4"),), (other(x).astype("f4"),)
    ),
    "select_and_scatter_add": lambda x, axis: pulled_back(lambda x: max_pool(x, axis), x),
    "slice": lambda x, axis: x[along(axis, slice(None, None, 2))],
    "sort": lambda x, axis: lax.sort((x, other(x)), axis),
    "split": lambda x, axis: lax.split(x, (1, x.shape[axis] - 1), axis),
    "stack": lambda x, axis: lax.stack([x, other(x)], axis),
    "tile": lambda x, axis: lax.tile(x, [2 if i == axis else 1 for i in range(3)]),
    "top_k": lambda x, axis: lax.top_k(x, 1, axis=axis),
    "transpose": lambda x, axis: jnp.moveaxis(x, axis, 2),
    "unstack": lax.unstack,
    # Those with inner programs.
    "cond": lambda x, axis: (
        lax.cond(jnp.array(True), lambda x: mixed(x, axis), other, x),
        lax.switch(jnp.array(1), [other, jnp.zeros_like], x),
        lax.platform_dependent(
            x, cpu=lambda x: mixed(x, axis), tpu=other if axis else without_lowering.bind
        ),
    ),
    "custom_jvp_call": lambda x, axis: with_tangent(lambda t: t - t.mean(axis, keepdims=True) / 2)(
        x
    ),
    "custom_linear_solve": solves,
    "custom_vjp_call": lambda x, axis: with_backward(lambda g: jnp.tanh(mixed(g, axis)))(x),
    "remat2": lambda x, axis: jax.checkpoint(lambda x: mixed(x, axis))(x),
    "scan": lambda x, axis: (
        lax.scan(lambda h, t: (h * t + t,) * 2, x[along(axis, 0)], jnp.moveaxis(x, axis, 0)),
        lax.scan(lambda h, _: (mixed(h + x, axis), h), jnp.zeros_like(x), length=2, reverse=True),
        lax.map(lambda row: mixed(row, axis), x),
    ),
    "while": lambda x, axis: lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, mixed(c[1], axis)), (0, x)
    ),
}

#: Each takes a key and an array of parameters between 0 and 1, and draws about that many numbers.
DISTRIBUTIONS = {
    **{
        name: lambda key, x, name=name: getattr(random, name)(key, x.shape)
        for name in """bits cauchy exponential gumbel laplace logistic maxwell normal rademacher
        uniform""".split()  # noqa: SIM905
    },
    **{
        name: lambda key, x, name=name: getattr(random, name)(key, x)
        for name in """bernoulli categorical chisquare dirichlet gamma geometric loggamma lognormal
        pareto poisson rayleigh wald""".split()  # noqa: SIM905
    },
    "ball": lambda key, x: random.ball(key, 2, shape=x.shape[:-1]),
    "beta": lambda key, x: random.beta(key, 0.4, 0.4, x.shape),
    "binomial": lambda key, x: random.binomial(key, 30, x),
    "choice": lambda key, x: random.choice(key, x, (len(x),)),
    "double_sided_maxwell": lambda key, x: random.double_sided_maxwell(key, 0, 1, x.shape),
    "f": lambda key, x: random.f(key, x + 3, 5.0),
    "generalized_normal": lambda key, x: random.generalized_normal(key, 1.5, x.shape),
    "multinomial": lambda key, x: random.multinomial(key, 9, x / x.sum(-1, keepdims=True)),
    "multivariate_normal": lambda key, x: random.multivariate_normal(key, x, jnp.eye(x.shape[-1])),
    "orthogonal": lambda key, x: random.orthogonal(key, 2, x.shape[:-1]),
    "permutation": lambda key, x: random.permutation(key, x, independent=True),
    "randint": lambda key, x: random.randint(key, x.shape, 0, 9),
    "t": lambda key, x: random.t(key, x + 3, x.shape),
    "triangular": lambda key, x: random.triangular(key, 0, x, 1),
    "truncated_normal": lambda key, x: random.truncated_normal(key, -x, x),
    "weibull_min": lambda key, x: random.weibull_min(key, 1, 2, x.shape),
}
NOT_DISTRIBUTIONS = "clone fold_in key key_data key_dtype key_impl split wrap_key_data"
